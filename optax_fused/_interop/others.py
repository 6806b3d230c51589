"""Carries over the states of wrappers, and of optimizers that are none of our rules.

They are known by the names of their fields, as a checkpoint has lost their types.
"""

import collections
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from optax_fused._common import paths
from optax_fused._common.checks import is_traced
from optax_fused._common.owners import Shape, state_shapes
from optax_fused._common.paths import Path
from optax_fused._interop.matching import cannot_carry, check_paired, check_resized, mismatch
from optax_fused._interop.saved import Flat, names_only
from optax_fused._interop.writing import overlap
from optax_fused._state.state import ROWS

#: An array's field, by name, and the rest of its path if that field is a tree like the parameters.
_Key = tuple[Path, Path]
#: Whether an old node may be a state of the type of a new one, which has these fields.
_Fits = Callable[[Path, Path, set[str]], bool]


def _injected(flat: Iterable[Path]) -> dict[Path, set[str]]:
    """The states of `optax.inject_hyperparams`, in order, and the arguments that each holds."""
    found = collections.defaultdict(set)
    for path in sorted(flat, key=paths.sort_key):
        if path[-2:-1] == ("hyperparams",):
            found[path[:-2]].add(path[-1])
    return dict(found)


def _injected_pairs(old: Flat, new: Mapping[Path, set[str]]) -> dict[Path, Path]:
    """Such a state continues one old one, with which it need not share all of its arguments."""
    sources, pairs = _injected(old), {}
    free = set(sources)
    for node, names in new.items():
        alike = [n for n in sources if names_only(n) == names_only(node) and sources[n] & names]
        if (source := next((n for n in alike if n in free), None)) is None:
            check_paired("inject_hyperparams", len(alike), len(alike) + 1)
            continue
        free.remove(source)
        for rest in ("count",), *(("hyperparams", name) for name in names):
            if (*source, *rest) in old:
                pairs[*node, *rest] = (*source, *rest)
    return pairs


def _pairs(old: Flat, fields: Mapping[Path, Path], fits: _Fits) -> dict[Path, Path]:
    """The old array that each new one continues, if there is one."""
    injected = _injected(path for path, field in fields.items() if path == field)
    pairs = {path: x for path, x in _injected_pairs(old, injected).items() if path in fields}
    taken = set(pairs.values())
    fields = {
        path: field
        for path, field in fields.items()
        if path not in pairs and not (path[-2:-1] == ("hyperparams",) and path[:-2] in injected)
    }
    queues: dict[_Key, list[Path]] = collections.defaultdict(list)
    new_fields: dict[Path, set[str]] = collections.defaultdict(set)
    for path in sorted(old, key=paths.sort_key):
        for n in range(len(path) + 1):
            queues[names_only(path[:n]), path[n:]].append(path)
    for field in fields.values():
        new_fields[field[:-1]].update(names_only(field[-1:]))

    # Many kinds of state have a `count` or a `mu`. Those with the most fields choose first,
    # among the old states that have all of them.
    rivals = collections.defaultdict(list)
    for path in sorted(fields, key=lambda p: (-len(new_fields[fields[p][:-1]]), paths.sort_key(p))):
        field = fields[path]
        rest, wanted = path[len(field) :], new_fields[field[:-1]]
        for source in queues[names_only(field), rest]:
            node = source[: len(source) - len(rest)][:-1]
            if source not in taken and fits(node, field[:-1], wanted):
                pairs[path] = source
                taken.add(source)
                break
        # A schedule that is new goes on from the step that was reached, as the old ones do.
        if field[-1:] != ("count",):
            rivals[(*names_only(field), *rest), frozenset(wanted)].append(path in pairs)
    for (name, _), is_paired in rivals.items():
        check_paired(paths.show(name), sum(is_paired), len(is_paired))
    return pairs


def _factored_axes(shape: Shape) -> tuple[int, ...]:
    """The axes that Adafactor's columns and its rows lack: the two longest."""
    return tuple(np.argsort(shape)[-2:])


