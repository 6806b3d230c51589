"""One batch of equal matrices: measured, scaled into a stack, transformed, and stepped."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import kernels, products, routing
from optax_fused._backends.base import Leaf, Results, Table, Task
from optax_fused._engine import dispatch, passes
from optax_fused._engine.dispatch import Work
from optax_fused._engine.plan import LeafPlan
from optax_fused._formats import Float32
from optax_fused._formats.base import Arrays
from optax_fused._pipeline import direction
from optax_fused._pipeline.direction import Direction
from optax_fused._pipeline.gradients import GRADIENT_FACTORS
from optax_fused._pipeline.program import ACTIVE, DIRECTION, GRAD, GRAD_SUM, UPDATE, Program
from optax_fused._pipeline.step import DIRECTION_FACTOR, Finish, Step
from optax_fused._rules.base import Identity, MatrixRule
from optax_fused._rules.matrices import Matrices
from optax_fused._sharding import dealing
from optax_fused._sharding.layout import Layout, axes_of
from optax_fused._state.setup import Setup

_LARGE = 2**21


class MatrixBatch(NamedTuple):
    """Leaves of one rule, dtype and layout, whose stacks have one shape."""

    setup: Setup
    rule: MatrixRule
    leaves: tuple[LeafPlan, ...]
    matrices: tuple[Matrices, ...]
    #: Each leaf's last pass.
    works: tuple[Work, ...]

    def sources(self, leaves: list[Leaf]) -> list[Leaf]:
        """The arrays that the element-wise direction comes from."""
        names = [(GRAD, GRAD_SUM, *x.group.format.fields(x.dtype)) for x in self.leaves]
        return [{n: x[n] for n in own if n in x} for own, x in zip(names, leaves, strict=True)]

    def directions(self, measures: bool) -> list[Direction]:
        return [Direction(x.dtype, self.rule, x.group.format, measures) for x in self.leaves]


class _Stage(NamedTuple):
    """What batches that share a traced transform have in common."""

    rule: MatrixRule
    implementation: str
    layout: Layout
    stack_axes: tuple[int, ...]


def _transform_in(dtype: np.dtype, stage: _Stage, xs: list[Array], guards: Array) -> list[Array]:
    stacks = [x.astype(dtype) for x in xs]
    if len(xs) > 1 and xs[0].size >= _LARGE:
        # Fused into the concatenation, the arithmetic would take three times as long.
        stacks = [*map(lax.optimization_barrier, stacks)]
    on_each = functools.partial(products.run, stage.rule, stage.implementation)
    results = dealing.deal(on_each, stage.layout, stage.stack_axes, stacks, guards)
    return [x.astype(xs[0].dtype) for x in results]


@functools.partial(jax.jit, static_argnums=0)
def _transform(stage: _Stage, xs: list[Array], guards: Array) -> list[Array]:
    """In the dtype of the platform that the program is lowered for, with exact derivatives."""

    @functools.cache
    def in_(dtype: np.dtype) -> Any:
        return jax.jit(functools.partial(_transform_in, dtype, stage))

    def by_platform(xs: list[Array], guards: Array) -> Any:
        platforms = "cuda", "rocm", "tpu", "default"
        on = {name: in_(stage.rule.matrix_dtype(name, xs[0].dtype)) for name in platforms}
        return lax.platform_dependent(xs, guards, **on)

    return dispatch.with_tangents(by_platform, in_(xs[0].dtype), xs, guards)  # type: ignore[no-any-return]


def _final_directions(
    batch: MatrixBatch, columns: Arrays, totals: Arrays, before: list[Array], kept: list[Any]
) -> tuple[list[Array], list[Any]]:
    """From the element-wise directions to the rule's, and its new rows."""
    rule, matrices = batch.rule, batch.matrices
    stage = _Stage(rule, batch.setup.implementation, batch.leaves[0].layout, matrices[0].batch)
    xs = [own.split(x) for own, x in zip(matrices, before, strict=True)]
    if not totals:
        sums = [jax.tree.map(lambda x: x.sum((1, 2)), direction.squares(x)) for x in xs]
        totals = jax.tree.map(lambda *parts: jnp.concatenate(parts), *sums)
    each = {name: jnp.repeat(column, len(xs[0])) for name, column in columns.items()}
    factor, guards = rule.input_factors(each, *direction.best_squares(totals))
    factors = jnp.split(factor[:, None, None].astype(xs[0].dtype), len(xs))
    scaled = [x * own for x, own in zip(xs, factors, strict=True)]

    results, rows = [], []
    for i, after in enumerate(_transform(stage, scaled, guards)):
        row = {name: column[i] for name, column in columns.items()} if rule.concludes else {}
        after, new = rule.conclude(row, matrices[i], xs[i], after, kept[i])
        results.append(matrices[i].join(after.astype(xs[i].dtype)))
        if new is not None and ACTIVE in row:
            new = jnp.where(row[ACTIVE] > 0, new, kept[i])
        rows.append(new if new is None else new.astype(kept[i].dtype))
    return results, rows


