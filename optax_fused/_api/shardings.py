"""`state_shardings`: where a state goes, before it exists."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._common import paths
from optax_fused._common.indices import explicit_sharding
from optax_fused._common.owners import owners
from optax_fused._engine.member_state import is_large
from optax_fused._interop.notes import notes_of
from optax_fused._sharding import host, placement
from optax_fused._state.init import InitNote, is_offloaded
from optax_fused._state.state import find_states, is_state


def state_shardings(tx: optax.GradientTransformation, params: Any) -> Any:
    """The state's shardings, for `jax.jit(tx.init, out_shardings=...)` or a restore.

    What mirrors a parameter is sharded like it, or as the `shardings` option says. All
    else is replicated.

    Args:
      tx: Any Optax transformation.
      params: Arrays, or `jax.ShapeDtypeStruct`s that have a sharding.
    """
    state = jax.eval_shape(tx.init, params)
    notes = notes_of(tx, params, find_states(state))
    leaves = paths.leaves(params)
    known = {path: getattr(leaf, "sharding", None) for path, leaf in leaves.items()}
    hints = [leaf.hint for note in notes.values() for leaf in note.leaves.values()]
    named = [s for s in (*hints, *known.values()) if isinstance(s, NamedSharding)]
    anchor = next(filter(None, (*named, *known.values())), None)
    if anchor is None:
        raise ValueError(
            "No leaf of params has a sharding. Pass arrays, or "
            "jax.ShapeDtypeStruct(shape, dtype, sharding=...) for each leaf."
        )
    everywhere = placement.replicated(anchor)

    shapes = {path: np.shape(leaf) for path, leaf in leaves.items()}
    outside = owners(state, shapes)

    def of_leaf(owner: paths.Path | None, leaf: Any, note: InitNote | None = None) -> Any:
        # On an Explicit mesh, even an array of another shape has a sharding as part of its type.
        typed = explicit_sharding(leaf) if named else None
        other = everywhere if typed is None else NamedSharding(named[0].mesh, typed.spec)
        if owner is None:
            return other
        hint = note.leaves[owner].hint if note and owner in note.leaves else None
        is_usable = isinstance(known[owner], NamedSharding) if named else known[owner]
        sharding: Any = known[owner] if is_usable else everywhere
        if hint is not None and named:
            sharding = NamedSharding(getattr(hint, "mesh", named[0].mesh), placement.spec_of(hint))
        extra = leaf.ndim - len(shapes[owner])
        if leaf.shape[extra:] != shapes[owner] or (extra and typed is not None):
            sharding = other
        elif extra and named:
            # A stack of arrays like the parameter, as L-BFGS keeps.
            sharding = sharding.update(spec=PartitionSpec(*(None,) * extra, *sharding.spec))
        offloaded = note is not None and is_offloaded(note.setup, hint)
        moves = offloaded and (
            leaves[owner].shape == leaf.shape or is_large(leaf, leaves[owner].shape)
        )
        return sharding.with_memory_kind(host.KIND) if moves else sharding

    def of_members(members: Any, note: InitNote) -> Any:
        inside = owners(members, shapes)
        return paths.rebuild(
            members, lambda path, x: of_leaf(inside.get(path), x, note) if x.shape else everywhere
        )

    def of_state(node: Any, note: InitNote) -> Any:
        moments = {
            field: paths.rebuild(tree, lambda path, x: of_leaf(paths.ending(path, leaves), x, note))
            for field, tree in node.moments.items()
        }
        small = jax.tree.map(lambda _: everywhere, node)
        return small._replace(moments=moments, members=of_members(node.members, note))

    def of_node(keys: Any, node: Any) -> Any:
        path = paths.plain(keys)
        return of_state(node, notes[path]) if is_state(node) else of_leaf(outside.get(path), node)

    return jax.tree.map_with_path(of_node, state, is_leaf=is_state)
