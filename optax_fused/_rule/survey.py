"""What one read of the gradients tells: their norm, their finiteness and their peaks."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

PEAK = "peak"


def shrink(dtype: np.dtype) -> float:
    """A factor after which no sum of squares of finite values overflows `dtype`."""
    return 2.0 ** -(int(jnp.finfo(dtype).maxexp) * 7 // 10)


@dataclasses.dataclass(frozen=True)
class Survey:
    """Which reductions to take. `PEAK` is a maximum, and the others are sums."""

    norm: bool
    peak: bool
    #: Counts NaN and infinity as zero, so that they harm no other element.
    finite_only: bool
    dtype: np.dtype

    @property
    def names(self) -> tuple[str, ...]:
        return ("squares", "shrunk_squares") * self.norm + (PEAK,) * self.peak

    def terms(self, grad: Array) -> dict[str, Array]:
        """Each element's term in each reduction."""
        size = jnp.abs(grad if jnp.iscomplexobj(grad) else grad.astype(self.dtype))
        size = size.astype(self.dtype)
        if self.finite_only:
            size = lax.select(size < np.inf, size, jnp.zeros_like(size))
        # The select stops XLA from squaring the constant first, which would give zero.
        # A maximum would too, but XLA's CPU code drops a NaN in one.
        shrunk = lax.select(size > 0, size * shrink(self.dtype), size)
        terms = {"squares": size * size, "shrunk_squares": shrunk * shrunk, PEAK: size}
        return {name: terms[name] for name in self.names}


def reduce(name: str, terms: Array, axis: int | None = None) -> Array:
    return jnp.max(terms, axis, initial=0) if name == PEAK else jnp.sum(terms, axis)


def combine(name: str, a: Array, b: Array) -> Array:
    return jnp.maximum(a, b) if name == PEAK else a + b