def _by_xla(
    batch: MatrixBatch, columns: Arrays, leaves: list[Leaf], kept: list[Any]
) -> tuple[Results, list[Any]]:
    """XLA makes the stack, and the last pass takes each leaf's `DIRECTION` from it."""
    plans, sources = batch.leaves, batch.sources(leaves)
    totals: Arrays = {}
    if batch.matrices[0].stacked[0] == 1 and not axes_of(plans[0].layout.outer):
        works = [*map(functools.partial(passes.work, batch.setup), plans, batch.directions(True))]
        totals = dispatch.run(works, columns, sources)[1]
        # To compute the directions again takes less time and memory than to keep them.
        # jax 0.11 cannot transpose a barrier if some of its tangents are constants.
        barrier = lax.optimization_barrier
        sources, totals = dispatch.with_tangents(barrier, lambda x: x, (sources, totals))
    works = [*map(Work, batch.directions(False), (leaf.layout for leaf in plans))]
    before = [own[UPDATE] for own in dispatch.run(works, columns, sources)[0]]
    after, kept = dealing.with_open_layout(
        functools.partial(_final_directions, batch), (columns, totals, before, kept), (before, kept)
    )
    whole = [leaf | {DIRECTION: x} for leaf, x in zip(leaves, after, strict=True)]
    return dispatch.run(batch.works, columns, whole), kept


def _by_gpu_kernel(
    batch: MatrixBatch, columns: Arrays, leaves: list[Leaf], kept: Any, *, interpret: bool = False
) -> tuple[Results, list[Any]]:
    """The same in fewer bytes: one pass writes the slots and the stack, and one reads that."""
    # Pallas is slow to import.
    from optax_fused._backends.gpu.leaves import run_with_stack

    def run(programs: list[Any], columns: Arrays, leaves: list[Leaf], **stack: Array) -> Any:
        tasks = [
            Task(program.for_xla() if interpret else program, leaf.layout.strides, row)
            for row, (program, leaf) in enumerate(zip(programs, batch.leaves, strict=True))
        ]
        return run_with_stack(tasks, Table.stack(columns), leaves, stack, interpret=interpret)

    rule, sources, first = batch.rule, batch.sources(leaves), batch.leaves[0]
    (_, totals), _ = run(batch.directions(True), columns, sources)
    factor, guards = rule.input_factors(columns, *direction.best_squares(totals))

    dtype = rule.matrix_dtype("cpu" if interpret else "cuda", first.dtype)
    scaled = Finish(first.dtype, dtype, in_place=False)
    steps: list[Program] = [Step(x.dtype, rule, x.group.format, scaled) for x in batch.leaves]
    empty = lax.empty((len(leaves), *batch.matrices[0].stacked[1:]), dtype)
    (slots, _), stack = run(steps, {**columns, "step_size": factor}, sources, **{UPDATE: empty})
    after = products.run(rule, batch.setup.implementation, stack[UPDATE], guards)

    bare: dict[str, Any] = {"rule": Identity(), "format": Float32(())}
    steps = [dataclasses.replace(work.program, **bare) for work in batch.works]
    others = [{n: x[n] for n in x if n not in own} for x, own in zip(leaves, sources, strict=True)]
    row = {name: x for name, x in columns.items() if name not in GRADIENT_FACTORS}
    row["grad_factor"] = row.pop(DIRECTION_FACTOR)
    (moved, totals), _ = run(steps, row, others, **{GRAD: after})
    return ([a | b for a, b in zip(slots, moved, strict=True)], totals), kept


@dataclasses.dataclass(frozen=True)
class _Backends(kernels.Backends):
    batch: MatrixBatch = dataclasses.field(repr=False)

    def on(self, kernel: str | None, **options: Any) -> Callable[..., Any]:
        if kernel == "cuda":
            return functools.partial(_by_gpu_kernel, self.batch, **options)
        return functools.partial(_by_xla, self.batch)


def is_fused(setup: Setup, leaf: LeafPlan) -> bool:
    """Whether the GPU kernel writes the leaf into its stack, and reads it from there."""
    rule, matrices = leaf.group.rule, leaf.matrices
    if not isinstance(rule, MatrixRule) or matrices is None or leaf.param_dtype is None:
        return False
    is_plain = matrices.is_plain and not rule.concludes and leaf.dtype == jnp.float32
    size = math.prod(leaf.shape)
    return is_plain and routing.fuses_stack(
        setup.implementation, size, leaf.layout, leaf.grad_dtype
    )


def run(
    batch: MatrixBatch, columns: Arrays, leaves: list[Leaf], kept: list[Any]
) -> tuple[Results, list[Any]]:
    """Steps the leaves, whose columns these are. `kept` has their rows, or `None` for each."""
    by_xla = functools.partial(_by_xla, batch)
    if not all(is_fused(batch.setup, leaf) for leaf in batch.leaves):
        return by_xla(columns, leaves, kept)
    fused = functools.partial(kernels.call, _Backends(batch.setup.implementation, batch))
    return dispatch.with_tangents(fused, by_xla, columns, leaves, kept)  # type: ignore[no-any-return]
