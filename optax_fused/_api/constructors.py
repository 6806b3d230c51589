"""The optimizers.

Each spells out its signature, which `optax.inject_hyperparams` inspects.
"""

from collections.abc import Mapping
from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_fused._engine.optimizer import Optimizer
from optax_fused._rules import SGD, Adam, Lion, Muon, Rule
from optax_fused._rules.base import Identity
from optax_fused._rules.newton_schulz import STANDARD
from optax_fused._state.hyperparams import Value
from optax_fused._state.options import resolve

Groups = Mapping[str, Mapping[str, Any]]


def _build(
    rule: type[Rule], arguments: Mapping[str, Any], members: Any = None, others: Any = None
) -> optax.GradientTransformationExtraArgs:
    optimizer = Optimizer(resolve(rule, arguments, others), members)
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
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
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
    of the step count. `update` and `step` take four extra arguments: `active`, a tree
    prefix of booleans that leaves out whole leaves; `skip`, which leaves out the step;
    `grad_scale`, which divides the gradients; and `batch_weight`, a micro-batch's weight
    under `accumulate`. A gradient of `None` is an inactive leaf.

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
      accumulate: Steps on every `accumulate`-th call, with the mean of those calls' gradients.
      accumulate_dtype: The dtype of their sum: float32, or bfloat16 rounded stochastically.
      ema: Keeps an average of the parameters with this decay, for `get_ema`.
      ema_dtype: The average's dtype: float32, or bfloat16 rounded stochastically.
      learning_rate_scale: Multiplies every group's rate, and leaves the schedules running.
      rate_multipliers: A factor for each leaf's rate: a tree prefix of numbers, or a function
        of the parameters that returns one.
      stats: Adds the norms of the updates and the parameters, and those of each leaf, to
        `get_stats`.
      groups: For each group's name, the arguments that it overrides: any from `learning_rate`
        to `bias_correction` but `mask`. Also `frozen=True`, and `rule`, which is `"adamw"`,
        `"lion"`, `"sgd"` or `"muon"`.
      labels: Each leaf's group, or `"default"`: a tree prefix of names, or a function of
        the parameters that returns one.
      shardings: The layout of the moments: a tree prefix of `NamedSharding` or
        `PartitionSpec`, or a function of the parameters that returns one.
      offload: Keeps the parameter-sized state in pinned host memory.
      seed: Fixes the bits of stochastic rounding.
      implementation: `"auto"`, `"lax"`, `"pallas"` or `"pallas_tpu"`. On a CPU, the last
        two run the GPU and the TPU kernel in Pallas's interpreter.
    """
    return _build(Adam, locals())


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
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """`adamw` without weight decay, like `optax.adam`.

    Its `update` also works without `params`. So `param_rounding` defaults to stochastic
    where it is given them, and to plain updates where it is not.
    """
    return _build(Adam, locals())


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
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """The `direction` of `adamw` alone, like `optax.scale_by_adam`."""
    return _build(Adam, locals())


def lion(
    learning_rate: Value,
    b1: Value = 0.9,
    b2: Value = 0.99,
    mu_dtype: DTypeLike | None = None,
    weight_decay: Value = 1e-3,
    mask: Any = None,
    *,
    moments: str = "float32",
    param_rounding: str = "stochastic",
    cautious_weight_decay: bool = False,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Lion. With no options it gives `optax.lion`'s results.

    For a parameter `p` with gradient `g`::

        direction = sign(b1 * mu + (1 - b1) * g)
        mu = b2 * mu + (1 - b2) * g
        p = p - learning_rate * (direction + weight_decay * p)

    >>> import jax.numpy as jnp
    >>> import optax_fused as of
    >>> tx, params = of.lion(0.5, weight_decay=0.0), jnp.array([1.0, -2.0])
    >>> of.step(tx, jnp.array([0.1, -0.2]), tx.init(params), params)[0].tolist()
    [0.5, -1.5]

    `moments` is `"float32"`, `"bfloat16"` or `"float8"`: 4, 2 or 1 bytes for each parameter.
    The other keywords are those of `adamw`.
    """
    return _build(Lion, locals())


