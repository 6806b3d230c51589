"""The optimizers that are timed, by name.

A name is `optimizer/parameter dtype/interface`, and then any of `+guards` (clipping and
the overflow check), `+compensated`, `+lax` and `+pallas`. The optimizer is `optax` or one
of our moment formats, and the interface is `step` or `update`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax

import optax_fused as of

_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}
_EXTRAS: dict[str, dict[str, Any]] = {
    "guards": {"clip_norm": 1.0, "skip_nonfinite": True},
    "compensated": {"param_rounding": "compensated"},
    "lax": {"implementation": "lax"},
    "pallas": {"implementation": "pallas"},
}

BASELINE, GUARDED_BASELINE = "optax/f32/update", "optax/f32/update+guards"
BASIC = [BASELINE, "float32/f32/step", "float32/f32/update", "packed16/bf16/step"]
GUARDED = [GUARDED_BASELINE, "float32/f32/step+guards", "packed16/bf16/step+guards"]
FORMATS = [
    "optax/bf16/update",
    "packed16/bf16/update",
    "packed16/f32/step",
    "packed16/f32/update",
    "packed16/bf16/step+compensated",
    "bfloat16/bf16/step",
    "float8/bf16/step",
]
#: The cases of each tree, where they are not `BASIC`.
SUITE = {"llama1b": BASIC + FORMATS + GUARDED, "gpt2": BASIC + GUARDED}


class Case(NamedTuple):
    tx: optax.GradientTransformation
    dtype: Any
    #: From `(params, state, grads)` to `(params, state)`.
    step: Callable[[Any, Any, Any], tuple[Any, Any]]
    #: How often a step must read the gradients.
    gradient_reads: int


def parse(name: str) -> Case:
    head, *extras = name.split("+")
    optimizer, dtype, interface = head.split("/")
    if optimizer != "optax":
        options = {key: value for extra in extras for key, value in _EXTRAS[extra].items()}
        tx = of.adamw(1e-3, moments=optimizer, **options)
    elif extras == ["guards"]:
        clipped = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
        tx = optax.apply_if_finite(clipped, 5)
    else:
        tx = optax.adamw(1e-3)

    def update(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    def step(params: Any, state: Any, grads: Any) -> tuple[Any, Any]:
        return of.step(tx, grads, state, params)

    reads = 2 if "guards" in extras or optimizer == "float8" else 1
    return Case(tx, _DTYPES[dtype], {"step": step, "update": update}[interface], reads)
