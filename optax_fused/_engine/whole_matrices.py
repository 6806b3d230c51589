"""The last pass of a step, where a rule may first need to see whole matrices."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import products
from optax_fused._backends.base import Leaf, Results, in_order
from optax_fused._common.indices import take
from optax_fused._engine import dispatch, matrix_batch
from optax_fused._engine.dispatch import Work
from optax_fused._engine.matrix_batch import MatrixBatch
from optax_fused._engine.plan import LeafPlan, Plan
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.step import DIRECTION_FACTOR
from optax_fused._rules.base import MatrixRule
from optax_fused._sharding import host, placement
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


def _columns_at(columns: Arrays, numbers: Sequence[int]) -> dict[str, Array]:
    return {name: take(column, numbers) for name, column in columns.items()}


def _run_batch(
    plan: Plan,
    works: Sequence[Work],
    columns: Arrays,
    numbers: list[int],
    leaves: list[Leaf],
    rows: Arrays,
) -> tuple[Results, Arrays]:
    plans = tuple(plan.leaves[i] for i in numbers)
    rule, matrices = plans[0].group.rule, tuple(x.matrices for x in plans if x.matrices)
    assert isinstance(rule, MatrixRule)
    batch = MatrixBatch(plan.setup, rule, plans, matrices, tuple(works[i] for i in numbers))
    own, names = _columns_at(columns, numbers), [rows_key(leaf.id) for leaf in plans]
    fans = np.array([x.fans for x in matrices], np.float64).T
    own[DIRECTION_FACTOR] = jnp.asarray(rule.output_factors(own, *fans), plan.real_dtype)
    (written, totals), kept = matrix_batch.run(
        batch, own, host.fetch(leaves), [*map(rows.get, names)]
    )
    for new, old in zip(written, leaves, strict=True):
        new |= host.store({name: x for name, x in new.items() if host.holds(old.get(name))})
    return (written, totals), {n: x for n, x in zip(names, kept, strict=True) if x is not None}


def run(
    plan: Plan, works: Sequence[Work], columns: Arrays, leaves: Sequence[Leaf], rows: Arrays
) -> tuple[Results, dict[str, Array]]:
    """`dispatch.run`, and the next `rows`: what the rules keep for each output of a matrix."""
    rows, batches = dict(rows), list(_batches(plan.leaves))
    parts: list[tuple[Sequence[int], Results]] = []
    for numbers in batches:
        given = [leaves[i] for i in numbers]
        if parts and any(map(host.holds, jax.tree.leaves(given))):
            # An offloaded batch comes in once the last has gone out.
            given, done = lax.optimization_barrier((given, parts[-1][1]))
            parts[-1] = parts[-1][0], done
        results, kept = _run_batch(plan, works, columns, numbers, given, rows)
        parts.append((numbers, results))
        rows |= kept
    if rest := sorted(set(range(len(works))) - set(itertools.chain(*batches))):
        others = [works[i] for i in rest], _columns_at(columns, rest), [leaves[i] for i in rest]
        parts.append((rest, dispatch.run(*others)))
    return in_order(parts), rows
