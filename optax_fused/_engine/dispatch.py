"""Hands leaves to their backends: a kernel on each shard, or lax on the whole."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._backends import in_turn, kernels, packs
from optax_fused._backends import lax as reference
from optax_fused._backends.base import ORIGIN, Leaf, Results, Table, Task, in_order
from optax_fused._common.indices import put
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.program import GRAD, PARAM, UPDATE, Program
from optax_fused._sharding import host, shards
from optax_fused._sharding.layout import Layout, axes_of
from optax_fused._sharding.placement import reshard_as, reshard_like

_ARRANGEMENTS: dict[str, Callable[..., Results]] = {
    "apart": reference.run,
    "packed": packs.run,
    "in turn": in_turn.run,
}


class Work(NamedTuple):
    """One pass over one leaf."""

    program: Program
    layout: Layout
    #: The `implementation` that picks its kernel, or `None` for lax.
    kernel: str | None = None
    #: For lax: one of `_ARRANGEMENTS`.
    arrangement: str = "apart"


def _buckets(works: Sequence[Work]) -> list[list[int]]:
    """Leaves that one call can take: one backend, and split over the same mesh axes."""
    buckets = collections.defaultdict(list)
    for i, (_, layout, kernel, arrangement) in enumerate(works):
        split = (layout.mesh, axes_of(layout.inner or ())) if kernel else None
        buckets[split, arrangement, axes_of(layout.outer)].append(i)
    return list(buckets.values())


def with_tangents(primal: Callable[..., Any], smooth: Callable[..., Any], *args: Any) -> Any:
    """`primal(*args)`, with the derivatives of `smooth`: kernels and bits have none."""
    function = jax.custom_jvp(lambda *xs: primal(*xs))
    function.defjvp(lambda xs, dxs: (function(*xs), jax.jvp(smooth, xs, dxs)[1]))
    return function(*args)


def _moved(columns: Arrays, works: Mapping[int, Work], leaves: Sequence[Leaf], side: str) -> Arrays:
    """The columns, with each leaf's origin moved by its `"outer"` or `"inner"` split."""
    splits = [getattr(work.layout, side) for work in works.values()]
    if not (axes_of(splits[0]) and any(work.program.streams for work in works.values())):
        return columns
    origins = [
        work.layout.origin(split, leaf[GRAD].shape)
        for work, split, leaf in zip(works.values(), splits, leaves, strict=True)
    ]
    zeros = np.zeros(len(next(iter(columns.values()))), np.uint32)
    moves = put(zeros, list(works), jnp.stack(origins))
    return {**columns, ORIGIN: moves + columns.get(ORIGIN, zeros)}


def _run_bucket(works: Mapping[int, Work], columns: Arrays, leaves: list[Leaf]) -> Results:
    """`works` are by row. All buckets share the columns, so XLA builds their table once."""
    tasks = tuple(Task(work.program, work.layout.strides, row) for row, work in works.items())
    layouts = [work.layout for work in works.values()]
    _, layout, kernel, arrangement = next(iter(works.values()))

    def by_lax(columns: Arrays, leaves: list[Leaf]) -> Results:
        return _ARRANGEMENTS[arrangement](tasks, Table.stack(columns), leaves)

    def smooth(columns: Arrays, leaves: list[Leaf]) -> Results:
        return reference.run(tasks, Table.stack(columns), leaves, smooth=True)

    def on_shard(columns: Arrays, leaves: list[Leaf]) -> Results:
        assert kernel is not None
        table = Table.stack(_moved(columns, works, leaves, "inner"))
        written, totals = kernels.run(tasks, kernel, table, leaves)
        return written, shards.join_totals(totals, axes_of(layout.inner or ()))

    def by_kernel(columns: Arrays, leaves: list[Leaf]) -> Results:
        return shards.on_each(on_shard, layouts, columns, leaves)

    # The work is done where the state is, which matters when only the state is sharded.
    moved = [
        {name: reshard_as(x, own.typed) for name, x in leaf.items()}
        for own, leaf in zip(layouts, leaves, strict=True)
    ]
    written, totals = with_tangents(
        by_kernel if kernel else by_lax,
        smooth,
        _moved(columns, works, leaves, "outer"),
        moved,
    )
    models = [leaf | {UPDATE: leaf.get(PARAM, leaf[GRAD])} for leaf in leaves]
    return [
        {name: reshard_like(x, model[name]) for name, x in own.items()}
        for own, model in zip(written, models, strict=True)
    ], shards.join_totals(totals, axes_of(layout.outer))


def run(works: Sequence[Work], columns: Arrays, leaves: Sequence[Leaf]) -> Results:
    """Does each leaf's work, with that leaf's entry in each column."""
    if not works:
        return [], {}
    parts = []
    for bucket in _buckets(works):

        def run_part(part: list[int], present: list[Leaf], bucket: list[int] = bucket) -> Results:
            return _run_bucket({bucket[i]: works[bucket[i]] for i in part}, columns, present)

        written, totals = host.stream(run_part, [leaves[i] for i in bucket])
        joined = {name: jnp.concatenate([own[name] for own in totals]) for name in totals[0]}
        parts.append(([bucket[i] for i in written], ([*written.values()], joined)))
    return in_order(parts)
