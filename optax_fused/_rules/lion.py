"""Lion (Chen and others, 2023): the sign of a blend of the momentum and the gradient."""

from typing import ClassVar

import jax.numpy as jnp
import optax
from jax import Array

from optax_fused._common.checks import Range
from optax_fused._formats.base import Arrays, Slot
from optax_fused._rules.base import Rule

_SHARE = Range("a number in [0, 1]", lambda x: 0 <= x <= 1, needs_float32=True)


def _sign(x: Array) -> Array:
    """`jnp.sign` in operations that every kernel has. Zero and NaN stay as they are."""
    if jnp.iscomplexobj(x):
        return jnp.sign(x)
    return jnp.where(x > 0, 1.0, jnp.where(x < 0, -1.0, x * 0))


class Lion(Rule):
    name = "lion"
    ranges: ClassVar = {"b1": _SHARE, "b2": _SHARE}
    defaults: ClassVar = {"b1": 0.9, "b2": 0.99, "mu_dtype": None}
    reads_old_slots = True
    optax_state = optax.ScaleByLionState

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("mu", "signed", "b2", "1-b2"),)

    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        return {name: values[name] for name in ("b1", "1-b1", "b2", "1-b2")}

    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        blend = row["b1"] * old["mu"] + row["1-b1"] * g
        return _sign(blend), {"mu": row["b2"] * old["mu"] + row["1-b2"] * g}
