"""Reads the optimizers in a state: ours of any version, and Optax's.

The state may be live, or what a checkpoint library returns without a target. Both become one
flat dict, from paths of names to arrays.
"""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._common import paths
from optax_fused._common.checks import is_traced, is_trainable, with_standard_promotion
from optax_fused._common.paths import Path
from optax_fused._interop.history import History
from optax_fused._rules import RULES, Rule
from optax_fused._sharding import host
from optax_fused._state import scales as leaf_scales
from optax_fused._state import settings
from optax_fused._state.settings import Key
from optax_fused._state.setup import DEFAULT, VERSION
from optax_fused._state.state import Counters, PerLeaf
from optax_fused.schedules import Schedule

Flat = dict[Path, Any]


@dataclasses.dataclass(eq=False)
class Saved:
    """One optimizer's state."""

    where: Path
    #: `None` for an Optax state that has no count.
    count: Any
    leaves: dict[Path, History]
    #: The rest is ours alone, but that `extras` has the constants of an Optax state.
    counters: Counters | None = None
    grad_norm: Any = None
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    groups: tuple[str, ...] = ()
    #: Each hyperparameter's record, as in `settings`, and its current value.
    records: dict[Key, Any] = dataclasses.field(default_factory=dict)
    values: dict[Key, Any] = dataclasses.field(default_factory=dict)

    @property
    def has_slots(self) -> bool:
        return any(history.rule_name for history in self.leaves.values())

    def is_inside(self, other: "Saved") -> bool:
        """Whether this is among the members of that chain."""
        return self.where[: len(other.where) + 1] == (*other.where, "members")


def is_true(flag: Any) -> bool:
    """Whether the flag is known to hold. Under `jit` or `vmap` nothing is."""
    return not is_traced(flag) and bool(np.any(flag))


def flatten(tree: Any) -> Flat:
    flat: Flat = {}
    for path, leaf in paths.leaves(tree).items():
        if (names := paths.canonical(path)) in flat:
            raise ValueError(
                f"Two leaves have the path {paths.show(path)}, if their keys are read as text. "
                "Give them distinct names."
            )
        flat[names] = leaf
    return flat


def names_only(path: Path) -> Path:
    """The path without what changes when a chain gains a member, or becomes ours."""
    # A number below `inner_states` is a label of `optax.partition`.
    pairs = zip(("", *path), path, strict=False)
    return tuple(
        name
        for parent, name in pairs
        if parent == "inner_states" or not (name.isdecimal() or name == "members")
    )


def children_of(flat: Flat) -> dict[Path, set[str]]:
    """The names directly below each node, and an empty set for any other path."""
    children: dict[Path, set[str]] = collections.defaultdict(set)
    for path in flat:
        for n, name in enumerate(path):
            children[path[:n]].add(name)
    return children


def fields_of(tree: Any) -> dict[Path, set[str]]:
    """`children_of` a tree, with the fields that hold no array."""

    def is_empty(node: Any) -> bool:
        return node is None or (isinstance(node, tuple | list | dict) and not node)

    return children_of(dict.fromkeys(map(paths.canonical, paths.flatten(tree, is_empty))))


def _below(flat: Flat, prefix: Path) -> Flat:
    return {path[len(prefix) :]: x for path, x in flat.items() if path[: len(prefix)] == prefix}


def _by_name(flat: Flat, field: str) -> dict[str, Any]:
    return {"/".join(path): host.fetch(x) for path, x in _below(flat, (field,)).items()}


def _fields_by_leaf(flat: Flat) -> dict[Path, dict[str, Any]]:
    """From paths that start with a field, to each leaf's fields."""
    leaves: dict[Path, dict[str, Any]] = collections.defaultdict(dict)
    for (field, *path), array in flat.items():
        leaves[tuple(path)][field] = array
    return dict(leaves)


def _read_version_2(where: Path, own: Flat) -> Saved:
    count, fields = host.fetch(own["count",]), _fields_by_leaf(_below(own, ("moments",)))
    ids = np.array([*(order := paths.ids(fields)).values()], np.int32)
    # Leaves with no arrays have entries too, so look each one up.
    rows = PerLeaf(*jnp.asarray(host.fetch(own["per_leaf",])))
    place = jnp.argmax(rows.id == ids[:, None], 1)
    group, sat_out, missed = (jnp.where(rows.id[place] == ids, x[place], 0) for x in rows[1:])
    scales = leaf_scales.read(_by_name(own, "scales"), ids)
    vectors = scales, jnp.minimum(sat_out, count), missed, group
    vectors = vectors if is_traced(vectors) else jax.device_get(vectors)
    leaves = {
        path: History(fields[path], *jax.tree.map(lambda x, i=i: x[i], vectors))
        for i, path in enumerate(order)
    }
    tables = {g: {key: host.fetch(x)} for (g, key), x in _below(own, ("settings",)).items()}
    (counters,) = _by_name(own, "counters").values()
    return Saved(
        where,
        count,
        leaves,
        Counters.unpack(counters),
        own["grad_norm",],
        _by_name(own, "extras"),
        tuple(settings.names(tables)),
        dict(zip(settings.keys(tables), settings.records(tables), strict=True)),
        settings.next_values(tables, count),
    )


