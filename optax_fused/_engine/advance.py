"""One call on flat lists of leaves: reads the state's small arrays, steps, and writes them."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_fused._backends.base import Leaf
from optax_fused._backends.joining import join_updates
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.indices import put, take
from optax_fused._engine import passes, scalars
from optax_fused._engine.accumulation import Cycle, take_micro_batch
from optax_fused._engine.controls import Controls
from optax_fused._engine.plan import Plan
from optax_fused._engine.stepping import Batch, Context, Members, Outcome, take_step
from optax_fused._pipeline import noise
from optax_fused._sharding import host
from optax_fused._state import scales as leaf_scales
from optax_fused._state import settings
from optax_fused._state.state import (
    AVERAGING,
    CYCLE_WEIGHT,
    NORMS,
    ROWS,
    FusedState,
    PerLeaf,
    absences,
    counters_of,
    rows_of,
    with_counters,
)


def _batch(plan: Plan, controls: Controls) -> Batch:
    skip, scale = controls.skip, controls.grad_scale
    if controls.batch_weight is not None:
        is_empty = jnp.asarray(controls.batch_weight) == 0
        skip = is_empty if skip is None else skip | is_empty
    unscale = None if scale is None else 1 / jnp.asarray(scale, plan.real_dtype)
    return Batch({}, unscale, controls.active, skip)


def _mended(plan: Plan, per_leaf: Array, count: Array) -> Array:
    """`per_leaf` after a tool may have zeroed it, or reset the count.

    It works element by element, which XLA does in place.
    """
    if not plan.ids:
        return per_leaf
    ids, groups = np.array(plan.ids, np.int32), np.array(plan.groups, np.int32)
    row = PerLeaf(*np.eye(len(PerLeaf._fields), dtype=bool)[:, :, None])
    per_leaf = jnp.where(row.sat_out, jnp.minimum(per_leaf, count), per_leaf)
    per_leaf = jnp.where(row.id & (per_leaf == 0), ids, per_leaf)
    return lax.optimization_barrier(jnp.where(row.group & (groups >= 0), groups, per_leaf))


@with_standard_promotion
def advance(
    plan: Plan,
    in_place: bool,
    state: FusedState,
    leaves: list[Leaf],
    controls: Controls,
    members: Members | None = None,
) -> tuple[FusedState, list[Leaf]]:
    """The next state, apart from its moments, and what was written for each leaf."""
    setup, numbers, ids = plan.setup, plan.numbers, np.array(plan.ids, np.int32)
    before, member_state = state._replace(members=()), state.members
    values, state = scalars.hyperparams(plan, host.fetch(before), controls.given)
    counters, extras, count = counters_of(state), dict(state.extras), state.count
    batch, next_count = _batch(plan, controls), optax.safe_increment(count)
    always_steps = batch.skip is None and not setup.skip_nonfinite and setup.sum_dtype is None
    if always_steps:
        # If nothing reads the old count any more, XLA need not copy it.
        next_count = lax.optimization_barrier(next_count)
        count = next_count - 1
    per_leaf = _mended(plan, state.per_leaf, count)
    sat_out, missed = absences(per_leaf, ids, count)
    scales = leaf_scales.read(state.scales, ids)
    own_scales = {name: take(x, numbers).astype(plan.real_dtype) for name, x in scales.items()}
    context = Context(
        plan=plan,
        in_place=in_place,
        values=values,
        rates=scalars.rate_and_decay(plan, values, controls),
        step=count,
        clocks=count - take(sat_out, numbers),
        keys=noise.fold(controls.seed, np.array([leaf.id for leaf in plan.leaves], np.int32)),
        caller_rounds=counters.caller_rounds > 0,
        average_starts=extras[AVERAGING][0] == 0 if AVERAGING in extras else None,
    )

    rows = rows_of(state)
    step = functools.partial(
        take_step, context, leaves=leaves, scales=own_scales, rows=rows, members=members
    )
    active: Any = batch.active
    is_due: Any = np.True_
    if not leaves:
        outcome = Outcome([], own_scales, rows, member_state, batch.skip, None, None)
    elif setup.sum_dtype is None:
        outcome = step(batch)
    else:
        norm = jnp.zeros((), jnp.float32) if passes.gradient_stats(setup, ())[0] else None
        norms = jnp.zeros((3, len(leaves)), jnp.float32) if setup.stats else None
        unchanged = Outcome([], own_scales, rows, member_state, jnp.zeros((), bool), norm, norms)
        cycle = Cycle(counters, extras[CYCLE_WEIGHT], take(missed, numbers))
        outcome, is_due, active, cycle = take_micro_batch(
            context, batch, controls.batch_weight, leaves, cycle, step, unchanged
        )
        counters, extras[CYCLE_WEIGHT] = cycle.counters, cycle.weight
        missed = put(missed, numbers, cycle.missed)

    skipped = np.False_ if outcome.skipped is None else outcome.skipped
    stepped = is_due & ~skipped
    new_count = next_count if always_steps else jnp.where(stepped, next_count, count)
    if plan.ids and (active is not None or not set(numbers) >= set(range(len(ids)))):
        took_part = jnp.broadcast_to(True if active is None else active, len(numbers))
        left_out = ~put(np.zeros(len(ids), bool), numbers, took_part)
        sat_out += (new_count - count) * left_out
        per_leaf = jnp.stack(PerLeaf(ids, PerLeaf(*per_leaf).group, sat_out, missed))

    # Each array that is written costs a launch, so the counters are left alone if they can be.
    if not always_steps:
        more = optax.safe_increment(counters.skipped)
        counters = counters._replace(skipped=jnp.where(skipped, more, counters.skipped))
    if not in_place and any(passes.rounding_of(setup, leaf) for leaf in plan.leaves):
        state = with_counters(state, counters._replace(seed=controls.seed))
    elif not always_steps:
        state = with_counters(state, counters)
    if outcome.grad_norm is not None:
        state = state._replace(grad_norm=jnp.where(stepped, outcome.grad_norm, state.grad_norm))
    if AVERAGING in extras:
        now = jnp.where(np.array([True, False]), 1, values["1-ema"]).astype(jnp.float32)
        extras[AVERAGING] = jnp.where(stepped, now, extras[AVERAGING])
    if outcome.norms is not None:
        # A leaf with no gradient keeps the last norm of its parameter.
        others = extras[NORMS] * np.array([[0], [0], [1]], np.float32)
        norms = jnp.stack([put(x, numbers, y) for x, y in zip(others, outcome.norms, strict=True)])
        extras[NORMS] = jnp.where(stepped, norms, extras[NORMS])

    scales = {name: put(x, numbers, outcome.scales[name]) for name, x in scales.items()}
    given = jnp.where(stepped, controls.given.then, controls.given.now)
    state = state._replace(
        count=new_count,
        settings=settings.with_given(state.settings, setup, given),
        per_leaf=per_leaf,
        scales=leaf_scales.write(state.scales, ids, scales),
        extras=extras | ({ROWS: outcome.rows} if rows else {}),
    )
    written = outcome.written
    if not in_place:
        written = join_updates(written, [passes.joins_update(setup, x) for x in plan.leaves])
    return host.store_like(state, before)._replace(members=outcome.members), written
