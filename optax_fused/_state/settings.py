"""Hyperparameters as the state holds them, and which value a step uses.

A group's *settings* are one array, under a key that lists its hyperparameters. Each has a
17 by 4 *record*: the segments of the schedule that `set_hyperparams` gave it, and a row of

- whether it is set at all;
- what float32 dropped from the number that was set;
- whether it follows a value that is set for the default group;
- the constructor's value for the next step, which is kept only to be read.

So zeros mean that the constructor decides. Each number is stored as three addends that
bfloat16 holds exactly: tools cast a state's floats, and integer bits have no derivative.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused import schedules
from optax_fused._common import paths
from optax_fused._common.checks import is_traced, with_standard_promotion
from optax_fused._formats.minifloat import from_bits, to_bits
from optax_fused._sharding import host
from optax_fused._state import hyperparams
from optax_fused._state.hyperparams import Value
from optax_fused._state.setup import DEFAULT, Setup
from optax_fused.schedules import MAX_SEGMENTS, Schedule

Settings = dict[str, dict[str, Array]]
#: A group and one of its hyperparameters.
Key = tuple[str, str]

IS_SET, REMAINDER, FOLLOWS, GIVEN = range(4)
_SHAPE = (MAX_SEGMENTS + 2, 4)
#: The part of a record that comes from the constructor.
_FROM_CONSTRUCTOR = np.zeros(_SHAPE, bool)
_FROM_CONSTRUCTOR[-1, FOLLOWS:] = True


class Given(NamedTuple):
    """The constructor's values, as vectors in the order of `keys`."""

    now: Any
    remainder: Any
    #: At the next count.
    then: Any


def names(settings: Settings) -> dict[str, list[str]]:
    """Each group's hyperparameters, the default group first."""
    groups = sorted(settings, key=lambda group: (group != DEFAULT, group))
    return {group: [*filter(None, next(iter(settings[group])).split("+"))] for group in groups}


def keys(settings: Settings) -> list[Key]:
    return [(group, name) for group, own in names(settings).items() for name in own]


def _arrays(settings: Settings) -> Iterator[tuple[str, str, Array]]:
    for group in names(settings):
        for key, array in settings[group].items():
            yield group, key, host.fetch(paths.unbox(array))


def records(settings: Settings) -> Array:
    """All records, along the third axis from the end, in the order of `keys`."""
    arrays = [array for _, key, array in _arrays(settings) if key != "+"]
    addends = jnp.concatenate(arrays, -4).astype(jnp.float32)
    return addends[..., 0] + addends[..., 1] + addends[..., 2]


def _split(x: Array) -> Array:
    high = lax.stop_gradient(from_bits(to_bits(x) & -(1 << 16)))
    middle = lax.stop_gradient(from_bits(to_bits(x - high) & -(1 << 16)))
    return jnp.stack([high, middle, x - high - middle], -1)


@jax.jit
def _rewrite(settings: Settings, where: np.ndarray, new: Array) -> Settings:
    """The settings, with the places `where` of all records taken from `new`."""
    result, start, addends = {}, 0, _split(jnp.asarray(new))
    for (group, key, array), own in zip(_arrays(settings), names(settings).values(), strict=True):
        part, start = slice(start, start + len(own)), start + len(own)
        if own:
            array = jnp.where(where[part, :, :, None], addends[..., part, :, :, :], array)
        result[group] = {key: array}
    return result


def blank(setup: Setup) -> Settings:
    """Settings in which nothing is set. Orbax refuses an empty array, hence one record."""
    return {
        group.name: {
            "+".join(group.hyperparams) or "+": np.zeros(  # type: ignore[dict-item]
                (max(len(group.hyperparams), 1), *_SHAPE, 3), np.float32
            )
        }
        for group in setup.groups
    }


def follows(setup: Setup) -> np.ndarray:
    return np.array([name in g.inherited for g in setup.groups for name in g.hyperparams])


