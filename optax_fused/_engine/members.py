"""The members of `chain`: other transformations, which run in float32 inside our pipeline."""

import dataclasses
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
from optax_fused._engine import dispatch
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


def is_large(leaf: Any, param: Any) -> bool:
    """Whether `offload` moves this array of a member, which belongs to `param`."""
    return np.ndim(leaf) > 0 and np.size(leaf) >= np.size(param)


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
        moves = is_offloaded(setup, hints[owner]) and is_large(leaf, wide[owner])
        return host.store(leaf) if moves else leaf

    anchor = next(iter(wide.values()), None)
    return placement.scalars_beside(paths.rebuild(state, keep), anchor)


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
    present = host.fetch(state)
    old, mirrors = paths.flatten(present), _mirrors(state, grads)
    narrow = {}
    if context.plan.setup.member_dtype == jnp.bfloat16:
        own = paths.flatten(jax.eval_shape(members.init, _tree(model, grads)))
        narrow = {p: number_of[owner] for p, owner in mirrors.items() if own[p].dtype == FLOAT32}
    wide = paths.rebuild(present, lambda path, x: x.astype(FLOAT32) if path in narrow else x)
    ours = find_states(state)
    if ours and ACTIVE in columns:
        # They keep their own clocks and scales for a leaf that sits out.
        flags = dict(zip(number_of, columns[ACTIVE] > 0, strict=True))
        extra = {**extra, "active": _tree(model, flags)}
    updates, new_state = members.update(_tree(model, grads), wide, params, **extra)
    rounded = _store(context, columns, narrow, paths.flatten(new_state), old) if narrow else {}

    def settle(path: Path, new: Any) -> Any:
        if path in rounded:
            return rounded[path]
        if ACTIVE not in columns:
            return new
        owner, active = paths.owner(path, grads), columns[ACTIVE] > 0
        is_shared = owner is None or paths.nearest(path, ours) is not None
        takes_part = active.any() if is_shared else active[number_of[owner]]  # type: ignore[index]
        return jnp.where(takes_part, new, old[path])

    update_at = paths.flatten(updates)
    found: list[Any] = [update_at.get(path) for path in number_of]
    return [
        jnp.zeros_like(grad)
        if paths.is_hole(x)
        else jnp.broadcast_to(x, grad.shape).astype(grad.dtype)
        for x, grad in zip(found, grads.values(), strict=True)
    ], host.store_like(paths.rebuild(new_state, settle), state)
