"""`state_shardings`: where a state goes, before it exists."""

from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._common import paths
from optax_fused._common.indices import explicit_sharding
from optax_fused._common.owners import Shape, owners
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

    def namesake(path: paths.Path, shape: Shape) -> paths.Path | None:
        """The parameter that an array is for, if a wrapper such as lookahead changes the tree."""
        if shapes.get(path) == shape:
            return path
        # `split_real_and_imaginary` adds a name at the end.
        shared = {
            p: [paths.shared(p[::-1], end) for end in (path[::-1], path[-2::-1])]
            for p, own in shapes.items()
            if own == shape != ()
        }
        return max((p for p in shared if any(shared[p])), key=shared.__getitem__, default=None)

    def of_leaf(owner: paths.Path | None, leaf: Any, shape: Shape, hint: Any = None) -> Any:
        """For an array that belongs to a parameter of `shape`."""
        # On an Explicit mesh, even an array of another shape has a sharding as part of its type.
        typed = explicit_sharding(leaf) if named else None
        other = everywhere if typed is None else NamedSharding(named[0].mesh, typed.spec)
        sharding: Any = other
        if hint is not None and named:
            sharding = NamedSharding(getattr(hint, "mesh", named[0].mesh), placement.spec_of(hint))
        elif owner is not None:
            is_usable = isinstance(known[owner], NamedSharding) if named else known[owner]
            sharding = known[owner] if is_usable else everywhere
        extra = leaf.ndim - len(shape)
        if leaf.shape[extra:] != shape or (extra and typed is not None):
            return other
        if extra and named:
            # A stack of arrays like the parameter, as L-BFGS keeps.
            return sharding.update(spec=PartitionSpec(*(None,) * extra, *sharding.spec))
        return sharding

    def of_ours(path: paths.Path | None, leaf: Any, note: InitNote) -> Any:
        """For an array of the leaf at `path`, in the tree that our optimizer was given."""
        if path is None:
            return of_leaf(None, leaf, leaf.shape)
        shape, hint = note.leaves[path].shape, note.leaves[path].hint
        sharding = of_leaf(namesake(path, shape), leaf, shape, hint)
        moves = is_offloaded(note.setup, hint) and (shape == leaf.shape or is_large(leaf, shape))
        return sharding.with_memory_kind(host.KIND) if moves else sharding

    def of_state(node: Any, note: InitNote) -> Any:
        moments = {
            field: paths.rebuild(tree, lambda path, x: of_ours(path, x, note))
            for field, tree in node.moments.items()
        }
        inside = owners(node.members, {path: x.shape for path, x in note.trained.items()})
        members = paths.rebuild(
            node.members, lambda p, x: of_ours(inside.get(p), x, note) if x.shape else everywhere
        )
        return jax.tree.map(lambda _: everywhere, node)._replace(moments=moments, members=members)

    def of_node(keys: Any, node: Any) -> Any:
        path = paths.plain(keys)
        if is_state(node):
            return of_state(node, notes[path])
        owner = outside[path] if path in outside else namesake(path, node.shape)
        return of_leaf(owner, node, node.shape if owner is None else shapes[owner])

    return jax.tree.map_with_path(of_node, state, is_leaf=is_state)
