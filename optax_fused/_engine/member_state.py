"""The state of a chain's members: which of its arrays are rounded, and which live on the host."""

import math
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._common import paths, unstable
from optax_fused._common.checks import FLOAT32, widened
from optax_fused._common.owners import Place, Shapes, places, state_shapes
from optax_fused._common.paths import Path
from optax_fused._engine.plan import Plan
from optax_fused._pipeline import rounding
from optax_fused._sharding import host, placement
from optax_fused._state.init import is_offloaded
from optax_fused._state.options import Options
from optax_fused._state.state import find_states, is_state

#: Where Optax's optimizers keep a copy of the parameters or of the gradients, to measure from or
#: to return to. They would take a rounding error for a distance travelled.
_ORIGINS = ("cache", "grad", "init_params", "init_particles", "params", "params0", "updates", "x0")
#: The sums of `optax.MultiSteps` and `optax.apply_every`.
_SUMS = ("acc_grads", "grad_acc")


class Held(NamedTuple):
    """The members' state at the start of a step."""

    state: Any
    #: The parameter of each array that has one.
    owners: Mapping[Path, Path]
    #: The arrays that the members take for float32, and we store in bfloat16.
    narrow: frozenset[Path]


def tree_of(model: Any, arrays: Mapping[Path, Any]) -> Any:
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


def _loose(state: Any, found: Mapping[Path, Place]) -> Shapes:
    """The shapes of the arrays that belong to no parameter, apart from scalars."""
    arrays = paths.flatten(state, is_state).items()
    return {p: np.shape(x) for p, x in arrays if p not in found and not is_state(x) and np.ndim(x)}


def _check_apart(
    request: str, members: Any, model: Any, loose: Shapes, shapes: Shapes, own: Container[Path]
) -> None:
    """Raises if one of the `loose` arrays grows with the parameters in `own`."""
    grown = {p: tuple(2 * n for n in shape) if p in own else shape for p, shape in shapes.items()}
    probe = state_shapes(members.init, model, grown) if loose else {}
    for path in (path for path, shape in loose.items() if probe.get(path, shape) != shape):
        raise ValueError(
            f"{request} needs the members' state in trees like the parameters, and "
            f"{paths.show(path)} is in none. Have the member keep it so, without optax.flatten."
        )


def _mirrors(state: Any, found: Mapping[Path, Place], shapes: Shapes) -> set[Path]:
    """Those arrays of the members that are shaped like their parameter.

    Scalars are left out, as nothing tells them from hyperparameters. Our own optimizers
    among the members look after their own state.
    """
    return {
        path
        for path, leaf in paths.flatten(state, is_state).items()
        if path in found and np.shape(leaf) == shapes[found[path].owner] != ()
    }


def init(options: Options, members: Any, params: Any, trained: Mapping[Path, Any]) -> Any:
    """The members' fresh state, for the `trained` leaves of `params`."""
    hints = placement.hints(options.shardings, params, trained)
    wide = {path: jnp.asarray(x, widened(jnp.result_type(x))) for path, x in trained.items()}
    wide |= {
        p: placement.copy(x, x.dtype, hints[p]) for p, x in wide.items() if hints[p] is not None
    }
    state, setup = members.init(tree_of(params, wide)), options.setup
    shapes = {path: x.shape for path, x in wide.items()}
    found = places(state, shapes)
    mirrors, anchor = _mirrors(state, found, shapes), next(iter(wide.values()), None)

    if find_states(state):
        _check_ours(members, tree_of(params, wide))

    if setup.member_dtype != FLOAT32 or any(is_offloaded(setup, x) for x in hints.values()):
        _check_apart("moments= or offload=", members, params, _loose(state, found), shapes, shapes)

    def keep(path: Path, leaf: Any) -> Any:
        if path not in found:
            return leaf
        tree, owner = found[path]
        if path in mirrors:
            rounds = leaf.dtype == FLOAT32 and path == (*tree, *owner) and tree[-1] not in _ORIGINS
            dtype = setup.member_dtype if rounds else leaf.dtype
            leaf = placement.copy(leaf, jnp.dtype(dtype), hints[owner])
        moves = is_offloaded(setup, hints[owner]) and is_large(leaf, shapes[owner])
        return host.store(placement.scalars_beside(leaf, anchor)) if moves else leaf

    return placement.scalars_beside(paths.rebuild(state, keep), anchor)


def hold(plan: Plan, members: Any, model: Any, state: Any, active: Any) -> Held:
    """`state`, with what is offloaded on the host."""
    leaves = {leaf.path: leaf for leaf in plan.leaves}
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    found, narrow = places(state, shapes), frozenset[Path]()
    if may_sit_out := {p for p, flag in zip(leaves, plan.surely(active), strict=True) if not flag}:
        request = "active=, or a gradient of None,"
        _check_apart(request, members, model, _loose(state, found), shapes, may_sit_out)
        for tree in (t for t, owner in found.values() if t[-1] in _SUMS and owner in may_sit_out):
            raise ValueError(
                f"{request} would leave an old sum in {paths.show(tree)} of the chain's members. "
                "Pass accumulate= to optax_fused.chain, in place of MultiSteps or apply_every."
            )
    if plan.setup.member_dtype == jnp.bfloat16:
        # Only the members' own `init` knows which of these arrays they chose to keep narrow.
        wide = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in leaves.items()}
        fresh = paths.leaves(jax.eval_shape(members.init, tree_of(model, wide)))
        arrays = paths.leaves(state)
        narrow = frozenset(
            path
            for path in _mirrors(state, found, shapes) & fresh.keys()
            if (arrays[path].dtype, fresh[path].dtype) == (jnp.bfloat16, FLOAT32)
        )

    def place(path: Path, x: Any) -> Any:
        leaf = leaves[found[path].owner] if path in found else None
        moves = leaf is not None and leaf.offloaded and is_large(x, leaf.shape)
        return host.offloaded(paths.show(path), x) if moves else x

    if any(leaf.offloaded for leaf in plan.leaves):
        state = paths.rebuild(state, place)
    return Held(state, {path: place.owner for path, place in found.items()}, narrow)
