"""The gradient before a rule sees it: measured, accumulated, unscaled and clipped."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._common.arithmetic import squared_size
from optax_fused._formats.base import Arrays
from optax_fused._formats.minifloat import round_stochastically
from optax_fused._pipeline.program import GRAD, GRAD_SUM, PEAK, UPDATE, Program

#: The columns that multiply the gradient, where they are given.
GRADIENT_FACTORS = "grad_shrink", "grad_factor"


def shrink(dtype: np.dtype) -> float:
    """A factor after which no sum of squares of finite values overflows `dtype`."""
    return 2.0 ** -(int(jnp.finfo(dtype).maxexp) * 7 // 10)


def scaled_squares(size: Array, factor: float) -> Array:
    # The select stops XLA from squaring the constant first, which would leave its range.
    # A maximum would too, but XLA's CPU code drops a NaN in one.
    scaled = lax.select(size > 0, size * factor, size)
    return scaled * scaled


def _share(row: Arrays, arrays: Arrays, name: str, dtype: np.dtype) -> Array:
    # What has no weight may be a NaN: a dropped micro-batch, or the last step's sum.
    weight = row[f"{name}_share"]
    return jnp.where(weight != 0, arrays[name].astype(dtype) * weight, 0)


def read_gradient(row: Arrays, arrays: Arrays, dtype: np.dtype) -> Array:
    """The gradient, joined with the sum of earlier micro-batches, times the row's factors."""
    g = arrays[GRAD].astype(dtype)
    if GRAD_SUM in arrays:
        g = _share(row, arrays, GRAD, dtype) + _share(row, arrays, GRAD_SUM, dtype)
    for factor in GRADIENT_FACTORS:
        if factor in row:
            g *= row[factor]
    return g


@dataclasses.dataclass(frozen=True)
class GradientStats(Program):
    """Reads the gradient for its norm, which also tells of a NaN, and for its peak."""

    norm: bool
    peak: bool
    #: Counts NaN and infinity as zero, so that they harm no other element.
    finite_only: bool

    @property
    def totals(self) -> tuple[str, ...]:
        return ("squares", "shrunk_squares") * self.norm + (PEAK,) * self.peak

    def quick_totals(self, row: Arrays, arrays: Arrays) -> Arrays:
        if self.peak:
            return {}
        squares = jnp.sum(squared_size(read_gradient(row, arrays, self.dtype)))
        shrunk = scaled_squares(jnp.sqrt(squares), shrink(self.dtype))
        return {"squares": squares, "shrunk_squares": shrunk}

    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        size = jnp.abs(read_gradient(row, arrays, self.dtype))
        if self.finite_only:
            size = lax.select(size <= float(jnp.finfo(size.dtype).max), size, jnp.zeros_like(size))
        shrunk = scaled_squares(size, shrink(self.dtype))
        return {"squares": size * size, "shrunk_squares": shrunk, PEAK: size}


@dataclasses.dataclass(frozen=True)
class Accumulate(Program):
    """Adds a micro-batch to the sum."""

    stochastic: bool
    #: Whether this is a cycle's first, which need not read the sum.
    starts: bool
    #: If it also writes the update of a call that does not step, that update's dtype.
    zeros_dtype: np.dtype | None = None

    @property
    def update_dtype(self) -> np.dtype | None:
        return self.zeros_dtype

    @property
    def rewrites(self) -> tuple[str, ...]:
        return (GRAD_SUM,)

    @property
    def streams(self) -> tuple[str, ...]:
        return (GRAD_SUM,) * self.stochastic

    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        total = _share(row, arrays, GRAD, self.dtype)
        if not self.starts:
            total += _share(row, arrays, GRAD_SUM, self.dtype)
        if noise:
            total = round_stochastically(total, jnp.bfloat16, noise[GRAD_SUM])
        return {GRAD_SUM: total, UPDATE: jnp.full_like(total, -0.0)}
