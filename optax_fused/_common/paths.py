"""Leaves are matched by path, never by tree definition.

Flax shows `init` its Variables and `update` bare arrays, and `optax.partition` cuts holes
into the parameters but not into a mask. Paths are the same in all of these.
"""

import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax
import optax

Path = tuple[Any, ...]

_VARIABLE = jax.tree_util.GetAttrKey("value")


def is_hole(node: Any) -> bool:
    return node is None or isinstance(node, optax.MaskedNode)


def plain(keys: jax.tree_util.KeyPath) -> Path:
    """The path as names and numbers, without the step into a Flax Variable."""
    if keys and keys[-1] == _VARIABLE:
        keys = keys[:-1]
    return tuple(
        key.key if hasattr(key, "key") else getattr(key, "idx", getattr(key, "name", key))
        for key in keys
    )


def canonical(path: Path) -> Path:
    """The path as a checkpoint keeps it: strings, whatever the containers were."""
    names = [*map(str, path)]
    while names and names[-1] == "value":
        names.pop()
    return tuple(names)


def sort_key(path: Path) -> tuple[Any, ...]:
    """Orders paths by their names alone, and numbers by value."""
    return tuple((0, int(name)) if name.isdecimal() else (1, name) for name in canonical(path))


def ids(paths: Iterable[Path]) -> dict[Path, int]:
    """A distinct 31-bit number above 0 for each path, in the order of `sort_key`."""
    taken: dict[int, Path] = {}
    for path in sorted(paths, key=sort_key):
        number = zlib.crc32("/".join(("", *canonical(path))).encode()) >> 1
        while not number or number in taken:
            number = (number + 1) % 2**31
        taken[number] = path
    return {path: number for number, path in taken.items()}


def show(path: Path) -> str:
    return "/".join(map(str, path)) or "<root>"


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = is_hole) -> dict[Path, Any]:
    """The leaves and holes by path, in the tree's order."""
    found = jax.tree.leaves_with_path(tree, is_leaf=is_leaf)
    return {plain(keys): unbox(leaf) for keys, leaf in found}


def leaves(tree: Any) -> dict[Path, Any]:
    """`flatten`, without the holes."""
    return {path: leaf for path, leaf in flatten(tree).items() if not is_hole(leaf)}


def rebuild(tree: Any, leaf_at: Callable[[Path, Any], Any], *, holes: bool = False) -> Any:
    """Maps over the leaves with their paths, and over the holes only if asked."""
    return jax.tree.map_with_path(
        lambda keys, leaf: leaf_at(plain(keys), unbox(leaf)),
        tree,
        is_leaf=is_hole if holes else None,
    )


def nearest(path: Path, known: Collection[Path]) -> Path | None:
    """The longest of `known` that `path` starts with."""
    return next((path[:n] for n in range(len(path), -1, -1) if path[:n] in known), None)


def ending(path: Path, known: Collection[Path]) -> Path | None:
    """The longest of `known` that `path` ends with."""
    return next((path[n:] for n in range(len(path) + 1) if path[n:] in known), None)


def shared(a: Path, b: Path) -> int:
    """How many names both paths start with."""
    return next(
        (n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b))
    )


def unbox(node: Any) -> Any:
    """The array itself, where Flax has put it in a Variable."""
    return node.get_value() if hasattr(node, "get_value") else node


def spread(
    name: str, prefix: Any, params: Any, wanted: Collection[Path], whole: Any = ()
) -> dict[Path, Any]:
    """The value of a tree prefix, or of a function that returns one, at each wanted path.

    A node of the type `whole` is one value, though it is a container.
    """
    if not wanted:
        return {}
    # An Equinox module is callable too, but its leaves are not.
    if callable(prefix) and all(map(callable, jax.tree.leaves(prefix))):
        # It gets what `init` gets: an Equinox module without its functions and settings.
        prefix = prefix(
            rebuild(params, lambda path, x: x if path in wanted or hasattr(x, "dtype") else None)
        )
    values = flatten(prefix, lambda node: is_hole(node) or isinstance(node, whole))
    present = flatten(params)
    owners = {path: nearest(path, values) for path in present}
    remedy = f"Give {name} the structure of the parameters, or of a prefix of them."
    for path in values.keys() - owners.values():
        if not is_hole(values[path]) and not is_hole(present.get(nearest(path, present), 0)):  # type: ignore[arg-type]
            raise ValueError(f"{name} has the entry {show(path)}, which is no parameter. {remedy}")
    result = {}
    for path in wanted:
        if (found := owners.get(path)) is None:
            raise ValueError(f"{name} has no entry for the parameter {show(path)}. {remedy}")
        result[path] = values[found]
    return result
