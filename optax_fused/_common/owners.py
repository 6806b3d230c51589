"""Which parameter each array of another transformation's state belongs to.

One array's path cannot tell: Adam's `mu/w` belongs to `w`, even in a model that has a `mu/w` too.
So this looks for whole trees in the state that are laid out like the parameters.
"""

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from optax_fused._common import paths
from optax_fused._common.paths import Path

Shape = tuple[int, ...]
Shapes = Mapping[Path, Shape]


def _in_trees(entries: Mapping[Path, Any], shapes: Shapes) -> dict[Path, Path]:
    """The owners of those arrays that are in a tree with an entry for every parameter."""
    arrays = {path: x for path, x in entries.items() if not paths.is_hole(x)}
    here: dict[Path, Any] = {path: paths.nearest(path, shapes) for path in arrays}
    # A scalar deeper down may be the count of a chain's member, whose index is a parameter's too.
    covered = {owner for path, owner in here.items() if path == owner or np.ndim(arrays[path])}
    is_tree = None not in here.values() and all(
        path in covered or paths.is_hole(entries.get(paths.nearest(path, entries), 0))  # type: ignore[arg-type]
        for path in shapes
    )
    if is_tree and all(path == owner for path, owner in here.items()):
        return here

    children: dict[Any, dict[Path, Any]] = collections.defaultdict(dict)
    for path in filter(None, entries):
        children[path[0]][path[1:]] = entries[path]
    within = {
        (name, *path): owner
        for name, child in children.items()
        for path, owner in _in_trees(child, shapes).items()
    }
    # Here, each parameter may have several arrays. Or this is a chain, with a tree in each member.
    # SM3's list of a leaf's axes can look like a list of parameters, but for its shapes.
    are_axes = all(path == (*(here[path] or ()), *owner) for path, owner in within.items()) and any(
        np.shape(arrays[path]) != shapes[owner] for path, owner in within.items()
    )
    return here if is_tree and (are_axes or not within) else within


def owners(state: Any, shapes: Shapes) -> dict[Path, Path]:
    """From each array of `state` that belongs to one of the parameters, to that parameter."""
    found = _in_trees(paths.flatten(state), shapes)
    # A state may keep arrays for only some parameters, with no holes for the others.
    for path, x in paths.leaves(state).items():
        if (owner := paths.ending(path, shapes)) is not None and np.shape(x) == shapes[owner] != ():
            found.setdefault(path, owner)
    return found
