"""A program is one pass over the elements of a leaf. Backends run it, and only move memory."""

import abc
import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._formats.base import Arrays
from optax_fused._pipeline import noise as noises

#: The names of a leaf's arrays, beside the fields of its format.
GRAD, PARAM, UPDATE = "grad", "param", "update"
GRAD_SUM, RESIDUAL, AVERAGE = "grad_sum", "residual", "average"
#: A direction that an earlier stage has computed, which takes the place of the rule's own.
DIRECTION = "direction"
#: The column that says whether a leaf takes part. Without it, all do.
ACTIVE = "active"
#: The one total that is a maximum. All others are sums.
PEAK = "peak"


@dataclasses.dataclass(frozen=True)
class Program(abc.ABC):
    """Maps a leaf's arrays, or a tile of them, and its row of scalars to new arrays."""

    #: The dtype of the arithmetic.
    dtype: np.dtype

    @property
    def rewrites(self) -> tuple[str, ...]:
        """The arrays that it changes, in place."""
        return ()

    @property
    def update_dtype(self) -> np.dtype | None:
        """The dtype of the new array `UPDATE`, if it writes one."""
        return None

    @property
    def totals(self) -> tuple[str, ...]:
        """What it reduces over the leaf."""
        return ()

    @property
    def totals_need_mask(self) -> bool:
        """Whether padding of zeros may add to them: without an `eps`, its step is 0 / 0."""
        return bool(self.totals and self.writes)

    @property
    def streams(self) -> tuple[str, ...]:
        """The streams of random bits that it takes."""
        return ()

    @property
    def unconditional(self) -> tuple[str, ...]:
        """What it rewrites even for a leaf that is not `ACTIVE`."""
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        return self.rewrites + (UPDATE,) * (self.update_dtype is not None)

    def rereads(self, masked: bool) -> bool:
        """Whether one output needs what another overwrites. `masked`: the row has `ACTIVE`."""
        return False

    def quick_totals(self, row: Arrays, arrays: Arrays) -> Arrays:
        """A whole leaf's totals by plain reductions, or none. They are right if all are finite."""
        return {}

    def for_xla(self) -> "Program":
        """The same, for a compiler that may skip a cast whose result is widened again."""
        return self

    @abc.abstractmethod
    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        """Each array that it writes, and each element's term in each total.

        With `smooth` there is no noise, and it rounds only in ways that have a derivative.
        """


def _keep_unless(active: Array, new: Array, old: Array) -> Array:
    # Kernels cannot select between 8-bit values.
    wide = jnp.float32 if new.dtype.itemsize == 1 else new.dtype
    return jnp.where(active, new.astype(wide), old.astype(wide)).astype(new.dtype)


def apply(
    program: Program, row: Arrays, index: Array | None, arrays: Arrays, *, smooth: bool = False
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The written arrays and the terms of the totals. The backend casts `UPDATE`.

    Args:
      program: What to do.
      row: The leaf's scalars.
      index: Each element's position in the unsharded leaf, which fixes its random bits.
        `None` if the program takes none.
      arrays: The values. A backend without float16 passes those as float32.
      smooth: Selects the form that has derivatives.
    """
    noise = {} if index is None else noises.draw(program.streams, row, index)
    found = program.compute(row, noise, arrays, smooth)
    written = {name: found[name].astype(arrays[name].dtype) for name in program.rewrites}
    if program.update_dtype is not None:
        written[UPDATE] = found[UPDATE]
    if ACTIVE in row:
        # Adding -0.0 keeps every bit of a parameter, the sign of a zero included.
        written |= {
            name: _keep_unless(
                row[ACTIVE] > 0, new, jnp.full_like(new, -0.0) if name == UPDATE else arrays[name]
            )
            for name, new in written.items()
            if name not in program.unconditional
        }
    return written, {name: found[name] for name in program.totals}


def reduce(name: str, terms: Array, axis: int | None = None) -> Array:
    return jnp.max(terms, axis, initial=0) if name == PEAK else jnp.sum(terms, axis)


def combine(name: str, a: Array, b: Array) -> Array:
    return jnp.maximum(a, b) if name == PEAK else a + b