def _keeps_axes(rows: Shape, columns: Shape, shape: Shape) -> bool:
    """Whether Adafactor's saved rows and columns mean the same axes in a leaf of `shape`.

    They do not show the old leaf's shape in full, which is taken to be the nearest that fits.
    """
    shapes = {(*rows[:n], max(columns), *rows[n:]) for n in range(len(shape))}
    fitting = [
        old
        for old in shapes
        if [tuple(np.delete(old, n)) for n in _factored_axes(old)] == [columns, rows]
    ]
    changes = {old: np.abs(np.subtract(old, shape)) for old in fitting if len(old) == len(shape)}
    distances = {old: (np.count_nonzero(x), x.sum()) for old, x in changes.items()}
    nearest = [old for old, x in distances.items() if x == min(distances.values())]
    return {*map(_factored_axes, nearest)} == {_factored_axes(shape)}


def check_unpooled(init: Any, params: Any, fresh: Any, values: Flat) -> None:
    """Raises if `values` has a vector for many parameters, as under `optax.flatten`."""
    # Only such a vector answers a further axis by changing its length. Ours are over leaves or
    # rows, and Adafactor has one element in those that it does not use.
    deeper = {path: (*np.shape(x), 2) for path, x in paths.leaves(params).items()}
    probe = state_shapes(init, params, deeper)
    for path, x in paths.leaves(fresh).items():
        shapes = {np.shape(x), probe.get(path, (1,))}
        changes = len(shapes) == 2 and {*map(len, shapes)} == {1} and (1,) not in shapes
        if changes and {"scales", ROWS}.isdisjoint(path):
            value = values.get(paths.canonical(path), x)
            if is_traced(value) or not np.array_equal(value, x):
                cannot_carry(path, "it does not show which of its elements were which parameter's")


def match_others(
    old: Flat, new: Flat, tree_of: Mapping[Path, Path], params: Flat, fits: _Fits, partial: bool
) -> Flat:
    """Moves to the result the arrays of `old` that have a place in `new`.

    Args:
      old: What is left of the saved state.
      new: The same of the fresh one.
      tree_of: For each new array that belongs to a parameter, where its tree starts.
      params: The new parameters.
      fits: Tells apart the kinds of state.
      partial: Whether the parameters may have changed.
    """
    fields = {path: tree_of.get(path, path) for path in new}
    trees = {tree_of[path] for path in new if path in tree_of}
    pairs = _pairs(old, fields, fits)
    found = {path: old.pop(source) for path, source in pairs.items()}
    continued = {fields[path] for path in found}

    for path, field in fields.items():
        if field in trees and field in continued and path not in found and not partial:
            what = paths.show(names_only(field))
            mismatch(path[len(field) :], what, "nothing", np.shape(new[path]))
        if partial and field[-1:] == ("v_row",):
            own = [(*field[:-1], name, *path[len(field) :]) for name in ("v_row", "v_col", "v")]
            before, now = ([np.shape(x.get(p, 0)) for p in own] for x in (found, new))
            shape = np.shape(params.get(path[len(field) :], 0))
            # A leaf that is not factored has rows and columns of one element.
            is_whole = before[:2] == now[:2] == [(1,), (1,)]
            if all(p in found for p in own) and not (
                is_whole or (before[2] == now[2] and _keeps_axes(before[0], before[1], shape))
            ):
                found |= {p: new[p] for p in own}
    for path, x in found.items():
        if np.shape(x) != np.shape(new[path]) and not (
            partial and np.ndim(x) == np.ndim(new[path])
        ):
            mismatch(path, "another transformation", np.shape(x), np.shape(new[path]), partial)
        check_resized(path[len(fields[path]) :] or path, np.shape(x), np.shape(new[path]), params)
        if fields[path][-1:] == ("projector",) and np.shape(x) != np.shape(new[path]):
            cannot_carry(path, "GaLore's rank or its projected side may have changed")

    if partial:
        # What a dropped or frozen parameter has left in a tree that the new state still has.
        names = {names_only(field) for field in trees if field in continued or names_only(field)}
        kept = {(names_only(field), path[len(field) :]) for path, field in fields.items()}
        for path in list(old):
            keys = [(names_only(path[:n]), path[n:]) for n in range(len(path))]
            if any(key[0] in names for key in keys) and kept.isdisjoint(keys):
                del old[path]
    return {path: overlap(x, new[path]) for path, x in found.items()}
