"""`accumulate=k`: most calls only add their micro-batch to a sum, and every k-th steps.

The sum is not cleared. A cycle's first call does not read it, and its last call never stores it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from optax_fused._backends.base import Leaf
from optax_fused._engine import dispatch, passes
from optax_fused._engine.stepping import Batch, Context, Outcome, measure, noise_columns, only
from optax_fused._pipeline import noise
from optax_fused._pipeline.program import GRAD, GRAD_SUM, PARAM, UPDATE
from optax_fused._state.state import Counters


class Cycle(NamedTuple):
    counters: Counters
    #: The total weight of the kept micro-batches, and how many of them each leaf missed.
    weight: Array
    missed: Array


def _is_kept(context: Context, batch: Batch, share: Array, leaves: Sequence[Leaf]) -> Array:
    kept = share != 0 if batch.skip is None else (share != 0) & ~batch.skip
    if not context.plan.setup.skip_nonfinite:
        return kept
    found = measure(context.plan, {}, only(leaves, GRAD), norm=True, peak=False)
    total = jnp.sum(found["shrunk_squares"], where=batch.active)
    return kept & jnp.isfinite(total) & jnp.isfinite(share)


def take_micro_batch(
    context: Context,
    batch: Batch,
    batch_weight: Any,
    leaves: Sequence[Leaf],
    cycle: Cycle,
    step: Callable[[Batch], Outcome],
    unchanged: Outcome,
) -> tuple[Outcome, Array, Array, Cycle]:
    """The outcome, whether the call was due to step, the leaves with a mean, and the cycle.

    `unchanged` is the outcome of a call that only adds, apart from what it writes.
    """
    plan, counters = context.plan, cycle.counters
    setup, dtype = plan.setup, plan.real_dtype
    weight = jnp.asarray(1 if batch_weight is None else batch_weight, dtype)
    share = weight if batch.unscale is None else weight * batch.unscale
    kept = _is_kept(context, batch, share, leaves)
    takes = jnp.broadcast_to(kept if batch.active is None else kept & batch.active, len(leaves))
    has_sum = counters.kept > cycle.missed
    total = cycle.weight.astype(dtype) + jnp.where(kept, weight, 0)
    is_due = counters.calls + 1 >= jnp.round(context.values["accumulate"])
    shares = {"grad_share": jnp.where(takes, share, 0), "grad_sum_share": has_sum.astype(dtype)}

    def stepping() -> Outcome:
        mean = {name: x / jnp.where(total == 0, 1, total) for name, x in shares.items()}
        outcome = step(Batch(mean, None, has_sum | takes, total == 0))
        sums = only(leaves, GRAD_SUM)
        return outcome._replace(written=[a | b for a, b in zip(outcome.written, sums, strict=True)])

    def adding(starts: bool) -> Outcome:
        works = [
            passes.accumulate_work(setup, leaf, starts, context.in_place) for leaf in plan.leaves
        ]
        keys = noise.fold(context.keys, counters.calls)
        columns = shares | noise_columns(works, keys, context.step)
        written = dispatch.run(works, columns, only(leaves, GRAD, GRAD_SUM))[0]
        for own, leaf, arrays in zip(written, plan.leaves, leaves, strict=True):
            program = passes.step_program(setup, leaf, context.in_place)
            own |= {name: arrays[name] for name in program.rewrites}
            if program.update_dtype is not None and UPDATE not in own:
                model = arrays.get(PARAM, arrays[GRAD])
                own[UPDATE] = jnp.full_like(model, -0.0, program.update_dtype)
        return unchanged._replace(written=written)

    # In this order, XLA sees the sum read before it is rewritten, and does not copy it.
    outcome = lax.switch(
        jnp.where(is_due, 0, jnp.where(counters.kept > 0, 1, 2)),
        [stepping, lambda: adding(starts=False), lambda: adding(starts=True)],
    )
    running = counters.calls + 1, counters.kept + kept, total, cycle.missed + (kept & ~takes)
    calls, n_kept, total, missed = jax.tree.map(lambda x: jnp.where(is_due, 0, x), running)
    counters = counters._replace(
        calls=calls,
        kept=n_kept,
        dropped=jnp.where(kept, counters.dropped, optax.safe_increment(counters.dropped)),
        stepped=is_due & ~outcome.skipped,
    )
    return outcome, is_due, has_sum | takes, Cycle(counters, total.astype(jnp.float32), missed)
