"""The members of `chain`: other transformations, which run in float32 inside our pipeline."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._backends.base import Leaf
from optax_fused._common import paths, unstable
from optax_fused._common.checks import FLOAT32, widened
from optax_fused._common.indices import take
from optax_fused._common.paths import Path
from optax_fused._engine import dispatch, members_offloaded
from optax_fused._engine.plan import Plan
from optax_fused._engine.stepping import Context, noise_columns, only
from optax_fused._formats import Float32
from optax_fused._formats.base import Arrays
from optax_fused._formats.minifloat import round_stochastically
from optax_fused._pipeline import noise, rounding
from optax_fused._pipeline.program import ACTIVE, GRAD, GRAD_SUM, PARAM, RESIDUAL, UPDATE, Program
from optax_fused._pipeline.step import Step
from optax_fused._rules.base import Identity
from optax_fused._sharding import host, placement
from optax_fused._state.init import is_offloaded
from optax_fused._state.options import Options
from optax_fused._state.state import find_states, is_state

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


def _tree(model: Any, arrays: Mapping[Path, Any]) -> Any:
    """A tree like `model` of these arrays, with `None` for the rest, as Equinox filters."""
    return paths.rebuild(model, lambda path, _: arrays.get(path))


def is_large(leaf: Any, shape: tuple[int, ...]) -> bool:
    """Whether `offload` moves this array of a member, which belongs to a parameter of `shape`."""
    return np.ndim(leaf) > 0 and np.size(leaf) >= math.prod(shape)


def _check_ours(members: Any, params: Any) -> None:
    """Our own optimizers among the members see no real gradients or parameters."""
    notes = unstable.Recording(lambda params: [*jax.tree.leaves(members.init(params))], params)
    for setup in (note.setup for note in notes.notes()):
        asked = {
            "accumulate": setup.sum_dtype is not None,
            "ema": setup.average_dtype is not None,
            "offload": setup.offload,
            "param_rounding": any(g.param_rounding in rounding.MODES[1:] for g in setup.groups),
        }
        for name in filter(asked.get, asked):
            raise ValueError(
                f"A member of the chain has {name}=, which cannot work from within. "
                f"Pass {name}= to optax_fused.chain itself."
            )


def _mirrors(state: Any, params: Mapping[Path, Any]) -> dict[Path, Path]:
    """Each array of the members that is shaped like a parameter, and that parameter.

    Scalars are left out, as nothing tells them from hyperparameters. Our own optimizers
    among the members look after their own state.
    """
    found = {}
    for path, leaf in paths.flatten(state, is_state).items():
        owner = paths.owner(path, params)
        if owner is not None and getattr(leaf, "shape", None) == np.shape(params[owner]) != ():
            found[path] = owner
    return found


def init(options: Options, members: Any, params: Any, trained: Mapping[Path, Any]) -> Any:
    """The members' fresh state, for the `trained` leaves of `params`."""
    wide = {path: jnp.asarray(x, widened(jnp.result_type(x))) for path, x in trained.items()}
    state, setup = members.init(_tree(params, wide)), options.setup
    mirrors, hints = _mirrors(state, wide), placement.hints(options.shardings, params, trained)

    if find_states(state):
        _check_ours(members, _tree(params, wide))

    def keep(path: Path, leaf: Any) -> Any:
        if (owner := paths.owner(path, wide)) is None:
            return leaf
        if path in mirrors:
            dtype = setup.member_dtype if leaf.dtype == FLOAT32 else leaf.dtype
            leaf = placement.copy(leaf, jnp.dtype(dtype), hints[owner])
        moves = is_offloaded(setup, hints[owner]) and is_large(leaf, wide[owner].shape)
        return host.store(leaf) if moves else leaf

    anchor = next(iter(wide.values()), None)
    return placement.scalars_beside(paths.rebuild(state, keep), anchor)


