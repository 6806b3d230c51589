"""The trees that a state holds: its decoded moments, and the average of the parameters."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax import Array

from optax_fused._api.access import states_in
from optax_fused._common import paths
from optax_fused._common.paths import Path
from optax_fused._interop import saved
from optax_fused._pipeline.program import AVERAGE
from optax_fused._sharding import host
from optax_fused._state.state import FusedState


def _decoded(state: Any) -> dict[Path, list[Array]]:
    """Each leaf's slots, in the order of its rule."""
    result: dict[Path, list[Array]] = {}
    for optimizer in saved.split(state, (), ())[0]:
        for path, history in optimizer.leaves.items():
            if (rule := history.kind[0]) is None:
                continue
            if path in result:
                raise ValueError(
                    f"state holds two sets of moments for the leaf {paths.show(path)}. "
                    "Pass the part that holds just one."
                )
            values = history.slots()
            result[path] = [values[slot.name] for slot in rule.slots]
    return result


def _tree(model: Any, leaves: Mapping[Path, Array]) -> Any:
    def leaf(path: Path, node: Any) -> Any:
        hole = node if paths.is_hole(node) else optax.MaskedNode()
        return leaves.get(paths.canonical(path), hole)

    return paths.rebuild(model, leaf, holes=True)


def _with_moments(state: FusedState) -> list[FusedState]:
    inner = [own for member in states_in(state.members, ()) for own in _with_moments(member)]
    return [state, *inner] if state.moments else inner


def get_moments(state: Any) -> tuple[Any, Any]:
    """The decoded `(mu, nu)`, as trees like the parameters, without bias correction.

    They are float32, or wider for float64 and complex parameters. The first is also Lion's
    and SGD's momentum. A leaf that has no such moment holds `optax.MaskedNode()`.
    """
    states = states_in(state)
    decode = _decoded
    # The states of `vmap` and `pmap` have leading axes.
    for _ in range(np.ndim(paths.unbox(states[0].count))):
        decode = jax.vmap(decode)
    leaves = decode(states)
    if not leaves and any(jax.tree.leaves(own.members) for own in states):
        raise ValueError(
            "state holds no moments of ours. Those of a chain's members are in its `members`."
        )
    models = (tree for own in states for s in _with_moments(own) for tree in s.moments.values())
    model = next(models, None)
    first, second = (
        _tree(model, {path: slots[n] for path, slots in leaves.items() if len(slots) > n})
        for n in (0, 1)
    )
    return first, second


def get_ema(state: Any, params: Any = None) -> Any:
    """The average of the parameters that `ema=` keeps, as a tree like them, in `ema_dtype`.

    Args:
      state: Anything that holds our state.
      params: Fills in the leaves that have no average, such as frozen ones. Without it they
        are `optax.MaskedNode()`.
    """
    trees = [own.moments[AVERAGE] for own in states_in(state) if AVERAGE in own.moments]
    if not trees:
        raise ValueError("state holds no average. Make the optimizer with ema=, such as 0.999.")
    leaves = host.fetch({path: x for tree in trees for path, x in saved.flatten(tree).items()})
    if params is None:
        return _tree(trees[0], leaves)
    return paths.rebuild(params, lambda path, x: leaves.get(paths.canonical(path), x))
