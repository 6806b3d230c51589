"""Fills one fresh optimizer state, ours or Optax's, from the leaves of saved ones."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._common import paths
from optax_fused._common.checks import FLOAT32, is_traced
from optax_fused._common.paths import Path
from optax_fused._interop import set_values
from optax_fused._interop.history import PIPELINE_FIELDS, History, encode
from optax_fused._interop.saved import Flat, Saved, flatten, is_true
from optax_fused._pipeline import noise
from optax_fused._sharding import host
from optax_fused._state import scales as leaf_scales
from optax_fused._state import settings
from optax_fused._state.init import InitNote
from optax_fused._state.setup import DEFAULT
from optax_fused._state.state import (
    NORMS,
    FusedState,
    PerLeaf,
    counters_of,
    stored,
    without_trees,
)


class Source(NamedTuple):
    """Where a new leaf's state comes from."""

    saved: Saved
    history: History


def overlap(old: Any, fresh: Any) -> Array:
    """`old` in the shape of `fresh`, which fills the rest."""
    if np.shape(old) == np.shape(fresh):
        return old  # type: ignore[no-any-return]
    part = tuple(slice(min(sizes)) for sizes in zip(np.shape(old), np.shape(fresh), strict=True))
    if is_traced((old, fresh)):
        return host.fetch(fresh).at[part].set(host.fetch(old)[part].astype(fresh.dtype))  # type: ignore[no-any-return]
    # On the host, as the two may be sharded in any way.
    result = np.array(fresh)
    result[part] = np.asarray(old)[part]
    return result  # type: ignore[return-value]


def _on_host(tree: Any) -> Any:
    """Small arrays, free to meet those of another mesh."""
    return tree if is_traced(tree) else jax.device_get(tree)


def _joined(parts: Sequence[Source], has_slots: bool, count: Array) -> History:
    """One leaf from its parts. If its slots are not among them, its clock starts afresh."""
    fields = {name: x for part in parts for name, x in part.history.fields.items()}
    first, last = parts[0].history, parts[-1].history
    sat_out = count if has_slots and not first.rule_name else first.sat_out
    return first._replace(fields=fields, sat_out=sat_out, missed=last.missed)


def _leaf(note: InitNote, path: Path, fresh: Any, history: History, key: Array) -> History:
    """The leaf's arrays and scales in its new format."""
    format_ = note.leaves[path].group.format
    fields = {n: x for n, x in history.fields.items() if n in PIPELINE_FIELDS and n in fresh}
    scales = history.scales
    if history.kind[1] == format_:
        fields |= {name: history.fields[name] for name in format_.fields(FLOAT32)}
        # Optax keeps the squares of complex parameters as complex numbers.
        fields = {n: x if jnp.iscomplexobj(fresh[n]) else x.real for n, x in fields.items()}
    elif history.rule_name:
        encoded, scales = encode(format_, history.slots(), key)
        fields |= {name: x.astype(fresh[name].dtype) for name, x in encoded.items()}
    own = {name: scales[name] for name in format_.scale_names if history.rule_name}
    return history._replace(fields={n: overlap(x, fresh[n]) for n, x in fields.items()}, scales=own)


def _given(note: InitNote, fresh: FusedState, count: Array) -> Any:
    """The constructor's values at `count`, for `get_hyperparams` to read before the next step."""
    options = note.options()
    if options is None or is_traced(options.values):
        return _on_host(settings.records(fresh.settings)[:, -1, settings.GIVEN])
    return settings.given(options.values, count, count).now


