"""The last pass of a step, with the stage before it in which a rule sees whole matrices.

A batch of equal matrices is measured, scaled into one stack, and transformed. The usual pass
then takes the result in place of the rule's element-wise direction.
"""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import products
from optax_fused._backends.base import Leaf, Results
from optax_fused._common.indices import take
from optax_fused._engine import dispatch, passes
from optax_fused._engine.dispatch import Work
from optax_fused._engine.plan import LeafPlan, Plan
from optax_fused._formats.base import Arrays
from optax_fused._pipeline import direction
from optax_fused._pipeline.direction import Direction
from optax_fused._pipeline.program import ACTIVE, DIRECTION, GRAD, GRAD_SUM, UPDATE
from optax_fused._pipeline.step import DIRECTION_FACTOR
from optax_fused._rules.base import MatrixRule
from optax_fused._rules.matrices import Matrices
from optax_fused._sharding import dealing, host, placement
from optax_fused._sharding.layout import axes_of
from optax_fused._state.state import rows_key


def _batches(leaves: Sequence[LeafPlan]) -> Iterator[list[int]]:
    """The leaves whose matrices can share a stack, in even parts within the bound."""
    alike = collections.defaultdict(list)
    for number, leaf in enumerate(leaves):
        if leaf.matrices is not None:
            where = leaf.layout.mesh, leaf.layout.inner, axes_of(leaf.layout.outer)
            alike[leaf.group.rule, leaf.dtype, leaf.matrices.stacked, where].append(number)
    for (_, _, (count, *sides), (mesh, *_)), numbers in alike.items():
        devices = placement.parts(mesh, leaves[numbers[0]].layout.open_axes)
        most = max(products.MOST_ELEMENTS // products.temporaries(*sides), 1) * devices
        parts = -(-len(numbers) // max(most // count, 1))
        yield from (part.tolist() for part in np.array_split(numbers, parts))


def _transform_in(
    dtype: np.dtype,
    rule: MatrixRule,
    implementation: str,
    mesh: Any,
    xs: list[Array],
    guards: Array,
) -> list[Array]:
    stack = jnp.concatenate([x.astype(dtype) for x in xs])
    stack = dealing.deal(functools.partial(products.run, rule, implementation), mesh, stack, guards)
    return [x.astype(xs[0].dtype) for x in jnp.split(stack, len(xs))]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _transform(
    rule: MatrixRule, implementation: str, mesh: Any, xs: list[Array], guards: Array
) -> list[Array]:
    """In the dtype of the platform that the program is lowered for, with exact derivatives."""

    @functools.cache
    def in_(dtype: np.dtype) -> Any:
        return jax.jit(functools.partial(_transform_in, dtype, rule, implementation, mesh))

    def by_platform(*args: Any) -> Any:
        on = {p: in_(rule.matrix_dtype(p, xs[0].dtype)) for p in ("cuda", "rocm", "tpu", "default")}
        return lax.platform_dependent(*args, **on)

    return dispatch.with_tangents(by_platform, in_(xs[0].dtype), xs, guards)  # type: ignore[no-any-return]


def _directions(
    rule: MatrixRule,
    implementation: str,
    mesh: Any,
    matrices: Sequence[Matrices],
    columns: Arrays,
    totals: Arrays,
    before: list[Array],
    kept: list[Any],
) -> tuple[list[Array], list[Any]]:
    """For one batch, from the element-wise directions to the final ones, and the new rows."""
    count = matrices[0].stacked[0]
    xs = [own.split(x) for own, x in zip(matrices, before, strict=True)]
    if not totals:
        sums = [jax.tree.map(lambda x: x.sum((1, 2)), direction.squares(x)) for x in xs]
        totals = jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums)
    squares, unit = direction.best_squares(totals)
    each = {name: jnp.repeat(column, count) for name, column in columns.items()}
    factor, guards = rule.input_factors(each, squares, unit)
    units, factors = (jnp.split(x[:, None, None], len(xs)) for x in (unit, factor))
    scaled = [(x * a * b).astype(x.dtype) for x, a, b in zip(xs, units, factors, strict=True)]

    results, rows = [], []
    for i, after in enumerate(_transform(rule, implementation, mesh, scaled, guards)):
        row = {name: column[i] for name, column in columns.items()} if rule.concludes else {}
        after, new = rule.conclude(row, matrices[i], xs[i], after, kept[i])
        results.append(matrices[i].join(after.astype(xs[i].dtype)))
        if new is not None and ACTIVE in row:
            new = jnp.where(row[ACTIVE] > 0, new, kept[i])
        rows.append(new if new is None else new.astype(kept[i].dtype))
    return results, rows


def _run_batch(
    plan: Plan, works: Mapping[int, Work], columns: Arrays, leaves: list[Leaf], kept: list[Any]
) -> tuple[Results, list[Any]]:
    numbers = list(works)
    plans = [plan.leaves[i] for i in numbers]
    rule, matrices = plans[0].group.rule, [leaf.matrices for leaf in plans if leaf.matrices]
    assert isinstance(rule, MatrixRule)
    sources = [
        {
            name: leaf[name]
            for name in (GRAD, GRAD_SUM, *own.group.format.fields(own.dtype))
            if name in leaf
        }
        for own, leaf in zip(plans, leaves, strict=True)
    ]
    programs = [Direction(leaf.dtype, rule, leaf.group.format) for leaf in plans]

    totals: Arrays = {}
    if matrices[0].stacked[0] == 1 and not axes_of(plans[0].layout.outer):
        measures = [
            passes.work(plan.setup, leaf, program.measured())
            for leaf, program in zip(plans, programs, strict=True)
        ]
        totals = dispatch.run(measures, columns, sources, numbers)[1]
        # To compute the directions again takes less time and memory than to keep them.
        sources, totals = lax.optimization_barrier((sources, totals))
    bare = [Work(program, leaf.layout) for leaf, program in zip(plans, programs, strict=True)]
    before = [own[UPDATE] for own in dispatch.run(bare, columns, sources, numbers)[0]]

    mesh = plans[0].layout.mesh
    after, kept = dealing.with_open_layout(
        functools.partial(_directions, rule, plan.setup.implementation, mesh, matrices),
        ({name: take(x, numbers) for name, x in columns.items()}, totals, before, kept),
        like=(before, kept),
    )
    whole = [leaf | {DIRECTION: x} for leaf, x in zip(leaves, after, strict=True)]
    return dispatch.run([*works.values()], columns, whole, numbers), kept


def _direction_factors(plan: Plan, columns: Arrays) -> Array:
    factors = jnp.ones(len(plan.leaves), plan.real_dtype)
    kinds = [(leaf.group.rule, leaf.matrices) for leaf in plan.leaves]
    for rule, matrices in dict.fromkeys(kinds):
        if isinstance(rule, MatrixRule) and matrices is not None:
            is_own = np.array([kind == (rule, matrices) for kind in kinds])
            factors = jnp.where(is_own, rule.output_factor(columns, matrices), factors)
    return factors


def run(
    plan: Plan, works: Sequence[Work], columns: Arrays, leaves: Sequence[Leaf], rows: Arrays
) -> tuple[Results, dict[str, Array]]:
    """`dispatch.run`, and the next `rows`: what the rules keep for each output of a matrix."""
    if not (batches := list(_batches(plan.leaves))):
        return dispatch.run(works, columns, leaves), dict(rows)
    columns, rows = {**columns, DIRECTION_FACTOR: _direction_factors(plan, columns)}, dict(rows)
    parts: list[tuple[Sequence[int], Results]] = []
    for batch in batches:
        given, names = [leaves[i] for i in batch], [rows_key(plan.leaves[i].id) for i in batch]
        if parts and any(map(host.holds, jax.tree.leaves(given))):
            # An offloaded batch comes in once the last has gone out.
            given, done = lax.optimization_barrier((given, parts[-1][1]))
            parts[-1] = parts[-1][0], done
        (written, totals), kept = _run_batch(
            plan, {i: works[i] for i in batch}, columns, host.fetch(given), [*map(rows.get, names)]
        )
        for own, old in zip(written, given, strict=True):
            own |= host.store({name: x for name, x in own.items() if host.holds(old.get(name))})
        parts.append((batch, (written, totals)))
        rows |= {name: x for name, x in zip(names, kept, strict=True) if x is not None}
    if rest := sorted(set(range(len(works))) - set(itertools.chain(*batches))):
        others = [works[i] for i in rest], columns, [leaves[i] for i in rest], rest
        parts.append((rest, dispatch.run(*others)))
    return dispatch.in_order(parts), rows
