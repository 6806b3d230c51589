"""One step on a flat list of leaves: measure the gradients, decide, and update."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import Leaf
from optax_fused._common.checks import LARGEST
from optax_fused._engine import dispatch, passes, scalars, whole_matrices
from optax_fused._engine.plan import Plan
from optax_fused._formats.base import Arrays
from optax_fused._pipeline import noise
from optax_fused._pipeline.program import ACTIVE, GRAD, GRAD_SUM, PEAK
from optax_fused._pipeline.step import CALLER_ROUNDS


class Context(NamedTuple):
    """What a step knows before it sees a gradient. Arrays are columns, or scalars."""

    plan: Plan
    in_place: bool
    #: The hyperparameters, and the columns for the rate and the decay.
    values: Arrays
    rates: Arrays
    step: Array
    #: The steps that each leaf has taken, and the key of its random bits.
    clocks: Array
    keys: Array
    caller_rounds: Array
    #: Whether the average is to start from the parameters, as the state has been zeroed.
    average_starts: Any


class Batch(NamedTuple):
    """Which gradients a step takes, and how it weighs them."""

    #: The columns that join a gradient with the sum of earlier ones, if there is a sum.
    shares: Arrays
    unscale: Array | None
    active: Array | None
    skip: Array | None


class Outcome(NamedTuple):
    #: For each leaf, its new arrays.
    written: list[Leaf]
    scales: dict[str, Array]
    rows: dict[str, Array]
    members: Any
    #: Whether the step was skipped. The other fields are then unchanged, or meaningless.
    skipped: Array | None
    grad_norm: Array | None
    #: With `stats`, the norms of each leaf's gradient, update and new parameter.
    norms: Array | None


#: For `chain`: from the gradients' columns to the members' updates and their new state.
Members = Callable[[Context, Sequence[Leaf], Arrays], tuple[list[Array], Any]]


def only(leaves: Sequence[Leaf], *names: str) -> list[Leaf]:
    return [{name: leaf[name] for name in names if name in leaf} for leaf in leaves]


def measure(plan: Plan, columns: Arrays, leaves: Sequence[Leaf], norm: bool, peak: bool) -> Arrays:
    """Reads the gradients, for the totals of `GradientStats`."""
    setup, real = plan.setup, plan.real_dtype
    works = [
        passes.work(setup, leaf, passes.stats_program(setup, leaf, real, norm, peak))
        for leaf in plan.leaves
    ]
    return dispatch.run(works, columns, leaves)[1]


def noise_columns(works: Sequence[dispatch.Work], keys: Array, count: Array) -> dict[str, Array]:
    programs = dict.fromkeys(work.program for work in works)
    return noise.columns({n: None for program in programs for n in program.streams}, keys, count)


def _next_scales(plan: Plan, row: Arrays, old: Arrays) -> tuple[dict[str, Array], Arrays]:
    """The leaves' next scales, and the columns that their formats read."""
    row, formats = lax.stop_gradient(dict(row)), [leaf.group.format for leaf in plan.leaves]
    if PEAK in row:
        row[PEAK] = row[PEAK] * row.get("grad_shrink", 1) * row.get("grad_factor", 1)
    new = scalars.by_kind(formats, lambda format_: {**old, **format_.next_scales(old, row)})
    return new, scalars.by_kind(formats, lambda format_: format_.columns(old, new))


def take_step(
    context: Context,
    batch: Batch,
    leaves: Sequence[Leaf],
    scales: Arrays,
    rows: Arrays,
    members: Members | None,
) -> Outcome:
    plan, values, (shares, unscale, active, skip) = context.plan, context.values, batch
    setup, size, dtype = plan.setup, len(leaves), plan.real_dtype
    factors = {} if unscale is None else {"grad_factor": unscale}
    unscale = jnp.ones((), dtype) if unscale is None else unscale

    found: Arrays = {}
    grad_norm = None
    needs_norm, needs_peak = passes.gradient_stats(setup, plan.leaves)
    if needs_norm or needs_peak:
        found = measure(plan, shares, only(leaves, GRAD, GRAD_SUM), needs_norm, needs_peak)
    if needs_norm:
        squares, shrunk = (jnp.sum(found[n], where=active) for n in ("squares", "shrunk_squares"))
        root, first = scalars.norm_parts(squares, shrunk)
        grad_norm = lax.stop_gradient(root * unscale / first).astype(jnp.float32)
        if setup.clips:
            factors = scalars.clip_factors(root, first, unscale, values["clip_norm"])
        if setup.skip_nonfinite:
            overflow = ~(jnp.isfinite(shrunk) & jnp.isfinite(unscale))
            skip = overflow if skip is None else skip | overflow

    gradient = {**shares, **{name: jnp.broadcast_to(x, size) for name, x in factors.items()}}
    if skip is not None:
        active = jnp.broadcast_to(~skip if active is None else active & ~skip, size)
    columns = {} if active is None else {ACTIVE: active.astype(dtype)}
    member_state = ()
    if members is not None:
        updates, member_state = members(context, leaves, gradient | columns)
        leaves = [leaf | {GRAD: update} for leaf, update in zip(leaves, updates, strict=True)]
        leaves = [{name: x for name, x in leaf.items() if name != GRAD_SUM} for leaf in leaves]
        gradient = {}

    t = context.clocks.astype(dtype) + 1
    rules = [leaf.group.rule for leaf in plan.leaves]
    columns |= {
        **gradient,
        **context.rates,
        **scalars.by_kind(rules, lambda r: r.scalars(values, t)),
    }
    new_scales, of_formats = _next_scales(plan, {**columns, **found}, scales)
    columns |= of_formats
    caller_rounds = np.False_ if context.in_place else context.caller_rounds
    if not context.in_place and any(passes.rounding_of(setup, leaf) for leaf in plan.leaves):
        columns[CALLER_ROUNDS] = jnp.full(size, jnp.where(caller_rounds, LARGEST, 0), dtype)
    if setup.average_dtype is not None:
        steps = np.True_ if skip is None else ~skip
        columns["average_starts"] = jnp.full(size, steps & context.average_starts, dtype)
        share = jnp.where(steps & ~caller_rounds, values["1-ema"], 0)
        columns["average_share"] = jnp.full(size, share)

    some_inactive = batch.active is not None
    programs = (passes.step_program(setup, x, context.in_place, some_inactive) for x in plan.leaves)
    pairs = zip(plan.leaves, programs, strict=True)
    works = [passes.work(setup, *pair, masked=active is not None) for pair in pairs]
    columns |= noise_columns(works, context.keys, context.step)
    (written, totals), rows = whole_matrices.run(plan, works, columns, leaves, rows)

    norms = None
    if setup.stats:
        roots, firsts = scalars.norm_parts(found["squares"], found["shrunk_squares"])
        grads = jnp.where(True if active is None else active, roots * unscale / firsts, 0)
        moves, params = (jnp.sqrt(totals[f"{name}_squares"]) for name in ("update", "param"))
        # The gradients' norm leaves out what is not finite, but this is where to look for it.
        grads = jnp.where(jnp.isnan(moves), moves, grads)
        norms = lax.stop_gradient(jnp.stack([grads, moves, params])).astype(jnp.float32)
    if active is not None:
        new_scales = {name: jnp.where(active, new_scales[name], x) for name, x in scales.items()}
    return Outcome(written, new_scales, rows, member_state, skip, grad_norm, norms)
