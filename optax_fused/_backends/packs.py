"""lax on many small leaves as one array: XLA compiles the program once, and launches it once."""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import Leaf, Results, Table, Task, in_order
from optax_fused._backends.lax import on_arrays, sealed
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.indices import runs_within
from optax_fused._pipeline.program import GRAD, PEAK, Program, reduce

#: Each leaf fills whole lines of this many elements, which share its scalars.
_LINE = 128
_MOST_LINES = 2048


def _lines(size: int) -> int:
    return -(-size // _LINE)


def _pack(arrays: Sequence[Array]) -> Array:
    padded = [lax.pad(x.ravel(), x.dtype.type(0), [(0, -x.size % _LINE, 0)]) for x in arrays]
    return jnp.concatenate(padded).reshape(-1, _LINE)


@functools.partial(jax.jit, static_argnums=2)
def _unpack(packed: Leaf, offset: Array, shape: tuple[int, ...]) -> Leaf:
    take = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return {n: take(x.ravel(), offset, math.prod(shape)).reshape(shape) for n, x in packed.items()}


def _on_lines(program: Program, table: Table, rows: Array, firsts: Any, packed: Leaf) -> Any:
    """Each line has its row of the table, and the index of its first element in its leaf."""
    shape, index = packed[GRAD].shape, None
    own = jax.tree.map(lambda matrix: matrix[rows].T[None, :, :, None], table)
    row = {name: jnp.broadcast_to(x, shape) for name, x in own.row(0).items()}
    if program.streams:
        index = lax.broadcasted_iota(jnp.uint32, shape, 1) + firsts[:, None]
    return on_arrays(program, row, index, packed)


@functools.partial(jax.jit, static_argnums=0)
def _run_pack(program: Program, table: Table, rows: Array, leaves: list[Leaf]) -> Results:
    lines = np.array([_lines(leaf[GRAD].size) for leaf in leaves])
    owners, starts = (
        np.repeat(np.arange(len(leaves), dtype=np.int32), lines),
        lines.cumsum() - lines,
    )
    packed = {name: _pack([leaf[name] for leaf in leaves]) for name in leaves[0]}
    firsts = (np.arange(len(owners)) - starts[owners]).astype(np.uint32) * _LINE
    compute = functools.partial(_on_lines, program, table, rows[owners], firsts, packed)
    results: list[Leaf] = [{} for _ in leaves]
    if program.writes:
        # Or XLA would repeat the program for each leaf that it takes from the results. As data,
        # the offsets let leaves of one shape share the code that takes them.
        offsets = [*(starts * _LINE).astype(np.int32)]
        (written, terms), offsets = sealed(lambda: (compute(), offsets), packed[GRAD])
        written, offsets = lax.optimization_barrier((written, offsets))
        results = [
            _unpack(written, x, leaf[GRAD].shape) for x, leaf in zip(offsets, leaves, strict=True)
        ]
    else:
        terms = compute()[1]
    if not terms:
        return results, {}
    is_own = owners == lax.broadcasted_iota(jnp.int32, (len(leaves), 1), 0)
    if program.totals_need_mask:
        sizes = np.array([leaf[GRAD].size for leaf in leaves], np.uint32)
        is_real = (
            lax.broadcasted_iota(jnp.uint32, (1, _LINE), 1) < (sizes[owners] - firsts)[:, None]
        )
        terms = {name: jnp.where(is_real, x, 0) for name, x in terms.items()}
    of_lines = {name: reduce(name, x, 1) for name, x in terms.items()}
    # The sums together, as XLA gives each reduction of a reduction its own launch.
    sums = [name for name in terms if name != PEAK]
    totals = {PEAK: reduce(PEAK, jnp.where(is_own, of_lines[PEAK], 0), 1)} if PEAK in terms else {}
    if sums:
        stacked = jnp.stack([of_lines[name] for name in sums])[:, None]
        totals |= zip(sums, jnp.where(is_own, stacked, 0).sum(2), strict=True)
    return results, totals


def _packs(tasks: Sequence[Task], leaves: Sequence[Leaf]) -> Iterator[list[int]]:
    alike = collections.defaultdict(list)
    for number, (task, leaf) in enumerate(zip(tasks, leaves, strict=True)):
        alike[task.program, *((name, x.dtype) for name, x in sorted(leaf.items()))].append(number)
    for numbers in alike.values():
        yield from runs_within({i: _lines(leaves[i][GRAD].size) for i in numbers}, _MOST_LINES)


@with_standard_promotion
def run(tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf]) -> Results:
    """For leaves that are neither sharded nor empty."""
    done = []
    for pack in _packs(tasks, leaves):
        rows = np.array([tasks[i].row for i in pack], np.int32)
        done.append(
            (pack, _run_pack(tasks[pack[0]].program, table, rows, [leaves[i] for i in pack]))
        )
    return in_order(done)
