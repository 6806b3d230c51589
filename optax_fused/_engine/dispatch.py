"""Hands leaves to their backends: a kernel on each shard, or lax on the whole."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from optax_fused._backends import lax as reference
from optax_fused._backends.base import ORIGIN, Table, Task
from optax_fused._engine import kernels
from optax_fused._engine.layout import Layout, axes_of, reshard_like, reshard_to, spec_of
from optax_fused._engine.plan import Entry
from optax_fused._engine.table import take
from optax_fused._formats.base import Arrays
from optax_fused._rule.adam import Leaf, Result
from optax_fused._rule.survey import PEAK, Survey


def _buckets(entries: Sequence[Entry], kernel: Sequence[bool]) -> list[list[int]]:
    """Leaves that one call can take: one backend, and split over the same mesh axes."""
    buckets = collections.defaultdict(list)
    for i, (entry, use_kernel) in enumerate(zip(entries, kernel, strict=True)):
        layout = entry.layout
        shards = (layout.mesh, axes_of(layout.inner or ())) if use_kernel else None
        buckets[shards, axes_of(layout.outer)].append(i)
    return list(buckets.values())


def _with_tangents(primal: Callable[..., Any], smooth: Callable[..., Any], *args: Any) -> Any:
    """`primal(*args)`, with the derivatives of `smooth`: kernels and bits have none."""
    function = jax.custom_jvp(lambda *xs: primal(*xs))
    function.defjvp(lambda xs, dxs: (function(*xs), jax.jvp(smooth, xs, dxs)[1]))
    return function(*args)


def _on_shards(
    function: Callable[[Any, list[Any]], tuple[Any, list[Any]]],
    layouts: Sequence[Layout],
    shared: Any,
    leaves: Sequence[Any],
) -> tuple[Any, list[Any]]:
    """Maps `function` from `(replicated, a tree for each leaf)` to the same, on each shard."""
    mesh, axes = layouts[0].mesh, layouts[0].open_axes
    if not axes:
        return function(shared, list(leaves))
    specs = (PartitionSpec(), [spec_of(layout.inner or ()) for layout in layouts])
    placed = [
        jax.tree.map(functools.partial(reshard_to, layout=layout), leaf)
        for layout, leaf in zip(layouts, leaves, strict=True)
    ]
    mapped = jax.shard_map(
        function, mesh=mesh, in_specs=specs, out_specs=specs, axis_names=axes, check_vma=False
    )
    return mapped(shared, placed)  # type: ignore[no-any-return]


def _across(found: Arrays, axes: tuple[str, ...]) -> dict[str, Array]:
    """Completes a survey of shards."""
    if not axes:
        return dict(found)
    return {
        name: lax.pmax(lax.stop_gradient(x), axes) if name == PEAK else lax.psum(x, axes)
        for name, x in found.items()
    }


def measure(
    survey: Survey, entries: Sequence[Entry], implementation: str, grads: Sequence[Array]
) -> dict[str, Array]:
    """The survey's reductions over each whole leaf, as vectors."""
    job = kernels.Job("measure", survey, implementation)

    def by_kernel(layouts: Sequence[Layout], grads: list[Array]) -> Any:
        def on_shard(_: None, grads: list[Array]) -> tuple[Any, list[Any]]:
            found = _across(kernels.call(job, grads), axes_of(layouts[0].inner or ()))
            return found, [None] * len(grads)

        return _on_shards(on_shard, layouts, None, grads)[0]

    kernel = [entry.route.survey and survey.dtype == jnp.float32 for entry in entries]
    parts, order = [], []
    for members in _buckets(entries, kernel):
        layouts, chosen = [entries[i].layout for i in members], [grads[i] for i in members]
        if kernel[members[0]]:
            found = _with_tangents(functools.partial(by_kernel, layouts), job.on(None), chosen)
        else:
            found = reference.measure(survey, chosen)
        parts.append(_across(found, axes_of(layouts[0].outer)))
        order += members
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return {n: take(jnp.concatenate([part[n] for part in parts]), inverse) for n in survey.names}


def _moved(columns: Arrays, entries: Sequence[Entry], leaves: Sequence[Leaf], side: str) -> Arrays:
    """The columns, with each leaf's origin moved by its `"outer"` or `"inner"` split."""
    splits = [getattr(entry.layout, side) for entry in entries]
    if not (axes_of(splits[0]) and any(entry.rule.stochastic for entry in entries)):
        return columns
    origins = [
        entry.layout.origin(split, leaf.grad.shape)
        for entry, split, leaf in zip(entries, splits, leaves, strict=True)
    ]
    return {**columns, ORIGIN: jnp.stack(origins) + columns.get(ORIGIN, 0)}


def _update_bucket(
    entries: Sequence[Entry], implementation: str | None, columns: Arrays, leaves: list[Leaf]
) -> list[Result]:
    """Updates leaves through a kernel, or with no `implementation` through lax."""
    tasks = tuple(Task(entry.rule, entry.layout.strides) for entry in entries)

    def by_lax(columns: Arrays, leaves: list[Leaf], smooth: bool = False) -> list[Result]:
        return reference.update(tasks, Table.stack(columns), leaves, smooth=smooth)

    def on_shard(columns: Arrays, leaves: list[Leaf]) -> tuple[None, list[Result]]:
        assert implementation is not None
        table = Table.stack(_moved(columns, entries, leaves, "inner"))
        return None, kernels.call(kernels.Job("update", tasks, implementation), table, leaves)

    def by_kernel(columns: Arrays, leaves: list[Leaf]) -> list[Result]:
        return _on_shards(on_shard, [entry.layout for entry in entries], columns, leaves)[1]

    return _with_tangents(  # type: ignore[no-any-return]
        by_lax if implementation is None else by_kernel,
        functools.partial(by_lax, smooth=True),
        _moved(columns, entries, leaves, "outer"),
        leaves,
    )


def update(
    entries: Sequence[Entry], implementation: str, columns: Arrays, leaves: Sequence[Leaf]
) -> list[Result]:
    """Applies the rule to each leaf, with that leaf's entry in each column."""
    kernel = [entry.route.kernel for entry in entries]
    results: dict[int, Result] = {}
    for members in _buckets(entries, kernel):
        # The work is done where the state is, which matters when only the state is sharded.
        moved = [
            jax.tree.map(functools.partial(reshard_like, model=_anchor(leaves[i])), leaves[i])
            for i in members
        ]
        done = _update_bucket(
            [entries[i] for i in members],
            implementation if kernel[members[0]] else None,
            {name: take(column, members) for name, column in columns.items()},
            moved,
        )
        results |= zip(members, done, strict=True)
    return [
        results[i]._replace(
            output=reshard_like(results[i].output, leaf.grad if leaf.param is None else leaf.param)
        )
        for i, leaf in enumerate(leaves)
    ]


def _anchor(leaf: Leaf) -> Array:
    return next(iter(leaf.stored.values()))
