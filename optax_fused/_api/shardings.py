"""`state_shardings`: where a state goes, before it exists."""

from typing import Any

import jax
import optax
from jax.sharding import NamedSharding

from optax_fused._engine.optimizer import Observer, Optimizer, observed_by
from optax_fused._state import paths, placement
from optax_fused._state.state import AdamState, is_state, stored


class _Hints(Observer):
    def __init__(self) -> None:
        self.found: dict[paths.Path, placement.Hint] = {}

    def on_init(self, optimizer: Optimizer, params: Any, state: AdamState) -> None:
        self.found |= placement.hints(optimizer.options.shardings, params, stored(state))


def state_shardings(tx: optax.GradientTransformation, params: Any) -> Any:
    """The state's shardings, for `jax.jit(tx.init, out_shardings=...)` or a restore.

    What mirrors a parameter is sharded like it, or as the `shardings` option says. All
    else is replicated.

    Args:
      tx: Any Optax transformation.
      params: Arrays, or `jax.ShapeDtypeStruct`s that have a sharding.
    """
    hints = _Hints()
    with observed_by(hints):
        state = jax.eval_shape(lambda params: tx.init(params), params)

    leaves = {path: x for path, x in paths.flatten(params).items() if not paths.is_hole(x)}
    known = {path: getattr(leaf, "sharding", None) for path, leaf in leaves.items()}
    named = [s for s in (*hints.found.values(), *known.values()) if isinstance(s, NamedSharding)]
    anchor = next(filter(None, (*named, *known.values())), None)
    if anchor is None:
        raise ValueError(
            "No leaf of params has a sharding. Pass arrays, or "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=...) for each leaf."
        )
    everywhere = placement.replicated(anchor)

    def of_leaf(path: paths.Path, shape: tuple[int, ...], hinted: bool) -> Any:
        owner = next((path[n:] for n in range(len(path) + 1) if path[n:] in leaves), None)
        if owner is None or leaves[owner].shape != shape:
            return everywhere
        hint = hints.found.get(owner) if hinted else None
        if hint is not None and named:
            return NamedSharding(getattr(hint, "mesh", named[0].mesh), placement.spec_of(hint))
        is_usable = isinstance(known[owner], NamedSharding) if named else known[owner]
        return known[owner] if is_usable else everywhere

    def of_node(keys: Any, node: Any) -> Any:
        if not is_state(node):
            return of_leaf(paths.plain(keys), node.shape, hinted=False)
        moments = {
            field: paths.rebuild(tree, lambda path, x: of_leaf(path, x.shape, hinted=True))
            for field, tree in node.moments.items()
        }
        return jax.tree.map(lambda _: everywhere, node)._replace(moments=moments)

    return jax.tree.map_with_path(of_node, state, is_leaf=is_state)
