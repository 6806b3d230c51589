"""Carries what `set_hyperparams` has set from saved optimizers to a new one."""

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax.numpy as jnp

from optax_fused._common.checks import is_traced
from optax_fused._interop.saved import Saved, is_true
from optax_fused._state import settings
from optax_fused._state.hyperparams import SHARED
from optax_fused._state.settings import FOLLOWS, IS_SET, Key
from optax_fused._state.setup import DEFAULT, Setup

#: For each new group, the saved optimizer and the group number of each of its leaves.
Origins = Mapping[str, Sequence[tuple[Saved, Any]]]


def set_keys(saved: Saved) -> list[Key]:
    return [key for key, record in saved.records.items() if is_true(record[-1, IS_SET] > 0)]


def refuse(key: Key, why: str) -> NoReturn:
    group, name = key
    raise ValueError(
        f"set_hyperparams has set {name} for the group {group!r}, but {why}. Hand it back "
        f"first, with set_hyperparams(state, {group!r}, {name}=None)."
    )


def _effective(saved: Saved, number: Any, name: str) -> tuple[Key, Any] | None:
    """The set record that decides a hyperparameter for a leaf in the group with this number."""
    named = [key for key in set_keys(saved) if key[1] == name]
    if not named:
        return None
    if name not in SHARED and (is_traced(number) or (number is None and len(saved.groups) > 1)):
        refuse(named[0], "which leaves are in that group is not known here")
    own = (DEFAULT if name in SHARED else saved.groups[int(number or 0)]), name
    follows = own in saved.records and is_true(saved.records[own][-1, FOLLOWS] > 0)
    key = (DEFAULT, name) if own not in named and follows else own
    return (key, saved.records[key]) if key in named else None


def _same(a: tuple[Key, Any] | None, b: tuple[Key, Any] | None) -> bool:
    if a is None or b is None:
        return a is b
    return not is_true(jnp.any(a[1][:-1] != b[1][:-1]))


def carry(setup: Setup, sources: Sequence[Saved], origins: Origins) -> dict[Key, Any]:
    """The records for the new optimizer: by the groups' names, or else by their leaves."""
    wanted = [(group.name, name) for group in setup.groups for name in group.hyperparams]
    if len(sources) == 1 and set(set_keys(sources[0])) <= set(wanted):
        return {key: record for key, record in sources[0].records.items() if key in wanted}

    result: dict[Key, Any] = {}
    everyone = [origin for own in origins.values() for origin in own]
    everyone = everyone or [(saved, 0) for saved in sources]
    for group in setup.groups:
        for name in {name for saved in sources for _, name in set_keys(saved)}:
            own = everyone if name in SHARED and group.name == DEFAULT else origins[group.name]
            found = [_effective(saved, number, name) for saved, number in dict.fromkeys(own)]
            chosen = next(filter(None, found), None)
            if name in SHARED and group.name != DEFAULT:
                continue
            if chosen is None:
                if found and name in group.inherited and (DEFAULT, name) in result:
                    refuse((DEFAULT, name), f"in tx the group {group.name!r} would follow it")
            elif name not in group.hyperparams:
                refuse(chosen[0], f"the group {group.name!r} of tx has no {name}")
            elif not all(_same(chosen, other) for other in found):
                refuse(chosen[0], f"not for all the leaves that are in {group.name!r} in tx")
            else:
                result[group.name, name] = chosen[1]
    return result


def with_carried(setup: Setup, given: Any, records: Mapping[Key, Any]) -> settings.Settings:
    return settings.with_records(settings.with_given(settings.blank(setup), setup, given), records)
