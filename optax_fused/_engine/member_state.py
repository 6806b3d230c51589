"""The state of a chain's members: which of its arrays are rounded, and which live on the host."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._common import paths, unstable
from optax_fused._common.checks import FLOAT32, widened
from optax_fused._common.owners import Shapes, owners
from optax_fused._common.paths import Path
from optax_fused._engine.plan import Plan
from optax_fused._pipeline import rounding
from optax_fused._sharding import host, placement
from optax_fused._state.init import is_offloaded
from optax_fused._state.options import Options
from optax_fused._state.state import find_states, is_state

#: Where Optax's optimizers keep a copy of the parameters, to measure from or to return to. They
#: would take a rounding error for a distance travelled.
_ANCHORS = ("cache", "init_params", "init_particles", "params", "params0", "x0")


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


def _mirrors(state: Any, owner_of: Mapping[Path, Path], shapes: Shapes) -> dict[Path, bool]:
    """Each array of the members that stands for a whole parameter, and whether it may be rounded.

    Scalars are left out, as nothing tells them from hyperparameters. Our own optimizers
    among the members look after their own state.
    """
    found = {}
    for path, leaf in paths.flatten(state, is_state).items():
        if (owner := owner_of.get(path)) is not None:
            start = len(path) - len(owner)
            if path[start:] == owner and np.shape(leaf) == shapes[owner] != ():
                found[path] = path[start - 1] not in _ANCHORS
    return found


def init(options: Options, members: Any, params: Any, trained: Mapping[Path, Any]) -> Any:
    """The members' fresh state, for the `trained` leaves of `params`."""
    wide = {path: jnp.asarray(x, widened(jnp.result_type(x))) for path, x in trained.items()}
    state, setup = members.init(tree_of(params, wide)), options.setup
    shapes = {path: x.shape for path, x in wide.items()}
    owner_of, hints = owners(state, shapes), placement.hints(options.shardings, params, trained)
    mirrors = _mirrors(state, owner_of, shapes)

    if find_states(state):
        _check_ours(members, tree_of(params, wide))

    def keep(path: Path, leaf: Any) -> Any:
        if (owner := owner_of.get(path)) is None:
            return leaf
        if path in mirrors:
            dtype = setup.member_dtype if mirrors[path] and leaf.dtype == FLOAT32 else leaf.dtype
            leaf = placement.copy(leaf, jnp.dtype(dtype), hints[owner])
        moves = is_offloaded(setup, hints[owner]) and is_large(leaf, wide[owner].shape)
        return host.store(leaf) if moves else leaf

    anchor = next(iter(wide.values()), None)
    return placement.scalars_beside(paths.rebuild(state, keep), anchor)


def hold(plan: Plan, members: Any, model: Any, state: Any) -> Held:
    """`state`, with each array in the dtype and the memory that `init` gives it."""
    leaves = {leaf.path: leaf for leaf in plan.leaves}
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    owner_of, rounds = owners(state, shapes), {}
    if plan.setup.member_dtype == jnp.bfloat16:
        # Only the members' own `init` knows which of these arrays they chose to keep narrow.
        wide = {path: jax.ShapeDtypeStruct(x.shape, x.dtype) for path, x in leaves.items()}
        fresh = paths.leaves(jax.eval_shape(members.init, tree_of(model, wide)))
        mirrors = _mirrors(state, owner_of, shapes)
        rounds = {p: mirrors[p] for p, x in fresh.items() if p in mirrors and x.dtype == FLOAT32}

    def place(path: Path, x: Any) -> Any:
        leaf = leaves[owner_of[path]] if path in owner_of else None
        moves = leaf is not None and leaf.offloaded and is_large(x, leaf.shape)
        if path in rounds and x.dtype != (dtype := jnp.bfloat16 if rounds[path] else FLOAT32):
            x = host.fetch(x).astype(dtype)
            return host.store(x) if moves else x
        return host.offloaded(paths.show(path), x) if moves else x

    if rounds or any(leaf.offloaded for leaf in plan.leaves):
        state = paths.rebuild(state, place)
    return Held(state, owner_of, frozenset(filter(rounds.get, rounds)))
