"""The Mosaic GPU update kernel: many leaves a launch, in place.

A block finds its leaf, loads one tile, applies the rule and stores the tile. Only the
loads and stores are written out for each leaf; the arithmetic is there once.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends import gpu_tiles as tiles
from optax_fused._backends.base import ORIGIN, Table, Task, strides_of, wrap
from optax_fused._backends.gpu_launches import LANES, Span, Tuning, schedule
from optax_fused._rule import adam
from optax_fused._rule.adam import Leaf, Result, Rule

TUNING = Tuning()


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

    def index(self, position: Array) -> Array:
        position += wrap(self.first)
        return sum((lax.div(position, wrap(n)) * wrap(gap) for n, gap in self.gaps), position)


def _locate(block: Array, spans: Sequence[Span]) -> tuple[Array, Array, Array]:
    """The block's slot, its tile within the slot's span, and that span's start."""
    first_block = first_slot = 0
    found: list[Array] = []
    block = block.astype(jnp.uint32)
    for span, run in itertools.groupby(spans):
        within, size = block - wrap(first_block), wrap(span.tiles)
        here = [lax.div(within, size) + wrap(first_slot), lax.rem(within, size)]
        here.append(jnp.asarray(wrap(span.start)))
        reached = block >= wrap(first_block)
        found = [*map(functools.partial(lax.select, reached), here, found)] if found else here
        count = len(list(run))
        first_block += count * span.tiles
        first_slot += count
    return found[0].astype(jnp.int32), found[1], found[2]


@functools.partial(jax.jit, static_argnums=range(5))
def _launch(
    rule: Rule,
    tile: int,
    spans: tuple[Span, ...],
    places: tuple[_Place, ...],
    interpret: bool,
    table: Table,
    rows: Array,
    sources: list[tuple[Array, Array | None]],
    results: list[Result],
) -> list[Result]:
    registers = tiles.layout(tile, (sources, results))

    def body(inputs: Any, results: list[Any], block: Array) -> None:
        table, rows, sources = inputs
        slot, number, start = _locate(block, spans)

        def load(i: int) -> Leaf:
            grad, param = sources[i]
            refs = Leaf(grad, results[i].output if rule.in_place else param, results[i].stored)
            return jax.tree.map(lambda r: tiles.load(r, spans[i], number, registers, tile), refs)

        leaf = tiles.choose(slot, load, len(spans))
        row = table.row(rows[slot])
        index = None
        if rule.stochastic:
            position = plgpu.broadcasted_iota(jnp.uint32, (tile,), 0, layout=registers)
            position += number * wrap(tile) + start
            branches = len(places) if len(set(places)) > 1 else 1
            index = tiles.choose(slot, lambda i: places[i].index(position), branches)
            index += row.get(ORIGIN, wrap(0))
        result = adam.apply(rule, row, index, leaf)

        def store(i: int) -> None:
            for ref, value in zip(*map(jax.tree.leaves, (results[i], result)), strict=True):
                tiles.window(ref, spans[i], number, tile)[...] = value

        tiles.choose(slot, store, len(spans))

    blocks = sum(span.tiles for span in spans)
    return tiles.run(body, (blocks,), interpret, (table, rows, sources), results)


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

    kinds = [(tasks[i].rule, *(x.dtype for x in jax.tree.leaves(leaves[i]))) for i in rows]
    for tile, members, spans in schedule(kinds, [grad.size for grad, _ in sources], TUNING):
        done = _launch(
            tasks[rows[members[0]]].rule,
            tile,
            spans,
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
