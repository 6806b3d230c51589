"""How a leaf is read as a stack of matrices."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax import Array
from optax.contrib import MuonDimensionNumbers

from optax_fused._common import paths
from optax_fused._common.paths import Path


@dataclasses.dataclass(frozen=True)
class Matrices:
    shape: tuple[int, ...]
    #: The leaf's axes that count the matrices, and those of their rows and their columns.
    batch: tuple[int, ...]
    rows: tuple[int, ...]
    columns: tuple[int, ...]
    #: Whether the rows are the outputs, and not the inputs.
    rows_are_outputs: bool

    @classmethod
    def of(cls, path: Path, shape: tuple[int, ...], numbers: Any) -> "Matrices":
        """Raises unless `numbers` are `MuonDimensionNumbers` that fit `shape`."""
        problem = f"muon_weight_dimension_numbers is {numbers!r} at {paths.show(path)}"
        if not isinstance(numbers, MuonDimensionNumbers):
            raise TypeError(
                f"{problem}. Pass an optax.contrib.MuonDimensionNumbers, or None for AdamW."
            )
        rank, sides = len(shape), [[*side] if np.iterable(side) else [side] for side in numbers]
        given = [axis for side in sides for axis in side]
        fits = all(isinstance(axis, int | np.integer) and -rank <= axis < rank for axis in given)
        if not (fits and all(sides) and len({axis % rank for axis in given}) == len(given)):
            raise ValueError(
                f"{problem}, which does not fit its shape {shape}. Name at least one axis of "
                "that leaf for each side, and none twice, or pass None for AdamW."
            )
        inputs, outputs = (tuple(sorted(int(axis) % rank for axis in side)) for side in sides)
        batch = tuple(axis for axis in range(rank) if axis not in inputs + outputs)
        # The leaf's own order spares a transposition. But for a square matrix in a leaf of
        # more axes, Optax's "aol" tells the two orders apart.
        is_square = math.prod(shape[a] for a in inputs) == math.prod(shape[a] for a in outputs)
        if outputs < inputs and (rank == 2 or not is_square):
            return cls(shape, batch, outputs, inputs, True)
        return cls(shape, batch, inputs, outputs, False)

    @property
    def stacked(self) -> tuple[int, int, int]:
        """The shape of the stack."""
        count, rows, columns = (
            math.prod(self.shape[axis] for axis in axes)
            for axes in (self.batch, self.rows, self.columns)
        )
        return count, rows, columns

    @property
    def is_plain(self) -> bool:
        """Whether the leaf is one matrix, with its elements in that order."""
        order = self.rows + self.columns
        return self.stacked[0] == 1 and order == tuple(sorted(order))

    @property
    def fans(self) -> tuple[int, int]:
        """How many inputs a matrix has, and how many outputs."""
        _, rows, columns = self.stacked
        return (columns, rows) if self.rows_are_outputs else (rows, columns)

    @property
    def rows_shape(self) -> tuple[int, int]:
        """A number for each output of each matrix. Orbax refuses an empty array."""
        return max(self.stacked[0], 1), max(self.fans[1], 1)

    def split(self, leaf: Array) -> Array:
        return leaf.transpose(self.batch + self.rows + self.columns).reshape(self.stacked)

    def join(self, stack: Array) -> Array:
        order = self.batch + self.rows + self.columns
        return stack.reshape([self.shape[axis] for axis in order]).transpose(np.argsort(order))