def sgd(
    learning_rate: Value,
    momentum: Value | None = None,
    nesterov: bool = False,
    accumulator_dtype: DTypeLike | None = None,
    *,
    weight_decay: Value = 0.0,
    mask: Any = None,
    moments: str = "float32",
    param_rounding: str | None = None,
    cautious_weight_decay: bool = False,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Gradient descent, with optional momentum. With no options it gives `optax.sgd`'s results.

    For a parameter `p` with gradient `g`::

        trace = g + momentum * trace
        direction = g + momentum * trace if nesterov else trace
        p = p - learning_rate * (direction + weight_decay * p)

    >>> import jax.numpy as jnp
    >>> import optax_fused as of
    >>> tx, params = of.sgd(0.5, momentum=0.9), jnp.array([1.0, -2.0])
    >>> of.step(tx, jnp.array([1.0, -2.0]), tx.init(params), params)[0].tolist()
    [0.5, -1.0]

    `moments` is `"float32"`, `"bfloat16"` or `"float8"`: 4, 2 or 1 bytes for each parameter,
    and none without momentum. With no weight decay, `update` also works without `params`, as
    `adam`'s does. The other keywords are those of `adamw`.
    """
    return _build(SGD, locals())


def muon(
    learning_rate: Value,
    ns_coeffs: Any = STANDARD,
    ns_steps: int = 5,
    beta: Value = 0.95,
    eps: Value = 1e-8,
    weight_decay: Value = 0.0,
    weight_decay_mask: Any = None,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: str = "frobenius",
    adam_b1: Value = 0.9,
    adam_b2: Value = 0.999,
    adam_eps_root: Value = 0.0,
    adam_weight_decay: Value = 0.0,
    adam_learning_rate: Value | None = None,
    muon_weight_dimension_numbers: Any = None,
    consistent_rms: Value | None = None,
    ns_dtype: DTypeLike | None = None,
    normalize_rows: bool = False,
    beta2: Value = 0.95,
    moments: str = "float32",
    adam_moments: str | None = None,
    param_rounding: str = "stochastic",
    cautious_weight_decay: bool = False,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """Muon for the matrices, and AdamW for the other leaves, which form the group `"adam"`.

    With `ns_dtype=jnp.float32` it gives `optax.contrib.muon`'s results. For a matrix `p` with
    gradient `g`, leaving out bias correction::

        mu = beta * mu + (1 - beta) * g
        x = beta * mu + (1 - beta) * g if nesterov else mu
        x = x / (norm(x) + eps)
        for a, b, c in ns_coeffs:
            x = a * x + b * (x @ x.T) @ x + c * (x @ x.T) @ (x @ x.T) @ x
        p = p - learning_rate * (sqrt(max(1, outputs / inputs)) * x + weight_decay * p)

    >>> import jax.numpy as jnp
    >>> import optax_fused as of
    >>> tx, params = of.muon(1.0, "polar_express", 8), jnp.zeros((2, 2))
    >>> params, _ = of.step(tx, jnp.diag(jnp.array([-3.0, -0.1])), tx.init(params), params)
    >>> [round(float(p), 2) for p in jnp.diag(params)]
    [1.0, 1.0]

    The keywords from `param_rounding` on are those of `adamw`.

    Args:
      learning_rate: The step size.
      ns_coeffs: The iteration's `(a, b, c)`, a row of them for each step, or `"standard"`,
        `"dion"` or `"polar_express"`.
      ns_steps: The number of steps of the iteration. As in Optax, a table has its own.
      beta: The decay of the momentum.
      eps: Added to each matrix's norm, and to AdamW's denominator.
      weight_decay: The matrices' decay, which the learning rate multiplies.
      weight_decay_mask: Which matrices decay, as `adamw`'s `mask`.
      mu_dtype: As in Optax: the dtype of both rules' momentum, rounded to nearest.
      nesterov: Uses Nesterov momentum, in both rules.
      adaptive: Multiplies each leaf's direction by the dual norm of its momentum.
      preconditioning: What scales a matrix before the iteration: its `"frobenius"`,
        `"spectral"` or `"schatten"` norm, or `"aol"`, which scales each row.
      adam_b1: AdamW's `b1`.
      adam_b2: AdamW's `b2`.
      adam_eps_root: AdamW's `eps_root`.
      adam_weight_decay: AdamW's `weight_decay`.
      adam_learning_rate: AdamW's rate. By default it follows `learning_rate`.
      muon_weight_dimension_numbers: For each leaf, an `optax.contrib.MuonDimensionNumbers`, or
        `None` for AdamW: a tree prefix, or a function of the parameters that returns one. By
        default, Muon takes every leaf of two axes.
      consistent_rms: Scales by this times `sqrt(max(inputs, outputs))` instead. At 0.2, a step
        is about as large as AdamW's.
      ns_dtype: The iteration's dtype. By default float16 on a GPU, bfloat16 on a TPU and float32
        on a CPU. Float64 and complex parameters keep their own, unless this is a 16-bit one.
      normalize_rows: NorMuon: divides each output of the orthogonal factor by its running
        root mean square, and then restores the matrix's norm.
      beta2: The decay of that running mean.
      moments: `"float32"`, `"bfloat16"` or `"float8"`: 4, 2 or 1 bytes for each parameter.
      adam_moments: AdamW's format, which may also be `"packed16"`. By default `moments`.
    """
    arguments = dict(locals())
    others = {"rule": Adam.name} | {
        name.removeprefix("adam_"): value
        for name, value in arguments.items()
        if name.startswith("adam_") and value is not None
    }
    return _build(Muon, arguments | {"mask": weight_decay_mask}, others=others)


def chain(
    *transformations: optax.GradientTransformation,
    moments: str = "float32",
    param_rounding: str | None = None,
    clip_norm: Value | None = None,
    skip_nonfinite: bool = False,
    accumulate: Value | None = None,
    accumulate_dtype: DTypeLike | None = None,
    ema: Value | None = None,
    ema_dtype: DTypeLike | None = None,
    learning_rate_scale: Value = 1.0,
    rate_multipliers: Any = None,
    stats: bool = False,
    groups: Groups | None = None,
    labels: Any = None,
    shardings: Any = None,
    offload: bool = False,
    seed: ArrayLike = 0,
    implementation: str = "auto",
) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, with our handling of gradients before it and of parameters after it.

    The members get float32 gradients and parameters, already accumulated, unscaled and
    clipped, and any extra arguments that are not ours. Their updates are rounded last. A
    skipped step changes none of their states, which are in the state's `members`.

    >>> import jax.numpy as jnp
    >>> import optax
    >>> import optax_fused as of
    >>> tx, params = of.chain(optax.sgd(0.5), clip_norm=1.0), jnp.ones(4, jnp.bfloat16)
    >>> of.step(tx, 8 * params, tx.init(params), params)[0].tolist()
    [0.75, 0.75, 0.75, 0.75]

    `moments="bfloat16"` stores the members' parameter-shaped state with stochastic rounding.
    `learning_rate_scale` and `rate_multipliers` multiply their updates. A group may set
    `frozen` and `param_rounding`. The other keywords are those of `adamw`.
    """
    arguments = dict(locals())
    for number, member in enumerate(transformations):
        if not (hasattr(member, "init") and hasattr(member, "update")):
            raise TypeError(
                f"Member {number} of the chain is {member!r}. Pass transformations, such as "
                "optax.adabelief(1e-3), and options by keyword."
            )
    return _build(Identity, arguments, optax.chain(*transformations or [optax.identity()]))
