"""What every backend is given.

Each has a function `run(tasks, table, leaves)`, which runs task `i` on leaf `i`.
All the tasks of one call have the same totals.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from optax_fused._common.indices import take
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.program import Program

#: The column with the global index of a shard's first element.
ORIGIN = "origin"

#: A leaf's arrays, by name.
Leaf = dict[str, Array]
#: What was written for each leaf, and each total as a vector over the leaves.
Results = tuple[list[Leaf], dict[str, Array]]


class Task(NamedTuple):
    """The static facts about one leaf, or about one device's shard of it."""

    program: Program
    #: The strides of the unsharded leaf.
    strides: tuple[int, ...]
    #: Its row in the table.
    row: int


def _side_by_side(columns: Sequence[Array]) -> Array:
    # `jnp.stack` fails under a `vmap` along an Explicit axis, if only some columns are batched.
    return jnp.concatenate([column[:, None] for column in columns], 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Table:
    """Scalars, with a row for each leaf: a matrix of floats and one of uint32, where needed."""

    matrices: tuple[Any, ...]
    names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def stack(cls, columns: Arrays) -> "Table":
        integers = tuple(n for n, column in columns.items() if column.dtype == jnp.uint32)
        floats = tuple(n for n in columns if n not in integers)
        names = tuple(kind for kind in (floats, integers) if kind)
        # Rows of whole 16-byte words let a GPU thread load four scalars at once. That helps the
        # long programs, which take random bits. XLA's code for a short one is slower with them.
        padded = (kind + kind[-1:] * (-len(kind) % 4 if integers else 0) for kind in names)
        return cls(tuple(_side_by_side([columns[n] for n in kind]) for kind in padded), names)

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


def in_order(pieces: Sequence[tuple[Sequence[int], Results]]) -> Results:
    """Joins the results for some leaves each, which come with those leaves' numbers."""
    order = [number for numbers, _ in pieces for number in numbers]
    inverse = sorted(range(len(order)), key=order.__getitem__)
    written = [leaf for _, (own, _) in pieces for leaf in own]
    totals = [own for _, (_, own) in pieces]
    return [written[i] for i in inverse], {
        name: take(jnp.concatenate([own[name] for own in totals]), inverse) for name in totals[0]
    }
