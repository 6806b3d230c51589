"""A rule's element-wise direction, for a later stage to work on. It changes no state."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays, Format
from optax_fused._pipeline.gradients import read_gradient, scaled_squares, shrink
from optax_fused._pipeline.program import UPDATE, Program
from optax_fused._rules.base import Rule

_TOTALS = "squares", "shrunk_squares", "magnified_squares"


def find(
    rule: Rule, format_: Format, dtype: np.dtype, row: Arrays, arrays: Arrays, smooth: bool
) -> tuple[Array, Arrays]:
    """The direction and the new slots."""
    g, square = format_.clamp_gradient(read_gradient(row, arrays, dtype))
    if smooth:
        row = rule.smooth_scalars(row)
    return rule.direction(row, g, square, format_.decode(arrays, row))


def squares(x: Array) -> dict[str, Array]:
    """The terms of its squared norm, at three scales, of which one is always in range."""
    size, small = jnp.abs(x), shrink(x.dtype)
    # What is not tiny has no use for the third, and must not make its derivative infinite.
    tiny = lax.select(size < small**0.25, size, jnp.zeros_like(size))
    terms = size * size, scaled_squares(size, small), scaled_squares(tiny, 1 / small)
    return dict(zip(_TOTALS, terms, strict=True))


def best_squares(totals: Arrays) -> tuple[Array, Array]:
    """From the sums of `squares`: the squared norm of `unit * x`, and that `unit`."""
    plain, shrunk, magnified = (totals[name] for name in _TOTALS)
    small = shrink(plain.dtype)
    cases = [~jnp.isfinite(plain), plain < small]
    unit = jnp.select(cases, [small, 1 / small], 1.0).astype(plain.dtype)
    return jnp.select(cases, [shrunk, magnified], plain), unit


@dataclasses.dataclass(frozen=True)
class Direction(Program):
    rule: Rule
    format: Format
    #: Whether it totals the direction's `squares`, and writes nothing.
    measures: bool = False

    @property
    def update_dtype(self) -> np.dtype | None:
        return None if self.measures else self.dtype

    @property
    def totals(self) -> tuple[str, ...]:
        return _TOTALS * self.measures

    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        direction, _ = find(self.rule, self.format, self.dtype, row, arrays, smooth)
        return squares(direction) if self.measures else {UPDATE: direction}
