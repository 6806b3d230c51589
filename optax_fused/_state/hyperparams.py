"""Hyperparameters as the state holds them.

Each is one float32 array, its *record*: a schedule's segments, then a last row of
`(pinned, inherited, remainder, 0)`.

- `pinned`: `set_hyperparams` chose the value, so the constructor's no longer counts.
- `inherited`: the group has no value of its own, and follows the default group.
- `remainder`: what float32 drops from a number. Without it `1 - 0.999` is off by 1e-5.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_fused import schedules
from optax_fused._state.checks import check_scalar, is_traced
from optax_fused.schedules import Schedule

Value = ArrayLike | Schedule | Callable[[Array], ArrayLike]

_PINNED, _INHERITED, _REMAINDER = range(3)
_LARGEST = float(np.finfo(np.float32).max)
_BETA = ("a number in [0, 1)", lambda x: 0 <= x < 1)
_SIZE = ("a finite number, 0 or more", lambda x: 0 <= x <= _LARGEST)
_RANGES = {"b1": _BETA, "b2": _BETA, "clip_norm": ("a number above 0", lambda x: x > 0)}


def is_function(value: Value) -> bool:
    return callable(value) and not isinstance(value, Schedule)


def at_step(value: Any, count: Array) -> Any:
    """A function's result at step `count`, or any other value as it is."""
    return value(count) if is_function(value) else value


def is_live(value: Value) -> bool:
    """Whether the constructor's value is read at every step, and not just by `init`.

    JAX arrays are, since `optax.inject_hyperparams` builds the optimizer anew each step.
    """
    return is_function(value) or isinstance(value, jax.Array) or is_traced(value)


def check(name: str, value: Value) -> None:
    """Raises for a value outside the hyperparameter's range."""
    wanted, holds = _RANGES.get(name, _SIZE)
    if isinstance(value, Schedule):
        if not is_traced(value):
            for end in np.unique(np.asarray(value.segments)[:, 2:]):
                check_scalar(f"A value in the schedule for {name}", end, wanted, holds)
    elif not is_function(value):
        if name in ("b1", "b2", "eps") and getattr(value, "dtype", None) in (
            jnp.bfloat16,
            jnp.float16,
        ):
            raise ValueError(
                f"{name} arrives as {value.dtype}, where 0.999 and 1e-8 are lost. "  # type: ignore[union-attr]
                "Pass a float32; with optax.inject_hyperparams, add hyperparam_dtype=jnp.float32."
            )
        check_scalar(name, value, wanted, holds)


def check_denominator(eps: Any, eps_root: Any) -> None:
    if any(is_function(x) or is_traced(x) for x in (eps, eps_root)):
        return
    eps, eps_root = (x.segments[:, 2:].min() if callable(x) else x for x in (eps, eps_root))
    if np.any(np.maximum(eps, eps_root) < np.finfo(np.float32).tiny):
        raise ValueError(
            f"eps={eps} and eps_root={eps_root} are both zero in float32, so a gradient of "
            "zero would give NaN. Make one of them positive, such as eps=1e-8."
        )


def record(value: Any, *, pinned: bool = False, inherited: Any = False) -> Any:
    """The record of a number or a `Schedule`."""
    xp: Any = jnp if is_traced((value, inherited)) else np
    remainder = 0.0
    if not isinstance(value, Schedule):
        if not is_traced(value):
            value = float(value) if float(value) != math.inf else _LARGEST
        rounded = xp.asarray(value, np.float32)
        remainder = value - rounded.astype(jnp.result_type(value) if is_traced(value) else float)
        # Not `schedules.constant`, which would refuse what a function returns in mid-run.
        is_value = schedules.constant(1.0).segments > 0
        value = Schedule(xp.where(is_value, rounded, np.float32(0)))
    flags = xp.array([xp.asarray(x, np.float32) for x in (pinned, inherited, remainder, 0)])
    return xp.concatenate([value.segments, flags[None]])


def refresh(stored: Array, value: Value, count: Array) -> Array:
    """`stored`, brought up to date with the constructor's argument."""
    if not is_live(value):
        return stored
    flags = stored[-1]
    current = record(at_step(value, count), inherited=flags[_INHERITED])
    return jnp.where(flags[_PINNED] > 0, stored, current)


def replace(stored: Array, value: Value, *, inherited: bool) -> Array:
    """`stored`, pinned to `value`. With `inherited`, only if it follows the default."""
    applies = (stored[..., -1:, _INHERITED, None] > 0) | (not inherited)
    return jnp.where(applies, record(value, pinned=True, inherited=inherited), stored)


def keep_pinned(old: Array, new: Array) -> Array:
    """`old` if `set_hyperparams` chose it for its own group, or else `new`."""
    return jnp.where(old[-1, _PINNED] > old[-1, _INHERITED], old, new)


def follow(default: Array, own: Array) -> Array:
    """`own`, or the default group's record if that is pinned and `own` inherits it."""
    applies = (default[-1, _PINNED] > 0) & (own[-1, _INHERITED] > 0)
    return jnp.where(applies, default.at[-1, _INHERITED].set(1), own)


def evaluate(records: Sequence[Array], count: Array) -> tuple[Array, Array]:
    """The values at step `count` and their remainders, with a last axis over `records`."""
    stacked = jnp.stack(records, axis=-3)
    return Schedule(stacked[..., :-1, :])(count[..., None]), stacked[..., -1, _REMAINDER]