def _read_version_1(where: Path, own: Flat, order: Collection[Path]) -> Saved:
    """Its vectors are in the order of the parameters' tree, which a checkpoint does not keep."""
    count, fields = own["count",], _fields_by_leaf(_below(own, ("moments",)))
    if unknown := fields.keys() - order:
        raise ValueError(
            f"The state is of version 1, and has the leaf {paths.show(min(unknown))}, which params "
            "lacks. Convert it with the parameters that it was saved for, and then convert again."
        )
    scales, clocks = _by_name(own, "scales"), own["clocks",]
    leaves = {
        path: History(fields[path], {n: x[i] for n, x in scales.items()}, count - clocks[i])
        for i, path in enumerate(path for path in order if path in fields)
    }
    records, values = {}, {}
    for key, array in _below(own, ("hyperparams",)).items():
        segments, (pinned, inherited, remainder, _) = array[:-1], array[-1]
        # A value that a group had from the default group was copied into it.
        record = jnp.concatenate([segments, jnp.array([[1, remainder, 0, 0]])]) * (
            pinned > inherited
        )
        records[key] = record.at[-1, settings.FOLLOWS].set(inherited).astype(jnp.float32)
        values[key] = Schedule(jnp.asarray(segments))(count)
    zeros = Counters.unpack(jnp.zeros(len(Counters._fields), jnp.int32))
    counters = zeros._replace(skipped=own["skipped",])
    groups = tuple(sorted({group for group, _ in records}, key=lambda g: (g != DEFAULT, g)))
    return Saved(where, count, leaves, counters, own["grad_norm",], {}, groups, records, values)


def _read_optax(where: Path, own: Flat, rule: type[Rule]) -> Saved:
    slots = {
        (rule.optax_fields.get(field, field), *path): x
        for (field, *path), x in own.items()
        if is_trainable(x) and field not in rule.optax_constants
    }
    leaves = {path: History(fields, {}) for path, fields in _fields_by_leaf(slots).items()}
    constants = {name: own[name,] for name in rule.optax_constants}
    return Saved(where, own.get(("count",)), leaves, extras=constants)


def _version(children: Mapping[Path, set[str]], where: Path) -> int | None:
    for field in "counters", "version":
        for key in children.get((*where, field), ()):
            if "count" in children[where] and (number := key.split("+")[0][1:]).isdecimal():
                return int(number)
    return None


def optax_nodes(tree: Any) -> dict[Path, type]:
    """The type of each node that has the fields of Optax's state for one of our rules."""
    shapes = {frozenset(rule.optax_state._fields) for rule in RULES.values()}

    def is_alike(node: Any) -> bool:
        return isinstance(node, tuple) and frozenset(getattr(node, "_fields", ())) in shapes

    nodes = paths.flatten(tree, is_alike).items()
    return {paths.canonical(path): type(node) for path, node in nodes if is_alike(node)}


@with_standard_promotion
def split(
    tree: Any,
    order: Collection[Path],
    rules: Iterable[type[Rule]],
    strangers: Collection[Path] = (),
) -> tuple[list[Saved], Flat]:
    """The optimizers in a state, and all of its other arrays.

    Args:
      tree: The state.
      order: The paths of the parameters, in their tree's order.
      rules: Those whose Optax states count as optimizers.
      strangers: Where a state that has lost its types is known to be some other optimizer's.
    """
    rest, types, found = flatten(tree), optax_nodes(tree), []
    children = children_of(rest)
    of_optax = {frozenset(rule.optax_state._fields): rule for rule in rules}

    for where in sorted(children, key=paths.sort_key):
        version, rule = _version(children, where), of_optax.get(frozenset(children[where]))
        kind = rule and rule.optax_state
        is_optax = (
            kind and types.get(where, None if names_only(where) in strangers else kind) is kind
        )
        if not (version or is_optax):
            continue
        own = {path: x for path, x in _below(rest, where).items() if path[:1] != ("members",)}
        if np.shape(own.get(("count",), 0)):
            raise ValueError(
                f"state is a batch of {np.shape(own['count',])} states, as from pmap or vmap. "
                "Convert one of them, or call convert_state under jax.vmap."
            )
        if not own:
            continue
        rest = {
            p: x for p, x in rest.items() if p[: len(where)] != where or p[len(where) :] not in own
        }
        if version == 1:
            found.append(_read_version_1(where, own, order))
        elif version == VERSION:
            found.append(_read_version_2(where, own))
        elif version:
            raise ValueError(
                f"The state is of format version {version}, and this release reads up to "
                f"{VERSION}. Upgrade optax_fused."
            )
        elif rule:
            found.append(_read_optax(where, own, rule))
    return found, rest
