"""Carries over the states of wrappers, and of optimizers that are none of our rules.

They are known by the names of their fields, as a checkpoint has lost their types.
"""

import collections
from collections.abc import Callable, Mapping

import numpy as np

from optax_fused._common import paths
from optax_fused._common.owners import Shape
from optax_fused._common.paths import Path
from optax_fused._interop.matching import check_paired, mismatch
from optax_fused._interop.saved import Flat, children_of, names_only
from optax_fused._interop.writing import overlap

#: An array's field, by name, and the rest of its path if that field is a tree like the parameters.
_Key = tuple[Path, Path]
#: Whether an old node and a new one are known to be of different types.
_Differ = Callable[[Path, Path], bool]


def _pairs(
    old: Flat, fields: Mapping[Path, Path], moments: set[Path], differ: _Differ
) -> dict[Path, Path]:
    """The old array that each new one continues, if there is one."""
    queues: dict[_Key, list[Path]] = collections.defaultdict(list)
    old_fields = children_of(old)
    new_fields: dict[Path, set[str]] = collections.defaultdict(set)
    for path in sorted(old, key=paths.sort_key):
        for n in range(len(path) + 1):
            queues[names_only(path[:n]), path[n:]].append(path)
    for field in fields.values():
        new_fields[field[:-1]].update(names_only(field[-1:]))

    # Many kinds of state have a `count` or a `mu`. Those with the most fields choose first,
    # among the old states that have all of them. All but moments may then come from any.
    order = sorted(fields, key=lambda p: (-len(new_fields[fields[p][:-1]]), paths.sort_key(p)))
    pairs: dict[Path, Path] = {}
    taken: set[Path] = set()
    for is_strict in True, False:
        for path in order:
            field = fields[path]
            if path in pairs or (path in moments and not is_strict):
                continue
            rest, wanted = path[len(field) :], new_fields[field[:-1]]
            for source in queues[names_only(field), rest]:
                node = source[: len(source) - len(rest)][:-1]
                fits = wanted <= old_fields[node] and not differ(node, field[:-1])
                if source not in taken and (fits or not is_strict):
                    pairs[path] = source
                    taken.add(source)
                    break

    rivals = collections.defaultdict(list)
    for path, field in fields.items():
        # A schedule that is new goes on from the step that was reached, as the old ones do.
        if field[-1:] != ("count",):
            name = (*names_only(field), *path[len(field) :])
            rivals[name, frozenset(new_fields[field[:-1]])].append(path in pairs)
    for (name, _), is_paired in rivals.items():
        check_paired(paths.show(name), sum(is_paired), len(is_paired))
    return pairs


def _axes_may_have_moved(old: tuple[Shape, Shape], new: tuple[Shape, Shape]) -> bool:
    """Whether Adafactor's rows and columns, which it chooses by size, may mean other axes now."""
    if old == new or (1,) in (old[0], new[0]) or len(old[0]) != len(new[0]):
        return old != new
    kept, swapped = (np.abs(np.subtract(x, new)) for x in (old, old[::-1]))
    return (np.count_nonzero(swapped), swapped.sum()) <= (np.count_nonzero(kept), kept.sum())


def match_others(
    old: Flat, new: Flat, tree_of: Mapping[Path, Path], differ: _Differ, partial: bool
) -> Flat:
    """Moves to the result the arrays of `old` that have a place in `new`.

    Args:
      old: What is left of the saved state.
      new: The same of the fresh one.
      tree_of: For each new array that belongs to a parameter, where its tree starts.
      differ: Tells apart states that have the same fields, as Adam and AdaBelief do.
      partial: Whether the parameters may have changed.
    """
    fields = {path: tree_of.get(path, path) for path in new}
    trees = {tree_of[path] for path in new if path in tree_of}
    pairs = _pairs(old, fields, {p for p in new if p in tree_of and np.ndim(new[p])}, differ)
    found = {path: old.pop(source) for path, source in pairs.items()}
    continued = {fields[path] for path in found}

    for path, field in fields.items():
        if field in trees and field in continued and path not in found and not partial:
            what = paths.show(names_only(field))
            mismatch(path[len(field) :], what, "nothing", np.shape(new[path]))
        if partial and field[-1:] == ("v_row",):
            own = [(*field[:-1], name, *path[len(field) :]) for name in ("v_row", "v_col", "v")]
            if all(p in found for p in own) and _axes_may_have_moved(
                *((np.shape(x[own[0]]), np.shape(x[own[1]])) for x in (found, new))
            ):
                found |= {p: new[p] for p in own}
    for path, x in found.items():
        if np.shape(x) != np.shape(new[path]) and not (
            partial and np.ndim(x) == np.ndim(new[path])
        ):
            mismatch(path, "another transformation", np.shape(x), np.shape(new[path]), partial)

    if partial:
        # What a dropped or frozen parameter has left in a tree that the new state still has.
        names = {names_only(field) for field in trees}
        kept = {(names_only(field), path[len(field) :]) for path, field in fields.items()}
        for path in list(old):
            keys = [(names_only(path[:n]), path[n:]) for n in range(len(path))]
            if any(key[0] in names for key in keys) and kept.isdisjoint(keys):
                del old[path]
    return {path: overlap(x, new[path]) for path, x in found.items()}
