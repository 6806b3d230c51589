"""Which parameter each array of another transformation's state belongs to.

One array's path cannot tell: Adam's `mu/w` belongs to `w`, even in a model that has a `mu/w` too.
So this looks for whole trees in the state that are laid out like the parameters.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_fused._common import paths
from optax_fused._common.paths import Path

Shape = tuple[int, ...]
Shapes = Mapping[Path, Shape]


class Place(NamedTuple):
    """An array's path is `tree`, then `owner`, and more if that parameter has several arrays."""

    tree: Path
    owner: Path


def _in_trees(entries: Mapping[Path, Any], shapes: Shapes) -> dict[Path, Place]:
    """The places of those arrays that are in a tree with an entry for every parameter."""
    arrays = {path: x for path, x in entries.items() if not paths.is_hole(x)}
    here = {p: Place((), owner) for p in arrays if (owner := paths.nearest(p, shapes)) is not None}
    # A scalar deeper down may be the count of a chain's member, whose index is a parameter's too.
    covered = {
        owner
        for path, (_, owner) in here.items()
        if path == owner or np.ndim(arrays[path]) or not shapes[owner]
    }
    is_tree = len(here) == len(arrays) and all(
        path in covered or paths.is_hole(entries.get(paths.nearest(path, entries), 0))  # type: ignore[arg-type]
        for path in shapes
    )
    if is_tree and all(path == place.owner for path, place in here.items()):
        return here

    children: dict[Any, dict[Path, Any]] = collections.defaultdict(dict)
    for path in filter(None, entries):
        children[path[0]][path[1:]] = entries[path]
    within = {
        (name, *path): Place((name, *tree), owner)
        for name, child in children.items()
        for path, (tree, owner) in _in_trees(child, shapes).items()
    }
    if not (is_tree and within):
        return here if is_tree else within
    # Either each parameter has several arrays here, or each member of a chain has a tree. SM3's
    # lists of axes can look like lists of parameters, but are in no field and have other shapes.
    has_fields = any(
        isinstance(path[-1], str) or len(place.tree) > len(here[path].owner)
        for path, place in within.items()
    )
    fits = all(np.shape(arrays[path]) == shapes[place.owner] for path, place in within.items())
    return within if has_fields or fits else here


def places(state: Any, shapes: Shapes) -> dict[Path, Place]:
    """The place of each array of `state` that belongs to one of the parameters."""
    found = _in_trees(paths.flatten(state), shapes)
    # A state may keep arrays for only some parameters, with no holes for the others.
    for path, x in paths.leaves(state).items():
        if (owner := paths.ending(path, shapes)) is not None and np.shape(x) == shapes[owner] != ():
            found.setdefault(path, Place(path[: len(path) - len(owner)], owner))
    return found


def owners(state: Any, shapes: Shapes) -> dict[Path, Path]:
    return {path: place.owner for path, place in places(state, shapes).items()}


def state_shapes(init: Callable[[Any], Any], model: Any, shapes: Shapes) -> Shapes:
    """The shapes in `init`'s state for parameters of other `shapes`, or none if it refuses them."""
    params = {path: jax.ShapeDtypeStruct(shape, np.float32) for path, shape in shapes.items()}
    try:
        state = jax.eval_shape(init, paths.rebuild(model, lambda path, _: params.get(path)))
    except Exception:
        return {}
    return {path: x.shape for path, x in paths.leaves(state).items()}
