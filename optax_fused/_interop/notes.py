"""Finds our optimizers inside a chain or a wrapper, by the notes that their `init` leaves."""

from collections.abc import Mapping
from typing import Any

from optax_fused._common import paths
from optax_fused._common.paths import Path
from optax_fused._common.unstable import Recording
from optax_fused._state.init import InitNote
from optax_fused._state.state import FusedState, stored


def init_notes(tx: Any, params: Any) -> list[InitNote]:
    """A note for each of our optimizers in `tx`. `params` may be abstract."""
    arrays = {path: x for path, x in paths.flatten(params).items() if hasattr(x, "dtype")}

    def init(*values: Any) -> list[Any]:
        traced = dict(zip(arrays, values, strict=True))
        tx.init(paths.rebuild(params, traced.get))
        return []

    return [n for n in Recording(init, *arrays.values()).notes() if isinstance(n, InitNote)]


def notes_of(tx: Any, params: Any, states: Mapping[Path, FusedState]) -> dict[Path, InitNote]:
    """The note of the optimizer that each of these states belongs to."""
    notes = init_notes(tx, params)
    result: dict[Path, InitNote] = {}
    for path, state in states.items():
        identity = set(state.counters), set(stored(state))
        fitting = [n for n in notes if ({n.setup.key}, n.listed) == identity]
        if not fitting:
            raise ValueError(
                f"The state at {paths.show(path)} is not one that tx.init(params) makes. "
                "Pass a tx, a state and parameters that belong together."
            )
        result[path] = next((n for n in fitting if n not in result.values()), fitting[0])
    return result
