"""What every backend is given."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays
from optax_fused._rule.adam import Rule

#: The column with the global index of a shard's first element.
ORIGIN = "origin"


class Task(NamedTuple):
    """The static facts about one leaf, or about one device's shard of it."""

    rule: Rule
    #: The strides of the unsharded leaf.
    strides: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Scalars, with a row for each leaf: one matrix of floats, and maybe one of uint32."""

    matrices: tuple[Any, ...]
    names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def stack(cls, columns: Arrays) -> "Table":
        integers = tuple(n for n, column in columns.items() if column.dtype == jnp.uint32)
        floats = tuple(n for n in columns if n not in integers)
        names = tuple(kind for kind in (floats, integers) if kind)
        return cls(tuple(jnp.stack([columns[n] for n in kind], 1) for kind in names), names)

    def row(self, number: Array | int) -> dict[str, Array]:
        """One leaf's scalars, whether the matrices are arrays or a kernel's references."""
        return {
            name: matrix[number, column]
            for matrix, kind in zip(self.matrices, self.names, strict=True)
            for column, name in enumerate(kind)
        }

    def only(self, number: Array | int) -> "Table":
        """The table of one leaf."""
        return jax.tree.map(lambda matrix: lax.dynamic_index_in_dim(matrix, number), self)


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def wrap(value: int) -> np.uint32:
    """Indices only feed a hash, so they are kept modulo 2**32."""
    return np.uint32(value % 2**32)


def explicit_sharding(x: Array) -> Any:
    """The sharding in the type of `x`, if it is on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def block_index(block: Array, strides: Iterable[Any], first: Any) -> Array:
    """The global indices of a block, from iotas: a reshape could gather a sharded leaf.

    `strides` and `first` are uint32.
    """
    sharding = explicit_sharding(block)
    index = jnp.full_like(block, first, jnp.uint32)
    for axis, stride in enumerate(strides):
        index += lax.broadcasted_iota(jnp.uint32, block.shape, axis, out_sharding=sharding) * stride
    return index
