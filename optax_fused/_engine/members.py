"""The members of `chain`: other transformations, which run in float32 inside our pipeline."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._backends.base import Leaf
from optax_fused._common import paths
from optax_fused._common.checks import FLOAT32, widened
from optax_fused._common.indices import take
from optax_fused._common.paths import Path
from optax_fused._engine import dispatch, members_offloaded
from optax_fused._engine.member_state import Held, tree_of
from optax_fused._engine.stepping import Context, noise_columns, only
from optax_fused._formats import Float32
from optax_fused._formats.base import Arrays
from optax_fused._formats.minifloat import round_stochastically
from optax_fused._pipeline import noise, rounding
from optax_fused._pipeline.program import ACTIVE, GRAD, GRAD_SUM, PARAM, RESIDUAL, UPDATE, Program
from optax_fused._pipeline.step import Step
from optax_fused._rules.base import Identity
from optax_fused._sharding import host
from optax_fused._sharding.placement import reshard_as
from optax_fused._state.state import find_states

_KEPT = "kept"


@dataclasses.dataclass(frozen=True)
class _Store(Program):
    """Rounds an array of a member's state to bfloat16."""

    @property
    def rewrites(self) -> tuple[str, ...]:
        return (_KEPT,)

    @property
    def streams(self) -> tuple[str, ...]:
        return (_KEPT,)

    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        return {_KEPT: round_stochastically(arrays[GRAD], jnp.bfloat16, noise.get(_KEPT))}


def _check_layout(old: Any, new: Any) -> None:
    for path in sorted(paths.leaves(old).keys() ^ paths.leaves(new).keys(), key=paths.sort_key):
        raise ValueError(
            f"A member of the chain adds or drops {paths.show(path)} of its state in a step, so "
            "that step cannot be skipped, accumulated or offloaded. Have the member's init "
            "return all the arrays that its update does."
        )


def _master(leaf: Leaf) -> Array:
    param = leaf[PARAM].astype(widened(leaf[PARAM].dtype))
    if RESIDUAL not in leaf:
        return param
    return rounding.with_residual(param, host.fetch(leaf[RESIDUAL]), leaf[PARAM].dtype)


def _store(
    context: Context, columns: Arrays, numbers: Mapping[Path, int], new: Any, old: Any
) -> dict[Path, Array]:
    """Rounds the arrays at these paths, each of which belongs to the leaf with that number."""
    works = [
        dispatch.Work(_Store(FLOAT32), context.plan.leaves[i].layout) for i in numbers.values()
    ]
    ids, rows = paths.ids(numbers), list(numbers.values())
    keys = noise.fold(take(context.keys, rows), np.array([ids[p] for p in numbers], np.int32))
    own = {name: take(x, rows) for name, x in columns.items() if name == ACTIVE}
    leaves = [{GRAD: new[path], _KEPT: old[path]} for path in numbers]
    written = dispatch.run(works, own | noise_columns(works, keys, context.step), leaves)[0]
    return {path: leaf[_KEPT] for path, leaf in zip(numbers, written, strict=True)}


def update(
    members: Any,
    held: Held,
    model: Any,
    extra: Mapping[str, Any],
    context: Context,
    leaves: Sequence[Leaf],
    columns: Arrays,
) -> tuple[list[Array], Any]:
    """The members' update for each leaf, and their next state.

    Args:
      members: Their `optax.chain`.
      held: Its state.
      model: A tree like the parameters.
      extra: Their extra arguments.
      context: The step.
      leaves: Each leaf's arrays.
      columns: Those that unscale and clip the gradients, and say which leaves take part.
    """
    plans = context.plan.leaves
    number_of = {plan.path: number for number, plan in enumerate(plans)}
    works = [dispatch.Work(Step(x.dtype, Identity(), Float32(()), None), x.layout) for x in plans]
    # The members work where their state is, as our own rules do.
    leaves = [
        leaf | {n: reshard_as(leaf[n], plan.layout.typed) for n in (GRAD, PARAM) if n in leaf}
        for plan, leaf in zip(plans, leaves, strict=True)
    ]
    prepared = dispatch.run(works, columns, only(leaves, GRAD, GRAD_SUM))[0]
    grads = {path: prepared[number][UPDATE] for path, number in number_of.items()}
    params = None
    if PARAM in leaves[0]:
        params = tree_of(model, {path: _master(leaves[i]) for path, i in number_of.items()})

    state, is_streamed = held.state, any(map(host.holds, jax.tree.leaves(held.state)))
    narrow = {path: number_of[held.owners[path]] for path in held.narrow}
    if (ours := find_states(state)) and ACTIVE in columns:
        # They keep their own clocks and scales for a leaf that sits out.
        flags = dict(zip(number_of, columns[ACTIVE] > 0, strict=True))
        extra = {**extra, "active": tree_of(model, flags)}

    def run(state: Any) -> Any:
        wide = paths.rebuild(state, lambda path, x: x.astype(FLOAT32) if path in narrow else x)
        updates, new = members.update(tree_of(model, grads), wide, params, **extra)
        if ACTIVE in columns or is_streamed:
            _check_layout(state, new)
        return updates, new

    def settle(new: Mapping[Path, Any], old: Mapping[Path, Any]) -> dict[Path, Any]:
        """These arrays of the new state, rounded, and unchanged for a leaf that sits out."""
        numbers = {path: narrow[path] for path in new if path in narrow}
        result = {**new, **(_store(context, columns, numbers, new, old) if numbers else {})}
        for path in [p for p in new if p not in numbers] if ACTIVE in columns else ():
            owner, active = held.owners.get(path), columns[ACTIVE] > 0
            is_own = owner is not None and paths.nearest(path, ours) is None
            takes_part = active[number_of[owner]] if is_own else active.any()  # type: ignore[index]
            result[path] = jnp.where(takes_part, new[path], old[path])
        return result

    if is_streamed:
        updates, new_state = members_offloaded.stream(run, settle, state, held.owners)
    else:
        updates, new_state = run(state)
        settled = settle(paths.leaves(new_state), paths.leaves(state))
        new_state = paths.rebuild(new_state, lambda path, _: settled[path])

    update_at = paths.flatten(updates)
    found: list[Any] = [update_at.get(path) for path in number_of]
    return [
        jnp.zeros_like(grad)
        if paths.is_hole(x)
        else jnp.broadcast_to(x, grad.shape).astype(grad.dtype)
        for x, grad in zip(found, grads.values(), strict=True)
    ], new_state