def given(values: Mapping[str, Mapping[str, Value]], count: Array, then: Array) -> Given:
    """The constructor's values at step `count`, and at step `then`."""
    flat = [value for own in values.values() for value in own.values()]
    found = {}
    # Groups share their schedules, which are worth evaluating once.
    distinct = {id(x): (name, x) for own in values.values() for name, x in own.items()}
    for name, value in distinct.values():
        if isinstance(value, Schedule):
            first, second = jnp.unstack(value(jnp.stack([count, then])))
            found[id(value)] = (*hyperparams.two_floats(first), hyperparams.two_floats(second)[0])
            continue
        now, remainder = hyperparams.two_floats(hyperparams.at_step(name, value, count))
        later = hyperparams.ahead(value, then, now) if callable(value) else now
        found[id(value)] = now, remainder, later
    xp: Any = jnp if is_traced(found) else np
    return Given(*map(xp.stack, zip(*(found[id(value)] for value in flat), strict=True)))


def with_given(settings: Settings, setup: Setup, values: Array) -> Settings:
    """The settings, with the constructor's `values` for the next step."""
    column = np.arange(_SHAPE[1])
    xp: Any = jnp if is_traced(values) else np
    new = xp.where(
        column == GIVEN, xp.asarray(values)[:, None, None], follows(setup)[:, None, None]
    )
    where = np.broadcast_to(_FROM_CONSTRUCTOR, (len(values), *_SHAPE))
    return _rewrite(settings, where, new.astype(jnp.float32))


def record(value: Any) -> Any:
    """The record that sets a number or a `Schedule`, or for `None` sets nothing."""
    if value is None:
        return np.zeros(_SHAPE, np.float32)
    xp: Any = jnp if is_traced(value) else np
    remainder = np.float32(0)
    if not isinstance(value, Schedule):
        rounded, remainder = hyperparams.two_floats(value)
        value = Schedule(xp.where(schedules.constant(1.0).segments > 0, rounded, np.float32(0)))
    last = xp.stack([np.float32(1), remainder, np.float32(0), np.float32(0)])
    return xp.concatenate([value.segments, last[None]], dtype=np.float32)


def with_records(settings: Settings, changes: Mapping[Key, Any]) -> Settings:
    """The settings, with what these records set."""
    order = keys(settings)
    where = np.array([key in changes for key in order])[:, None, None] & ~_FROM_CONSTRUCTOR
    xp: Any = jnp if is_traced(changes) else np
    new = xp.stack([changes.get(key, record(None)) for key in order])
    return _rewrite(settings, where, new)


def leaders(order: Sequence[Key]) -> list[int]:
    """For each key, the position of the default group's, or its own if that has none."""
    return [order.index((DEFAULT, k[1]) if (DEFAULT, k[1]) in order else k) for k in order]


def resolve(
    settings: Settings, count: Array, following: Any, values: Array, remainders: Array
) -> tuple[Array, Array]:
    """The values of step `count` and their remainders: what is set, or else the given ones."""
    own, leader = records(settings), leaders(keys(settings))
    is_set = own[:, -1, IS_SET] > 0
    if leader != list(range(len(leader))):
        own = jnp.where((following & ~is_set)[:, None, None], own[np.array(leader)], own)
        is_set = own[:, -1, IS_SET] > 0
    # Both are sums over the segments, so that XLA finds them in one launch.
    is_first = np.arange(_SHAPE[0] - 1) == 0
    chosen = Schedule(own[:, :-1]).shares(count), own[:, -1, REMAINDER, None] * is_first
    terms = [
        jnp.where(is_set[:, None], x, jnp.where(is_first, fallback[:, None], 0))
        for x, fallback in zip(chosen, (values, remainders), strict=True)
    ]
    value, remainder = (jnp.sum(x, -1) for x in terms)
    return value, remainder


@jax.jit
def _next_values(settings: Settings, count: Array) -> list[Array]:
    if count.ndim:  # The states of `vmap` and `pmap` have leading axes.
        return jax.vmap(_next_values)(settings, count)  # type: ignore[no-any-return]
    last = records(settings)[:, -1]
    return list(resolve(settings, count, last[:, FOLLOWS] > 0, last[:, GIVEN], last[:, GIVEN])[0])


@with_standard_promotion
def next_values(settings: Settings, count: Array) -> dict[Key, Array]:
    """What the next step will use, if its constructor is that of the last."""
    plain = {group: {key: array} for group, key, array in _arrays(settings)}
    return dict(zip(keys(settings), _next_values(plain, count), strict=True))