def placed(plan: Plan, state: Any) -> Any:
    """The members' state, with what is offloaded on the host."""
    leaves = {leaf.path: leaf for leaf in plan.leaves}

    def place(path: Path, x: Any) -> Any:
        leaf = leaves.get(paths.owner(path, leaves))  # type: ignore[arg-type]
        moves = leaf is not None and leaf.offloaded and is_large(x, leaf.shape)
        return host.offloaded(paths.show(path), x) if moves else x

    return paths.rebuild(state, place) if any(x.offloaded for x in plan.leaves) else state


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
    ids, owners = paths.ids(numbers), list(numbers.values())
    keys = noise.fold(take(context.keys, owners), np.array([ids[p] for p in numbers], np.int32))
    own = {name: take(x, owners) for name, x in columns.items() if name == ACTIVE}
    leaves = [{GRAD: new[path], _KEPT: old[path]} for path in numbers]
    written = dispatch.run(works, own | noise_columns(works, keys, context.step), leaves)[0]
    return {path: leaf[_KEPT] for path, leaf in zip(numbers, written, strict=True)}


def update(
    members: Any,
    state: Any,
    model: Any,
    extra: Mapping[str, Any],
    context: Context,
    leaves: Sequence[Leaf],
    columns: Arrays,
) -> tuple[list[Array], Any]:
    """The members' update for each leaf, and their next state.

    Args:
      members: Their `optax.chain`.
      state: Its state.
      model: A tree like the parameters.
      extra: Their extra arguments.
      context: The step.
      leaves: Each leaf's arrays.
      columns: Those that unscale and clip the gradients, and say which leaves take part.
    """
    plans = context.plan.leaves
    number_of = {plan.path: number for number, plan in enumerate(plans)}
    works = [dispatch.Work(Step(x.dtype, Identity(), Float32(()), None), x.layout) for x in plans]
    prepared = dispatch.run(works, columns, only(leaves, GRAD, GRAD_SUM))[0]
    grads = {path: prepared[number][UPDATE] for path, number in number_of.items()}
    params = None
    if PARAM in leaves[0]:
        params = _tree(model, {path: _master(leaves[i]) for path, i in number_of.items()})

    # Only the members' own `init` knows which of these arrays they chose to keep narrow.
    mirrors = _mirrors(state, grads)
    narrow = {}
    if context.plan.setup.member_dtype == jnp.bfloat16:
        own = paths.flatten(jax.eval_shape(members.init, _tree(model, grads)))
        narrow = {p: number_of[owner] for p, owner in mirrors.items() if own[p].dtype == FLOAT32}
    if (ours := find_states(state)) and ACTIVE in columns:
        # They keep their own clocks and scales for a leaf that sits out.
        flags = dict(zip(number_of, columns[ACTIVE] > 0, strict=True))
        extra = {**extra, "active": _tree(model, flags)}

    def run(state: Any) -> Any:
        wide = paths.rebuild(state, lambda path, x: x.astype(FLOAT32) if path in narrow else x)
        return members.update(_tree(model, grads), wide, params, **extra)

    def settle(new: Mapping[Path, Any], old: Mapping[Path, Any]) -> dict[Path, Any]:
        """These arrays of the new state, rounded, and unchanged for a leaf that sits out."""
        numbers = {path: narrow[path] for path in new if path in narrow}
        result = {**new, **(_store(context, columns, numbers, new, old) if numbers else {})}
        for path in [p for p in new if p not in numbers] if ACTIVE in columns else ():
            owner, active = paths.owner(path, grads), columns[ACTIVE] > 0
            is_own = owner is not None and paths.nearest(path, ours) is None
            takes_part = active[number_of[owner]] if is_own else active.any()  # type: ignore[index]
            result[path] = jnp.where(takes_part, new[path], old[path])
        return result

    if any(map(host.holds, jax.tree.leaves(state))):
        updates, new_state = members_offloaded.stream(run, settle, state, grads)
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
