"""Carries over the states of wrappers, and of optimizers that are none of our rules.

A checkpoint has lost their types, so they are known by the names of their fields.
"""

import collections
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from optax_fused._common import paths
from optax_fused._common.owners import Shape, Shapes
from optax_fused._common.paths import Path
from optax_fused._interop.matching import mismatch
from optax_fused._interop.saved import Flat, names_only
from optax_fused._interop.writing import overlap


class _Place(NamedTuple):
    """Where an array is: in a field of some transformation's state, and there at a parameter."""

    field: Path
    owner: Path | None
    #: The fields of that state which hold arrays, and all of them, inner states included.
    own_fields: frozenset[str]
    fields: frozenset[str]

    @property
    def label(self) -> tuple[Path, Path | None]:
        return names_only(self.field), self.owner

    def is_like(self, other: "_Place") -> bool:
        """Whether both are in one kind of state. Many kinds have a `count` or a `mu`."""
        if self.field[-2:-1] == ("hyperparams",):
            return True
        return self.own_fields <= other.fields and other.own_fields <= self.fields


def _places(flat: Flat, shapes: Shapes) -> dict[Path, _Place]:
    owners = {path: paths.ending(path, shapes) for path in sorted(flat, key=paths.sort_key)}
    fields = {path: path[: len(path) - len(owner or ())] for path, owner in owners.items()}
    own: dict[Path, set[str]] = collections.defaultdict(set)
    children: dict[Path, set[str]] = collections.defaultdict(set)
    for field in set(fields.values()):
        own[field[:-1]].update(names_only(field[-1:]))
        for n, name in enumerate(field):
            children[field[:n]].add(name)
    names = {node: (frozenset(own[node]), frozenset(children[node])) for node in own}
    return {path: _Place(field, owners[path], *names[field[:-1]]) for path, field in fields.items()}


def _axes_may_have_moved(resized: Collection[tuple[Shape, Shape]], shape: Shape) -> bool:
    """Whether the arrays of a leaf of `shape`, each resized so, may now stand for other axes.

    Adafactor chooses the axes of its rows and columns by their sizes.
    """
    smaller = [(old, new) for old, new in resized if new != shape]
    changed = [{old, new} for old, new in smaller if old != new]
    unchanged = {old for old, new in smaller if old == new}
    return len(changed) > 1 or any(pair & unchanged for pair in changed)


def match_others(old: Flat, new: Flat, shapes: Shapes, partial: bool) -> Flat:
    """Moves to the result the arrays of `old` that have a place in `new`."""
    old_places, new_places = _places(old, shapes), _places(new, shapes)
    queues, old_trees = collections.defaultdict(list), collections.defaultdict(set)
    for path, place in old_places.items():
        queues[place.label].append(path)
        if place.owner is not None:
            old_trees[place.label[0]].add(place._replace(owner=None))

    by_leaf: dict[tuple[Path, Path | None], Flat] = collections.defaultdict(dict)
    for path, place in new_places.items():
        queue, (names, owner) = queues[place.label], place.label
        if (source := next((p for p in queue if old_places[p].is_like(place)), None)) is not None:
            queue.remove(source)
            by_leaf[place.field[:-1], owner][path] = old.pop(source)
        elif owner is not None and not partial and any(map(place.is_like, old_trees[names])):
            mismatch(owner, paths.show(names), "nothing", np.shape(new[path]))

    result = {}
    for (_, owner), arrays in by_leaf.items():
        resized = {path: (np.shape(x), np.shape(new[path])) for path, x in arrays.items()}
        if partial and owner is not None and _axes_may_have_moved(resized.values(), shapes[owner]):
            continue
        for path, (found, wanted) in resized.items():
            if found != wanted and not (partial and len(found) == len(wanted)):
                mismatch(path, "another transformation", found, wanted, partial)
            result[path] = overlap(arrays[path], new[path])
    if partial:
        # What a dropped or frozen parameter has left in a tree that the new state still has.
        trees = {place.label[0] for place in new_places.values() if place.owner is not None}
        for path in list(old):
            if any(names_only(path[:n]) in trees for n in range(len(path))):
                del old[path]
    return result
