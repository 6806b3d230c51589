"""One step on flat lists of leaves: survey, decide, build the table, dispatch."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_fused._engine import dispatch, table
from optax_fused._engine.plan import Entry
from optax_fused._engine.table import put, take
from optax_fused._formats.base import Arrays
from optax_fused._rule import noise
from optax_fused._rule.adam import Leaf, Result
from optax_fused._rule.survey import PEAK, Survey
from optax_fused._state.options import DEFAULT
from optax_fused._state.state import AdamState


class Controls(NamedTuple):
    """What steers a step at run time. The first two are vectors over the leaves."""

    decayed: Array | None
    active: Array | None
    skip: Array | None
    grad_scale: Array | None


def _count(state: AdamState, skip: Array | None) -> AdamState:
    count = optax.safe_increment(state.count)
    if skip is None:
        return state._replace(count=count)
    return state._replace(
        count=jnp.where(skip, state.count, count),
        skipped=jnp.where(skip, optax.safe_increment(state.skipped), state.skipped),
    )


def _rescale(
    entries: Sequence[Entry], columns: Arrays, old: Arrays, found: Arrays
) -> tuple[dict[str, Array], dict[str, Array]]:
    """The leaves' next scales, and the columns that their formats read."""
    row, new = lax.stop_gradient({**columns, **found}), dict(old)
    extra: dict[str, Array] = {}
    if PEAK in row:
        row[PEAK] = row[PEAK] * row.get("grad_shrink", 1) * row.get("grad_factor", 1)
    # Formats that differ only in AMSGrad agree on what they share, and the others'
    # scales are never read, so each format may fill its vectors whole.
    for format_ in dict.fromkeys(entry.rule.format for entry in entries):
        new |= format_.next_scales(old, row)
        extra |= format_.columns(old, new)
    return new, extra


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def advance(
    entries: tuple[Entry, ...],
    implementation: str,
    skip_nonfinite: bool,
    state: AdamState,
    leaves: list[Leaf],
    controls: Controls,
) -> tuple[AdamState, list[Result]]:
    """Steps the leaves, and the state apart from its moments, which `leaves` carry."""
    decayed, active, skip, grad_scale = controls
    if not entries:
        return _count(state, skip), []
    dtype = max((jnp.finfo(e.rule.dtype).dtype for e in entries), key=lambda d: d.itemsize)
    numbers = [entry.number for entry in entries]
    values, count = table.leaf_hyperparams(entries, state.hyperparams, state.count, dtype)
    state = state._replace(count=count)
    old_clocks = take(state.clocks, numbers)
    clocks = optax.safe_increment(old_clocks)
    columns = table.adam_columns(entries, values, clocks, decayed)

    unscale = 1 / jnp.asarray(1 if grad_scale is None else grad_scale, dtype)
    if grad_scale is not None:
        columns["grad_factor"] = jnp.broadcast_to(unscale, len(entries))
    survey = Survey(
        norm=skip_nonfinite or "clip_norm" in state.hyperparams[DEFAULT],
        peak=any(entry.rule.format.needs_peak for entry in entries),
        finite_only=not skip_nonfinite,
        dtype=dtype,
    )
    found = {}
    if survey.names:
        found = dispatch.measure(survey, entries, implementation, [leaf.grad for leaf in leaves])
    if survey.norm:
        squares, shrunk = (jnp.sum(found[n], where=active) for n in ("squares", "shrunk_squares"))
        norm, factors = table.gradient_factors(squares, shrunk, unscale, values.get("clip_norm"))
        columns |= factors
        if skip_nonfinite:
            overflow = ~(jnp.isfinite(shrunk) & jnp.isfinite(unscale))
            skip = overflow if skip is None else skip | overflow
        norm = norm.astype(jnp.float32)
        state = state._replace(
            grad_norm=norm if skip is None else jnp.where(skip, state.grad_norm, norm)
        )

    old_scales = {name: take(v, numbers).astype(dtype) for name, v in state.scales.items()}
    scales, extra = _rescale(entries, columns, old_scales, found)
    columns |= extra
    if any(entry.rule.stochastic for entry in entries):
        columns |= noise.columns(state.seed, np.array(numbers, np.uint32), clocks)

    if skip is not None:
        active = jnp.broadcast_to(~skip if active is None else active & ~skip, len(entries))
    if active is not None:
        columns["active"] = active.astype(dtype)
    results = dispatch.update(entries, implementation, columns, leaves)
    if active is not None:
        clocks, scales = jax.tree.map(
            functools.partial(jnp.where, active), (clocks, scales), (old_clocks, old_scales)
        )
    state = _count(state, skip)._replace(
        clocks=put(state.clocks, numbers, clocks),
        scales={n: put(v, numbers, scales[n].astype(v.dtype)) for n, v in state.scales.items()},
    )
    return state, results
