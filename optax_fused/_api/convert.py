"""Moving a state between formats, and to and from Optax."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_fused._api.moments import History, format_of, is_adam, read_all
from optax_fused._backends.base import block_index, strides_of, wrap
from optax_fused._engine.layout import reshard_like
from optax_fused._engine.optimizer import Observer, Optimizer, observed_by
from optax_fused._formats import Format
from optax_fused._formats.base import Arrays, Moments
from optax_fused._rule import noise
from optax_fused._rule.rounding import RESIDUAL
from optax_fused._state import hyperparams, paths
from optax_fused._state.init import is_trainable
from optax_fused._state.options import DEFAULT
from optax_fused._state.paths import Path
from optax_fused._state.state import AdamState, is_state, stored, unbox, with_stored

_COUNTERS = ("ScaleByScheduleState", "WeightDecaySchedule")


@functools.partial(jax.jit, static_argnums=0)
def _encode(
    format_: Format, moments: Moments, like: Arrays, seed: Array, number: int
) -> tuple[Arrays, Arrays]:
    if (limit := format_.gradient_limit) is not None:
        # Moments past the format's range shrink together, which keeps the step's size.
        mu, *squares = moments
        mu *= limit / jnp.maximum(jnp.sqrt(moments.nu), limit)
        moments = Moments(mu, *jax.tree.map(lambda x: jnp.minimum(x, limit**2), squares))
    scales = format_.fit_scales(moments)
    row = format_.columns(scales, scales)
    row |= noise.columns(seed, jnp.asarray(number), jnp.asarray(-1))
    index = block_index(moments.mu, map(wrap, strides_of(moments.mu.shape)), 0)
    fields = format_.encode(moments, row, noise.draw(row, index))
    return {n: reshard_like(x.astype(like[n].dtype), like[n]) for n, x in fields.items()}, scales


def _place(value: Array, like: Any) -> Array:
    """`value` with the dtype and the devices of `like`, in a buffer of its own."""
    value = jnp.array(value, dtype=like.dtype)
    if isinstance(like, jax.core.Tracer) or isinstance(value, jax.core.Tracer):
        return reshard_like(value, like)
    return jax.device_put(value, like.sharding) if like.committed else value


def _write_optax(fresh: Any, leaves: Mapping[Path, History], count: Array) -> Any:
    def moment(which: int, path: Path, zeros: Array) -> Array:
        if path not in leaves:
            return zeros
        moments, clock, _, betas = leaves[path]
        value = (moments.mu, moments.nu)[which]
        if betas is not None:
            # Optax has one clock for all leaves, so keep the bias-corrected value.
            ours, theirs = (1 - betas[which] ** jnp.maximum(t, 1) for t in (clock, count))
            value = jnp.where(clock == count, value, value * (theirs / ours))
        return _place(value, zeros)

    mu, nu = (paths.rebuild(t, functools.partial(moment, i)) for i, t in enumerate(fresh[1:]))
    return optax.ScaleByAdamState(_place(count, fresh.count), mu, nu)


def _carry_pinned(old: Mapping[str, Arrays], new: Mapping[str, Arrays]) -> dict[str, Any]:
    """The `new` hyperparameters, after the calls of `set_hyperparams` that made `old`."""

    def carry(group: str, name: str) -> Array:
        record = new[group][name]
        if group != DEFAULT:
            record = hyperparams.follow(carry(DEFAULT, name), record)
        if name in old.get(group, {}):
            record = hyperparams.keep_pinned(unbox(old[group][name]), record)
        return record

    return {group: {name: carry(group, name) for name in new[group]} for group in new}


class _Owners(Observer):
    """The optimizer that made each fresh state, by the identity of its count."""

    def __init__(self) -> None:
        self.of: dict[int, Optimizer] = {}

    def on_init(self, optimizer: Optimizer, params: Any, state: AdamState) -> None:
        self.of[id(state.count)] = optimizer


def _write(
    fresh: AdamState, optimizer: Optimizer | None, leaves: Mapping[Path, History], source: Any
) -> AdamState:
    changed, clocks = {}, []
    scales: dict[str, list[Array]] = {name: [] for name in fresh.scales}
    for number, (path, zeros) in enumerate(stored(fresh).items()):
        (mu, nu, nu_max), clock, residual, _ = leaves[path]
        format_ = format_of(zeros)
        moments = Moments(mu, nu, (nu if nu_max is None else nu_max) if format_.amsgrad else None)
        fields, own_scales = _encode(format_, moments, zeros, fresh.seed, number)
        fields = {**zeros, **({} if residual is None else {RESIDUAL: residual}), **fields}
        changed[path] = {name: _place(fields[name], like) for name, like in zeros.items()}
        clocks.append(clock)
        for name, values in scales.items():
            values.append(own_scales.get(name, jnp.zeros(())))

    small = fresh._replace(moments={}, count=unbox(source.count))
    if clocks:
        stacked = {name: jnp.stack(values) for name, values in scales.items()}
        small = small._replace(clocks=jnp.stack(clocks), scales=stacked)
    if is_state(source):
        small = small._replace(
            skipped=unbox(source.skipped),
            grad_norm=unbox(source.grad_norm),
            hyperparams=_carry_pinned(source.hyperparams, fresh.hyperparams),
        )
    if optimizer is not None:
        small = optimizer.refresh(small)
    small = jax.tree.map(_place, small, fresh._replace(moments={}))
    return with_stored(small._replace(moments=fresh.moments), changed)


def _is_part(node: Any) -> bool:
    """Whether the node belongs to an Adam: its moments, or the counter of its schedule."""
    return is_adam(node) or type(node).__name__ in _COUNTERS


def _names(path: Path) -> Path:
    """The path without positions, which change when a chain gains or loses a member."""
    return tuple(key for key in path if not isinstance(key, int))


def convert_state(state: Any, tx: optax.GradientTransformation, params: Any) -> Any:
    """Turns the state of `optax.adamw`, or ours in any format, into the state of `tx`.

    `tx` may be ours or Optax's, alone or in chains and wrappers. The moments, the counts
    and the wrappers' own states carry over. Hyperparameters are those of `tx`, except
    ones that `set_hyperparams` has set.
    """
    nodes = paths.flatten(state, _is_part)
    sources = [node for node in nodes.values() if is_adam(node)]
    if not sources:
        raise ValueError(
            f"state, a {type(state).__name__}, holds no Adam moments. Pass the state of "
            "optax.adamw or optax_fused.adamw; restore a checkpoint into that structure first."
        )
    count = unbox(sources[0].count)
    if np.shape(count):
        raise ValueError(
            f"state is a batch of {np.shape(count)} states, as from pmap or vmap. "
            "Convert one of them, or call convert_state under jax.vmap."
        )
    owners = _Owners()
    with observed_by(owners):
        leaves, fresh = read_all(sources), tx.init(params)
    wanted: dict[Path, tuple[int, ...]] = {}
    for node in filter(is_adam, jax.tree.leaves(fresh, is_leaf=_is_part)):
        arrays = stored(node) if is_state(node) else paths.flatten(node.mu)
        firsts = {path: jax.tree.leaves(x) for path, x in arrays.items()}
        wanted |= {
            p: x[0].shape for p, x in firsts.items() if x and (is_state(node) or is_trainable(x[0]))
        }
    for path in sorted(wanted.keys() | leaves.keys(), key=paths.show):
        found = leaves[path].moments.mu.shape if path in leaves else "no moments"
        if found != wanted.get(path):
            raise ValueError(
                f"At {paths.show(path)}, state has {found} and tx needs "
                f"{wanted.get(path, 'no moments')}. Pass the parameters that state was made "
                "for, and a tx with an Adam for the same leaves."
            )

    others: dict[Path, collections.deque[Any]] = collections.defaultdict(collections.deque)
    for path, node in nodes.items():
        if not _is_part(node):
            others[_names(path)].append(node)

    def convert(keys: Any, node: Any) -> Any:
        path = paths.plain(keys)
        if is_state(node):
            source = nodes[path] if is_adam(nodes.get(path)) else sources[0]
            return _write(node, owners.of.get(id(node.count)), leaves, source)
        if is_adam(node):
            return _write_optax(node, leaves, count)
        if _is_part(node):
            return jax.tree.map(lambda like: _place(count, like), node)
        queue = others[_names(path)]
        if queue and np.shape(queue[0]) == np.shape(node):
            return _place(queue.popleft(), jnp.asarray(node))
        return node

    result = jax.tree.map_with_path(convert, fresh, is_leaf=_is_part)
    if lost := [paths.show(names) for names, queue in others.items() if queue]:
        raise ValueError(
            f"The state of tx has no place for {', '.join(lost)}. Give tx the same wrappers, "
            "or pass only the part to keep, such as a TrainState's opt_state."
        )
    return result
