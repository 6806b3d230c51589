"""The optimizer state. Its field names are the checkpoint format."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_fused._common import paths
from optax_fused._common.paths import Path
from optax_fused._sharding import host

#: The keys of `extras`.
LEAVES, NORMS = "trained_leaves", "leaf_norms"
CYCLE_WEIGHT = "cycle_weight"
#: Two numbers: 1 unless the state has been zeroed, and the last step's share in the average.
AVERAGING = "averaging"
#: By `rows_key`: what a leaf's rule keeps for each output of each of its matrices. With no such
#: leaf it is a number, as `optax.tree_map_params` needs a leaf there to find the real ones.
ROWS = "rows"


class _Fields(NamedTuple):
    count: Array  # type: ignore[assignment]
    grad_norm: Array
    counters: dict[str, Array]
    settings: dict[str, dict[str, Array]]
    per_leaf: Array
    scales: dict[str, Array]
    extras: dict[str, Any]
    moments: dict[str, Any]
    members: Any


class FusedState(_Fields):
    """The state of each of our optimizers. Zeroing it starts the optimizer afresh.

    Read it with `get_stats`, `get_hyperparams`, `get_moments` and `get_ema`.

    Attributes:
      count: Steps taken. Schedules and bias correction follow it.
      grad_norm: The last step's global norm, if it was measured.
      counters: A vector of the other counters, under a key that names the state's layout.
      settings: For each group, its hyperparameters.
      per_leaf: For each leaf, a number from its path, its group and the steps that it sat out.
      scales: The formats' scalars, as vectors over the leaves.
      extras: What `accumulate`, `ema`, `stats` and `normalize_rows` need beside.
      moments: For each stored field, a tree like the parameters. A leaf that does not
        use the field holds `optax.MaskedNode()`.
      members: For `chain`, the states of its members.
    """

    __slots__ = ()

    def __new__(cls, *values: Any, **named: Any) -> "FusedState":
        state = super().__new__(cls, *values, **named)
        # flax.serialization builds the state by keyword, and would drop spare leaves.
        if isinstance(named.get("per_leaf"), np.ndarray):
            stored(state)
        return state


class Counters(NamedTuple):
    """`FusedState.counters`: one int32 vector, as each buffer adds to a call's time."""

    skipped: Array
    #: The constructor's, for `step` to round with after an `update`.
    seed: Array
    #: Set by `step` for the length of one `update`, whose parameters it will finish itself.
    caller_rounds: Array
    #: Of the current cycle of accumulation: its calls, and those that were not dropped.
    calls: Array
    kept: Array
    dropped: Array
    stepped: Array

    @classmethod
    def unpack(cls, vector: Array) -> "Counters":
        return cls(*jnp.unstack(jnp.asarray(vector), axis=-1))

    def pack(self) -> Array:
        return jnp.stack(jnp.broadcast_arrays(*(jnp.asarray(x, jnp.int32) for x in self)), -1)


class PerLeaf(NamedTuple):
    """The rows of `FusedState.per_leaf`, which is in the order of `paths.ids`."""

    id: Any
    #: The number of its group, in the order of `Setup.groups`.
    group: Any
    #: The steps that it was left out of. Its own clock is `count` less these.
    sat_out: Any
    #: The same for the kept micro-batches of the current cycle.
    missed: Any


def rows_key(leaf_id: int) -> str:
    return f"leaf_{leaf_id}"


def rows_of(state: FusedState) -> dict[str, Array]:
    rows = state.extras.get(ROWS)
    return {name: paths.unbox(x) for name, x in rows.items()} if isinstance(rows, Mapping) else {}


def is_state(node: Any) -> bool:
    return isinstance(node, FusedState)


def counters_of(state: FusedState) -> Counters:
    (vector,) = state.counters.values()
    return Counters.unpack(host.fetch(paths.unbox(vector)))


def with_counters(state: FusedState, counters: Counters) -> FusedState:
    packed = {key: counters.pack() for key in state.counters}
    return state._replace(counters=host.store_like(packed, state.counters))


def absences(per_leaf: Array, ids: np.ndarray, count: Array) -> tuple[Array, Array]:
    """`sat_out` and `missed`. What a tool has merged in from another tree counts as zero."""
    rows = PerLeaf(*jnp.unstack(per_leaf[:, : len(ids)]))
    sat_out, missed = (jnp.where(rows.id == ids, x, 0) for x in (rows.sat_out, rows.missed))
    return jnp.minimum(sat_out, count), missed


def stored(state: FusedState) -> dict[Path, dict[str, Array]]:
    """The arrays of each leaf that has any, or that `stats` lists."""
    listed = paths.flatten(state.extras.get(LEAVES))
    leaves: dict[Path, dict[str, Array]] = {
        path: {} for path, mark in listed.items() if isinstance(mark, optax.MaskedNode)
    }
    for field, tree in state.moments.items():
        for path, array in paths.flatten(tree).items():
            if not paths.is_hole(array):
                leaves.setdefault(path, {})[field] = array
    if (known := paths.unbox(state.per_leaf).shape[-1]) != vector_length(len(leaves)):
        raise ValueError(
            f"The state was made for {known} leaves, but has moments for {len(leaves)}: it was "
            "saved for other parameters or groups. Restore it without a target, and pass that to "
            "optax_fused.convert_state, with partial=True if the tree has changed."
        )
    return leaves


def with_stored(state: FusedState, changed: Mapping[Path, Mapping[str, Array]]) -> FusedState:
    def tree(field: str) -> Any:
        return paths.rebuild(
            state.moments[field], lambda path, old: changed.get(path, {}).get(field, old)
        )

    return state._replace(moments={field: tree(field) for field in state.moments})


def without_trees(state: FusedState) -> FusedState:
    """Only the small arrays."""
    extras = {name: x for name, x in state.extras.items() if name != LEAVES}
    return state._replace(extras=extras, moments={}, members=())


def with_trees(small: FusedState, state: FusedState) -> FusedState:
    """Undoes `without_trees`."""
    extras = state.extras | small.extras
    return small._replace(extras=extras, moments=state.moments, members=state.members)


def find_states(tree: Any) -> dict[Path, FusedState]:
    """Our outermost states in any tree."""
    found = jax.tree.leaves_with_path(tree, is_leaf=is_state)
    return {paths.plain(keys): node for keys, node in found if is_state(node)}


def map_states(function: Callable[[FusedState], FusedState], tree: Any) -> Any:
    return jax.tree.map(lambda x: function(x) if is_state(x) else x, tree, is_leaf=is_state)


def vector_length(leaves: int) -> int:
    """Orbax refuses empty arrays, so a state with no leaves still has one entry."""
    return max(leaves, 1)
