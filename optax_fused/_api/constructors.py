"""`adamw`, `adam` and `scale_by_adam`.

Each spells out its signature, which `optax.inject_hyperparams` inspects.
"""

from collections.abc import Mapping
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fused._engine.optimizer import Optimizer
from optax_fused._state.hyperparams import Value
from optax_fused._state.options import resolve

Groups = Mapping[str, Mapping[str, Any]]


def _build(arguments: Mapping[str, Any]) -> optax.GradientTransformationExtraArgs:
    optimizer = Optimizer(resolve(arguments))
    return optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)


def adamw(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Value = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    moments: str = "float32",
    param_rounding: str = "stochastic",
    amsgrad: bool = False,
    cautious_weight_decay: bool = False,
    bias_correction: bool = True,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Adam with decoupled weight decay. With no options it gives `optax.adamw`'s results.

    For a parameter `p` with gradient `g`, at its step `t`::

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        direction = mu / (1 - b1**t) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        p = p - learning_rate * (direction + weight_decay * p)

    >>> import jax.numpy as jnp
    >>> import optax_fused as of
    >>> tx = of.adamw(0.01, weight_decay=0.1)
    >>> params = jnp.array([1.0, -2.0])
    >>> params, state = of.step(tx, jnp.array([0.1, -0.2]), tx.init(params), params)
    >>> [round(float(p), 6) for p in params]
    [0.989, -1.988]

    Each numeric hyperparameter is a number, one of `optax_fused.schedules`, or a function
    of the step count. `update` and `step` take three extra arguments: `active`, a tree
    prefix of booleans that leaves out whole leaves; `skip`, which leaves out the step;
    and `grad_scale`, which divides the gradients. A gradient of `None` is an inactive leaf.

    Args:
      learning_rate: The step size.
      b1: The decay of the first moment.
      b2: The decay of the second moment.
      eps: Added to the denominator.
      eps_root: Added under its square root.
      mu_dtype: As in Optax: the first moment's dtype, rounded to nearest.
      weight_decay: The decay, which the learning rate multiplies.
      mask: Which leaves decay: a tree prefix of booleans, or a function of the parameters
        that returns one.
      nesterov: Uses Nesterov momentum, as Optax does.
      moments: `"float32"`, `"bfloat16"`, `"float8"` or `"packed16"`: 8, 4, 3 or 2 bytes
        for each parameter.
      param_rounding: For bfloat16 and float16 parameters: `"stochastic"`, `"nearest"`, or
        `"compensated"`, which keeps 16 more bits in the state.
      amsgrad: Divides by the running maximum of the raw second moment, as PyTorch does.
      cautious_weight_decay: Decays only where the direction has the parameter's sign.
      bias_correction: Whether to divide the moments by `1 - beta**t`.
      clip_norm: Clips the gradients to this global norm.
      skip_nonfinite: Skips a step whose gradients hold a NaN or an infinity.
      groups: For each group's name, the arguments that it overrides: any of the above but
        `mask`, `clip_norm` and `skip_nonfinite`.
      labels: Each leaf's group, or `"default"`: a tree prefix of names, or a function of
        the parameters that returns one.
      shardings: The layout of the moments: a tree prefix of `NamedSharding` or
        `PartitionSpec`, or a function of the parameters that returns one.
      seed: Fixes the bits of stochastic rounding.
      implementation: `"auto"`, `"lax"`, `"pallas"` or `"pallas_tpu"`. On a CPU, the last
        two run the GPU and the TPU kernel in Pallas's interpreter.
    """
    return _build(locals())


def adam(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: str = "float32",
    param_rounding: str | None = None,
    amsgrad: bool = False,
    bias_correction: bool = True,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """`adamw` without weight decay, like `optax.adam`.

    Its `update` also works without `params`. So `param_rounding` defaults to stochastic
    where it is given them, and to plain updates where it is not.
    """
    return _build(locals())


def scale_by_adam(
    b1: Value = 0.9,
    b2: Value = 0.999,
    eps: Value = 1e-8,
    eps_root: Value = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    moments: str = "float32",
    amsgrad: bool = False,
    bias_correction: bool = True,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The `direction` of `adamw` alone, like `optax.scale_by_adam`."""
    return _build(locals())
