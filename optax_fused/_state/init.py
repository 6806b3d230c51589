"""A fresh state for given options and parameters."""

import dataclasses
import weakref
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_fused._common import paths, unstable
from optax_fused._common.checks import is_traced, is_trainable
from optax_fused._common.paths import Path
from optax_fused._pipeline.program import AVERAGE
from optax_fused._rules.matrices import Matrices
from optax_fused._sharding import host, placement
from optax_fused._sharding import layout as layouts
from optax_fused._state import hyperparams, scales, settings
from optax_fused._state.options import Options
from optax_fused._state.setup import Group, Setup
from optax_fused._state.state import (
    AVERAGING,
    CYCLE_WEIGHT,
    LEAVES,
    NORMS,
    ROWS,
    Counters,
    FusedState,
    PerLeaf,
    rows_key,
    vector_length,
)


class Placed(NamedTuple):
    """The static facts about one parameter."""

    group: Group
    shape: tuple[int, ...]
    dtype: np.dtype
    hint: placement.Hint
    layout: layouts.Layout
    matrices: Matrices | None


@dataclasses.dataclass(frozen=True, eq=False)
class InitNote:
    """What `init` leaves in a traced program, for those who cannot see the optimizer."""

    setup: Setup
    #: The frozen leaves too.
    leaves: dict[Path, Placed] = dataclasses.field(repr=False)
    #: Weak, as a program may be cached for longer than the tracers among the options live.
    options: "weakref.ref[Options]" = dataclasses.field(repr=False)

    @property
    def trained(self) -> dict[Path, Placed]:
        return {path: leaf for path, leaf in self.leaves.items() if not leaf.group.frozen}

    @property
    def listed(self) -> set[Path]:
        return {p for p, x in self.trained.items() if self.setup.is_listed(x.group, x.dtype)}


def trained_leaves(options: Options, params: Any) -> dict[Path, Any]:
    arrays = {path: leaf for path, leaf in paths.flatten(params).items() if is_trainable(leaf)}
    groups = options.groups_of(params, arrays)
    return {path: leaf for path, leaf in arrays.items() if not groups[path].frozen}


def is_offloaded(setup: Setup, hint: placement.Hint) -> bool:
    return setup.offload or host.is_asked(hint)


def seed_bits(seed: Any) -> Any:
    return seed.astype(jnp.int32) if is_traced(seed) else np.uint32(int(seed)).view(np.int32)


def _small_arrays(
    options: Options, groups: dict[Path, Group], matrices: dict[Path, Matrices]
) -> FusedState:
    setup, count = options.setup, jnp.zeros((), jnp.int32)
    for group in setup.groups:
        for name, value in options.values[group.name].items():
            if hyperparams.is_function(value):
                allowed = hyperparams.range_of(name, type(group.rule))
                hyperparams.check(name, hyperparams.at_step(name, value, count), allowed)
    given = settings.given(options.values, count, count)

    ids = paths.ids(groups)
    per_leaf = np.zeros((len(PerLeaf._fields), vector_length(len(ids))), np.int32)
    per_leaf[:2, : len(ids)] = [*ids.values()], [setup.groups.index(groups[path]) for path in ids]
    is_seed = np.array(Counters._fields) == "seed"
    extras: dict[str, Any] = {}
    if setup.stats:
        extras[NORMS] = np.zeros((3, per_leaf.shape[1]), np.float32)
    if setup.sum_dtype is not None:
        extras[CYCLE_WEIGHT] = np.zeros((), np.float32)
    if setup.average_dtype is not None:
        extras[AVERAGING] = np.array([1, 0], np.float32)
    if any(group.keeps_rows for group in setup.groups):
        shapes = {ids[p]: own.rows_shape for p, own in matrices.items() if groups[p].keeps_rows}
        rows = {rows_key(number): np.zeros(shape, np.float32) for number, shape in shapes.items()}
        extras[ROWS] = rows or np.zeros((), np.float32)
    return FusedState(
        count,
        jnp.zeros((), jnp.float32),
        {setup.key: jnp.where(is_seed, seed_bits(options.seed), np.int32(0))},
        settings.with_given(settings.blank(setup), setup, given.now),
        jnp.asarray(per_leaf),
        scales.fresh(setup.scale_names, np.array([*ids.values()], np.int32)),
        extras,
        {},
        (),
    )


def init(options: Options, params: Any) -> FusedState:
    """The state, apart from that of a chain's members."""
    setup = options.setup
    arrays = {path: leaf for path, leaf in paths.flatten(params).items() if is_trainable(leaf)}
    groups = options.groups_of(params, arrays)
    trained = {path: group for path, group in groups.items() if not group.frozen}
    hints = placement.hints(options.shardings, params, trained)
    matrices = options.matrices_of(params, trained)
    if options.mask is not None:
        options.mask_of(params, trained)
    if options.rate_multipliers is not None:
        paths.spread("rate_multipliers", options.rate_multipliers, params, trained)
    fields = {
        path: setup.leaf_fields(group, path, jnp.result_type(arrays[path]))
        for path, group in trained.items()
    }

    def fresh(field: str, path: Path, leaf: Any) -> Any:
        if field not in fields.get(path, ()):
            return optax.MaskedNode()
        make = placement.copy if field == AVERAGE else placement.zeros
        array = make(leaf, fields[path][field], hints[path])
        return host.store(array) if is_offloaded(setup, hints[path]) else array

    moments = {
        field: paths.rebuild(params, lambda path, leaf, field=field: fresh(field, path, leaf))  # type: ignore[misc]
        for field in setup.field_names
    }
    anchor = next(iter([*jax.tree.leaves(moments), *arrays.values()]), None)
    listed = {p: g for p, g in trained.items() if setup.is_listed(g, jnp.result_type(arrays[p]))}
    state = placement.beside(_small_arrays(options, listed, matrices), anchor)._replace(
        moments=moments
    )
    if setup.lists_leaves:
        state.extras[LEAVES] = paths.rebuild(
            params, lambda path, _: optax.MaskedNode() if path in trained else None, holes=True
        )

    if is_traced(state.count):
        leaves = {
            path: Placed(
                groups[path],
                np.shape(leaf),
                jnp.result_type(leaf),
                hints.get(path),
                layouts.find(leaf, hints.get(path), state.count),
                matrices.get(path),
            )
            for path, leaf in arrays.items()
        }
        unstable.leave_note(InitNote(setup, leaves, weakref.ref(options)))
    return state
