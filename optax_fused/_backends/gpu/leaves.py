"""From leaves of any shape to the whole tiles that the GPU kernel takes, and back."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import Leaf, Results, Table, Task
from optax_fused._backends.gpu.kernel import Place, launch_kernel
from optax_fused._backends.gpu.launches import LANES, Tuning, schedule
from optax_fused._common.checks import with_standard_promotion
from optax_fused._pipeline.program import UPDATE, Program, combine

#: A launch has 4 KB for its arguments.
_MOST_POINTERS = 256


def _tuning(program: Program, leaf: Leaf) -> Tuning:
    leaves = min(_MOST_POINTERS // len({*leaf, *program.writes}), 64)
    if not program.writes:
        return Tuning(tile=2048, most_turns=16, most_leaves=leaves, most_elements=2**29)
    # Memory alone limits most kernels. With few bytes that need unpacking, arithmetic does
    # too: smaller tiles let more blocks overlap the two, and turns spread a block's setup.
    dtypes = [x.dtype for x in leaf.values()]
    is_packed = any(dtype.kind in "iu" or dtype.itemsize == 1 for dtype in dtypes)
    if is_packed and sum(dtype.itemsize for dtype in dtypes) <= 8:
        return Tuning(tile=512, most_turns=8, most_leaves=leaves)
    # Turns also spread the cost of reducing a block's totals.
    return Tuning(most_turns=8 if program.totals else 1, most_leaves=leaves)


def _ragged_end(flat: Array) -> Array:
    """The elements past the last whole tile, padded to one: Mosaic GPU masks nothing."""
    rest = flat.size % LANES
    return jnp.pad(flat[flat.size - rest :], (0, LANES - rest))


def _put_end(flat: Array, end: Array) -> Array:
    rest = flat.size % LANES
    with jax.enable_x64():
        return lax.dynamic_update_slice(flat, end[:rest], (np.int64(flat.size - rest),))


def _leaf_totals(name: str, parts: Sequence[Array], owners: Sequence[int], leaves: int) -> Array:
    """Joins the totals of each leaf's spans: wide tiles, narrow tiles and a ragged end."""
    spans: list[list[int]] = [[] for _ in range(leaves)]
    for span, owner in enumerate(owners):
        spans[owner].append(span)
    # Missing spans point at a zero past the last.
    columns = np.array([(own + [len(owners)] * 2)[:3] for own in spans], np.int32).T
    values = jnp.concatenate([*parts, jnp.zeros(1, parts[0].dtype)])
    return functools.reduce(functools.partial(combine, name), (values[c] for c in columns))


def run(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, interpret: bool = False
) -> Results:
    return run_with_stack(tasks, table, leaves, {}, interpret=interpret)[0]


@with_standard_promotion
def run_with_stack(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], stack: Leaf, *, interpret: bool
) -> tuple[Results, Leaf]:
    """`run`, with each leaf's `GRAD` or `UPDATE` at its row of a stack, which is returned.

    That spares a copy. It is for leaves of one size, which is a multiple of `LANES`.
    """
    shapes = [next(iter(leaf.values())).shape for leaf in leaves]
    leaf_of, sizes = list(range(len(leaves))), [*map(math.prod, shapes)]
    places, sources, targets = [], [], []
    for task, leaf, shape, size in zip(tasks, leaves, shapes, sizes, strict=True):
        places.append(Place.of(task, shape))
        flat = {name: x.reshape(-1) for name, x in leaf.items()}
        targets.append({name: flat.pop(name) for name in task.program.rewrites})
        sources.append(flat)
        if UPDATE in task.program.writes and UPDATE not in stack:
            targets[-1][UPDATE] = lax.empty((size,), task.program.update_dtype)

    # A ragged end joins the launches as a small leaf of its own.
    ends = {}
    for i, size in enumerate(sizes):
        if size % LANES:
            ends[i] = len(leaf_of)
            leaf_of.append(i)
            first = size - size % LANES if tasks[i].program.streams else 0
            padding = -size % LANES if tasks[i].program.totals_need_mask else 0
            places.append(places[i]._replace(first=first, padding=padding))
            sources.append(jax.tree.map(_ragged_end, sources[i]))
            # The barrier reads the end before a launch writes the rest, or XLA would copy.
            end = jax.tree.map(_ragged_end, targets[i])
            targets[i], end = lax.optimization_barrier((targets[i], end))
            targets.append(end)

    work = [
        (
            (tasks[i].program, tuple((name, x.dtype) for name, x in sorted(leaves[i].items()))),
            sizes[i] if number == i else LANES,
            _tuning(tasks[i].program, {**leaves[i], **stack}),
        )
        for number, i in enumerate(leaf_of)
    ]
    parts, owners, flat = [], [], {name: x.reshape(-1) for name, x in stack.items()}
    for launch, members in schedule(work):
        (written, totals), flat = launch_kernel(
            tasks[leaf_of[members[0]]].program,
            launch,
            tuple(places[i] for i in members),
            interpret,
            table,
            np.array([tasks[leaf_of[i]].row for i in members], np.int32),
            [sources[i] for i in members],
            [targets[i] for i in members],
            flat,
        )
        for i, target in zip(members, written, strict=True):
            targets[i] = target
        parts.append(totals)
        owners += [leaf_of[i] for i in members]

    for i, end_leaf in ends.items():
        targets[i] = jax.tree.map(_put_end, targets[i], targets[end_leaf])
    written = [
        {name: x.reshape(shape) for name, x in target.items()}
        for shape, target in zip(shapes, targets, strict=False)
    ]
    joined = {
        n: _leaf_totals(n, [part[n] for part in parts], owners, len(leaves)) for n in parts[0]
    }
    return (written, joined), {name: x.reshape(stack[name].shape) for name, x in flat.items()}
