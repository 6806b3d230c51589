"""Leaves are matched by path, never by tree definition.

Flax shows `init` its Variables and `update` bare arrays, and `optax.partition` cuts holes
into the parameters but not into a mask. Paths are the same in all of these.
"""

from collections.abc import Callable, Collection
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
        key.name if hasattr(key, "name") else key.idx if hasattr(key, "idx") else key.key
        for key in keys
    )


def show(path: Path) -> str:
    return "/".join(map(str, path)) or "<root>"


def flatten(tree: Any, is_leaf: Callable[[Any], bool] = is_hole) -> dict[Path, Any]:
    """The leaves and holes by path, in the tree's order."""
    return {plain(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}


def rebuild(tree: Any, leaf_at: Callable[[Path, Any], Any]) -> Any:
    """Maps over the leaves with their paths, and leaves the holes."""
    return jax.tree.map_with_path(lambda keys, leaf: leaf_at(plain(keys), leaf), tree)


def nearest(path: Path, known: Collection[Path]) -> Path | None:
    """The longest of `known` that `path` starts with."""
    return next((path[:n] for n in range(len(path), -1, -1) if path[:n] in known), None)


def spread(name: str, prefix: Any, params: Any, wanted: Collection[Path]) -> dict[Path, Any]:
    """The value of a tree prefix, or of a function that returns one, at each wanted path."""
    if not wanted:
        return {}
    # An Equinox module is callable too, but its leaves are not.
    if callable(prefix) and all(map(callable, jax.tree.leaves(prefix))):
        # It gets what `init` gets: an Equinox module without its functions and settings.
        prefix = prefix(
            rebuild(params, lambda path, x: x if path in wanted or hasattr(x, "dtype") else None)
        )
    values, present = flatten(prefix), flatten(params)
    owners = {path: nearest(path, values) for path in present}
    remedy = f"Give {name} the structure of the parameters, or of a prefix of them."
    for path in values.keys() - owners.values():
        if not is_hole(values[path]) and not is_hole(present.get(nearest(path, present), 0)):  # type: ignore[arg-type]
            raise ValueError(f"{name} has the entry {show(path)}, which is no parameter. {remedy}")
    result = {}
    for path in wanted:
        if (owner := owners.get(path)) is None:
            raise ValueError(f"{name} has no entry for the parameter {show(path)}. {remedy}")
        result[path] = values[owner]
    return result
