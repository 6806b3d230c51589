"""The optimizer state. Its field names are the checkpoint format."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from optax_fused._state import paths
from optax_fused._state.paths import Path

VERSION = 1


class _Fields(NamedTuple):
    count: Array  # type: ignore[assignment]
    skipped: Array
    grad_norm: Array
    seed: Array
    clocks: Array
    scales: dict[str, Array]
    hyperparams: dict[str, dict[str, Array]]
    moments: dict[str, Any]
    version: dict[str, Array]


class AdamState(_Fields):
    """The state of `adamw`, `adam` and `scale_by_adam`.

    Attributes:
      count: Steps taken. Schedules follow it.
      skipped: Steps skipped by `skip_nonfinite` or `skip=`.
      grad_norm: The last step's global norm, with `clip_norm` or `skip_nonfinite`.
      seed: The seed of stochastic rounding.
      clocks: Steps taken by each leaf, in the tree's order. Bias correction follows them.
      scales: The formats' scalars, as vectors like `clocks`.
      hyperparams: For each group, each hyperparameter's schedule.
      moments: For each stored field, a tree like the parameters. A leaf that does not
        use the field holds `optax.MaskedNode()`.
      version: The layout's version, under a key that also lists the fields and the groups.
        Flax ignores spare keys when it restores, but not a missing one.
    """

    __slots__ = ()

    def __new__(cls, *values: Any, **named: Any) -> "AdamState":
        state = super().__new__(cls, *values, **named)
        # flax.serialization builds the state by keyword, and would drop spare leaves.
        if isinstance(named.get("clocks"), np.ndarray):
            stored(state)
        return state


def is_state(node: Any) -> bool:
    return isinstance(node, AdamState)


def stored(state: AdamState) -> dict[Path, dict[str, Array]]:
    """The arrays of each leaf that has moments, in the order of `clocks`."""
    leaves: dict[Path, dict[str, Array]] = {}
    for field, tree in state.moments.items():
        for path, array in paths.flatten(tree).items():
            fields = leaves.setdefault(path, {})
            if not paths.is_hole(array):
                fields[field] = array
    leaves = {path: fields for path, fields in leaves.items() if fields}
    if (clocks := unbox(state.clocks).shape[-1]) != vector_length(len(leaves)):
        raise ValueError(
            f"The state has clocks for {clocks} leaves but moments for {len(leaves)}: it was "
            "saved for other parameters. Restore it with the parameters it was saved for."
        )
    return leaves


def with_stored(state: AdamState, changed: Mapping[Path, Mapping[str, Array]]) -> AdamState:
    def tree(field: str) -> Any:
        return paths.rebuild(
            state.moments[field], lambda path, old: changed[path][field] if path in changed else old
        )

    return state._replace(moments={field: tree(field) for field in state.moments})


def vector_length(leaves: int) -> int:
    """Orbax refuses empty arrays, so a state with no leaves still has one clock."""
    return max(leaves, 1)


def unbox(node: Any) -> Array:
    """The array itself, where `nnx.Optimizer` has put it in a Variable."""
    (array,) = jax.tree.leaves(node)
    return array