def write_ours(
    fresh: FusedState,
    note: InitNote,
    sources: Mapping[Path, Sequence[Source]],
    saved: Sequence[Saved],
    count: Any,
) -> Flat:
    """The arrays of the new state, by their paths within it."""
    held, setup, count = stored(fresh), note.setup, jnp.asarray(_on_host(count), jnp.int32)
    ids, counters = paths.ids(held), _on_host(counters_of(fresh))
    result: Flat = {}
    leaves = []
    origins: dict[str, list[Any]] = {group.name: [] for group in setup.groups}
    for path, own_id in ids.items():
        if (parts := sources.get(paths.canonical(path))) is None:
            # A new leaf has sat out the whole run so far.
            leaves.append(History({}, {}, sat_out=count))
            continue
        key = noise.fold(counters.seed, own_id)
        group = note.leaves[path].group
        history = _joined(parts, bool(group.rule.slots), count)
        leaves.append(_leaf(note, path, held[path], history, key))
        result |= {paths.canonical(("moments", n, *path)): x for n, x in leaves[-1].fields.items()}
        number = (
            history.group
            if history.group is None or is_traced(history.group)
            else int(history.group)
        )
        origins[group.name].append((parts[0].saved, number))

    small = _on_host(without_trees(fresh))
    if leaves:
        vector = np.array([*ids.values()], np.int32)
        sat_out, missed = (
            jnp.array(_on_host([getattr(leaf, name) for leaf in leaves]), jnp.int32)
            for name in ("sat_out", "missed")
        )
        scales = {
            name: jnp.array(_on_host([leaf.scales.get(name, 0.0) for leaf in leaves]), jnp.float32)
            for name in setup.scale_names
        }
        small = small._replace(
            per_leaf=jnp.stack(PerLeaf(*small.per_leaf)._replace(sat_out=sat_out, missed=missed)),
            scales=leaf_scales.write(small.scales, vector, scales),
        )
    if ours := [one for one in saved if one.counters is not None]:
        if any(is_true(one.counters.calls > 0) for one in ours) and len(ours) > 1:  # type: ignore[union-attr]
            raise ValueError(
                "state holds micro-batches in several optimizers, which tx would join. "
                "Convert right after a step."
            )
        counters = _on_host(ours[0].counters)._replace(seed=counters.seed)
        small = small._replace(grad_norm=ours[0].grad_norm)
        is_same_tree = ours[0].leaves.keys() == {*map(paths.canonical, ids)}
        extras = {name: x for one in reversed(ours) for name, x in one.extras.items()}
        if not is_same_tree:
            extras.pop(NORMS, None)
        found = _on_host(extras)
        small = small._replace(
            extras=paths.rebuild(
                small.extras, lambda path, x: overlap(found.get(paths.show(path), x), x)
            )
        )
    # A chain and its members are one optimizer.
    is_one = len(ours) == 1 and all(one is ours[0] or one.is_inside(ours[0]) for one in saved)
    records = _on_host(set_values.carry(setup, ours if is_one else saved, origins))
    small = small._replace(
        count=count,
        counters={setup.key: counters.pack()},
        settings=set_values.with_carried(setup, _given(note, fresh, count), records),
    )
    return result | flatten(small)


def _decay(saved: Saved, number: Any, name: str) -> Array:
    """A hyperparameter of the group with this number."""
    values = [saved.values.get((group, name), jnp.nan) for group in saved.groups]
    return jnp.array(_on_host(values))[number]  # type: ignore[no-any-return]


def write_optax(fresh: Saved, sources: Mapping[Path, Sequence[Source]], count: Any) -> Flat:
    """The same for an Optax state.

    It has one clock and one set of betas, so each leaf keeps its bias-corrected moments. Its
    betas are taken to be those of its leaves' group, or for several groups the default's.
    """
    count = _on_host(count)
    result: Flat = {} if fresh.count is None else {("count",): count}
    numbers = [source.history.group for (source,) in sources.values()]
    is_mixed = any(n is None or is_traced(n) or n != numbers[0] for n in numbers)
    for path, ((saved, history),) in sources.items():
        values, rule = history.slots(), history.kind[0]
        for name in fresh.extras.keys() & saved.extras.keys():
            if np.shape(saved.extras[name]) == np.shape(fresh.extras[name]):
                result[name,] = saved.extras[name]
        for slot in rule.debiased if rule and saved.groups else ():
            own = history.group
            betas = [_decay(saved, n, slot.decay) for n in range(len(saved.groups))]
            differ = is_true(jnp.nanmax(jnp.array(betas)) != jnp.nanmin(jnp.array(betas)))
            if own is None and differ and is_true(history.sat_out > 0):
                raise ValueError(
                    f"{paths.show(path)} sat out steps, and a state of version 1 does not tell its "
                    f"group's {slot.decay}. Convert it for the optimizer that saved it first."
                )
            old = _decay(saved, 0 if own is None else own, slot.decay)
            has_default = (DEFAULT, slot.decay) in saved.values
            new = _decay(saved, 0, slot.decay) if is_mixed and has_default else old
            clock = jnp.maximum(count - history.sat_out, 1)
            factor = (1 - new ** jnp.maximum(count, 1)) / (1 - old**clock)
            is_same = (history.sat_out == 0) & (old == new)
            values[slot.name] = values[slot.name] * _on_host(jnp.where(is_same, 1, factor))
        theirs = {ours: name for name, ours in rule.optax_fields.items()} if rule else {}
        for field, like in fresh.leaves[path].fields.items():
            result[theirs.get(field, field), *path] = overlap(values[field], like)
    return result
