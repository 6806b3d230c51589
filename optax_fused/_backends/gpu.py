"""The Mosaic GPU update kernel: many leaves a launch, in place.

A block finds its leaf, loads one tile, applies the rule and stores the tile. Only the
loads and stores are written out for each leaf; the arithmetic is there once.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends import gpu_tiles as tiles
from optax_fused._backends.base import ORIGIN, Table, Task, strides_of, wrap
from optax_fused._backends.gpu_launches import LANES, Launch, Tuning, schedule
from optax_fused._rule import adam
from optax_fused._rule.adam import Leaf, Result, Rule

#: Memory alone limits most kernels. With this few bytes to load for an element, arithmetic
#: does too: smaller tiles let more blocks overlap the two, and turns spread a block's setup.
_FEW_BYTES = 6
_TUNING, _FEW_BYTES_TUNING = Tuning(), Tuning(tile=512, most_turns=8)


class _Place(NamedTuple):
    """Where a flat array's elements lie in the unsharded leaf."""

    #: The array's first element within its shard.
    first: int
    #: Pairs `(period, gap)`: after each `period` elements, other shards hold `gap` more.
    gaps: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, task: Task, shape: Sequence[int]) -> "_Place":
        local = strides_of(shape)
        gaps = [
            (local[axis], task.strides[axis] - shape[axis + 1] * task.strides[axis + 1])
            for axis in range(len(shape) - 1)
        ]
        return cls(0, tuple(pair for pair in gaps if pair[1] and task.rule.stochastic))

    def unsharded(self, position: Array) -> Array:
        position += wrap(self.first)
        return sum((lax.div(position, wrap(n)) * wrap(gap) for n, gap in self.gaps), position)


@functools.partial(jax.jit, static_argnums=range(4))
def _launch(
    rule: Rule,
    launch: Launch,
    places: tuple[_Place, ...],
    interpret: bool,
    table: Table,
    rows: Array,
    sources: list[tuple[Array, Array | None]],
    results: list[Result],
) -> list[Result]:
    registers, slots = tiles.layout(launch, (sources, results)), len(launch.spans)

    def body(inputs: Any, results: list[Any], block: tiles.Block) -> None:
        table, rows, sources = inputs
        leaves = [
            Leaf(grad, result.output if rule.in_place else param, result.stored)
            for (grad, param), result in zip(sources, results, strict=True)
        ]
        first = block.number * launch.turns
        row = table.row(rows[block.slot])
        # In place, an inactive leaf is simply not stored, which is cheaper than a select.
        active = row.pop("active") > 0 if rule.in_place and "active" in row else True

        def turn(tile: Array, _: None = None) -> None:
            leaf = tiles.choose(
                block.slot, lambda i: tiles.load(leaves[i], launch, i, tile, registers), slots
            )
            index = None
            if rule.stochastic:
                position = plgpu.broadcasted_iota(jnp.uint32, (launch.tile,), 0, layout=registers)
                position += tile * launch.tile + block.start
                branches = slots if len(set(places)) > 1 else 1
                index = tiles.choose(block.slot, lambda i: places[i].unsharded(position), branches)
                index += row.get(ORIGIN, wrap(0))
            values = jax.tree.leaves(adam.apply(rule, row, index, leaf))

            def store(i: int) -> None:
                windows = tiles.windows(results[i], launch, i, tile)
                for window, value in zip(windows, values, strict=True):
                    window[...] = value

            pl.when(active)(lambda: tiles.choose(block.slot, store, slots))

        if launch.turns == 1:
            turn(first)
        else:
            lax.fori_loop(first, first + block.turns, turn, None)

    return tiles.run(body, launch, interpret, (table, rows, sources), results)


def update(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, interpret: bool = False
) -> list[Result]:
    """Updates leaf `i` with row `i`."""
    rows = list(range(len(leaves)))
    places, sources, results = [], [], []
    for task, leaf in zip(tasks, leaves, strict=True):
        places.append(_Place.of(task, leaf.grad.shape))
        grad, param, stored = jax.tree.map(lambda x: x.reshape(-1), leaf)
        if task.rule.in_place:
            output, param = param, None
        else:
            output = lax.empty(grad.shape, task.rule.update_dtype)
        sources.append((grad, param))
        results.append(Result(output, stored))

    # A ragged end joins the launches as a small leaf of its own.
    ends = {}
    for i, leaf in enumerate(leaves):
        if rest := leaf.grad.size % LANES:
            ends[i] = len(rows)
            rows.append(i)
            places.append(places[i]._replace(first=leaf.grad.size - rest))
            sources.append(jax.tree.map(tiles.ragged_end, sources[i]))
            # The barrier reads the end before a launch writes the rest, or XLA would copy.
            end = jax.tree.map(tiles.ragged_end, results[i])
            results[i], end = lax.optimization_barrier((results[i], end))
            results.append(end)

    kinds = [(tasks[i].rule, tuple(x.dtype for x in jax.tree.leaves(leaves[i]))) for i in rows]
    loaded = [sum(dtype.itemsize for dtype in dtypes) for _, dtypes in kinds]
    tunings = [_FEW_BYTES_TUNING if size <= _FEW_BYTES else _TUNING for size in loaded]
    sizes = [grad.size for grad, _ in sources]
    for launch, members in schedule(zip(kinds, sizes, tunings, strict=True)):
        done = _launch(
            tasks[rows[members[0]]].rule,
            launch,
            tuple(places[i] for i in members),
            interpret,
            table,
            np.array([rows[i] for i in members], np.int32),
            [sources[i] for i in members],
            [results[i] for i in members],
        )
        for i, result in zip(members, done, strict=True):
            results[i] = result

    for i, end in ends.items():
        results[i] = jax.tree.map(_put_end, results[i], results[end])
    return [
        jax.tree.map(lambda x, shape=leaf.grad.shape: x.reshape(shape), result)
        for leaf, result in zip(leaves, results, strict=False)
    ]


def _put_end(flat: Array, end: Array) -> Array:
    rest = flat.size % LANES
    with jax.enable_x64():
        return lax.dynamic_update_slice(flat, end[:rest], (np.int64(flat.size - rest),))
