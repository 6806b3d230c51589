"""Schedules as data: all have one shape, so one can replace another without recompiling.

A schedule is a function of the step count, which starts at 0 with the run.

>>> from optax_fused import schedules
>>> rate = schedules.piecewise(0.0, [("linear", 100, 1.0), ("cosine", 900, 0.0)])
>>> [round(float(rate(step)), 3) for step in (0, 50, 100, 550, 2000)]
[0.0, 0.5, 1.0, 0.5, 0.0]
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optax_fused._common.checks import (
    LARGEST,
    check_choice,
    check_scalar,
    is_traced,
    with_standard_promotion,
)

__all__ = [
    "KINDS",
    "MAX_SEGMENTS",
    "Schedule",
    "constant",
    "linear",
    "piecewise",
    "warmup_cosine",
    "warmup_stable_decay",
]

#: The shapes of a segment. A kind's position here is its number in saved states.
KINDS = ("constant", "linear", "cosine", "exponential", "inverse_sqrt")
MAX_SEGMENTS = 15


class Schedule(NamedTuple):
    """A piecewise schedule. Call it with a step count, like an Optax schedule.

    Attributes:
      segments: float32 rows of `(first step, kind, first value, last value)`. Constant
        rows at the final value pad them to `MAX_SEGMENTS + 1`.
    """

    segments: Any

    @with_standard_promotion
    def __call__(self, count: ArrayLike) -> Array:
        return jnp.sum(self.shares(count), -1)

    def shares(self, count: ArrayLike) -> Array:
        """For each segment, its value at `count` if that is within it, and else 0."""
        # Evaluating every segment makes a single short kernel.
        step = jnp.maximum(jnp.asarray(count, jnp.float32), 0)[..., None]
        start, kind, first, last = jnp.unstack(self.segments, axis=-1)
        end = jnp.concatenate([start[..., 1:], jnp.full_like(start[..., :1], LARGEST)], -1)

        progress = jnp.clip((step - start) / jnp.clip(end - start, 1, 2.0**32), 0, 1)
        # The sum of two shares keeps its precision at both ends of a segment.
        is_cosine = kind == KINDS.index("cosine")
        done, left = (
            jnp.where(is_cosine, jnp.sin(math.pi / 2 * share) ** 2, share)
            for share in (progress, 1 - progress)
        )
        is_power = kind >= KINDS.index("exponential")
        ratio = jnp.where(is_power, first, 1) / jnp.where(is_power, last, 1)
        power = jnp.where(
            kind == KINDS.index("exponential"), ratio**-done, lax.rsqrt(left + done * ratio**2)
        )
        value = jnp.where(is_power, first * power, left * first + done * last)
        value = jnp.where(kind == KINDS.index("constant"), last, value)
        return jnp.where((start <= step) & (step < end), value, 0)


def _check_steps(name: str, steps: ArrayLike) -> None:
    check_scalar(name, steps, "a number of steps, 0 or more", lambda x: 0 <= x < math.inf)


def _check_values(**values: ArrayLike) -> None:
    for name, value in values.items():
        check_scalar(name, value, "a finite number", math.isfinite)


def piecewise(
    init_value: ArrayLike, segments: Sequence[tuple[str, ArrayLike, ArrayLike]]
) -> Schedule:
    """Starts at `init_value`, follows the segments in turn, and then holds the last value.

    Args:
      init_value: The value at step 0.
      segments: Up to `MAX_SEGMENTS` of `(kind, steps, end_value)`. Each goes from the
        previous value to `end_value`, except `"constant"`, which is `end_value` from its
        first step on. `"exponential"` is linear in `log(value)`. `"inverse_sqrt"` is the
        curve `c / sqrt(step + d)` through both ends.
    """
    _check_values(init_value=init_value)
    if len(segments) > MAX_SEGMENTS:
        raise ValueError(
            f"segments has {len(segments)} entries, and a schedule holds {MAX_SEGMENTS}. "
            "Swap in the rest later with set_hyperparams, or pass a schedule function."
        )
    rows: list[tuple[Any, ...]] = []
    start: Any = 0
    value = init_value
    for number, segment in enumerate(segments):
        name = f"segments[{number}]"
        if not isinstance(segment, Sequence) or len(segment) != 3:
            raise ValueError(f"{name} is {segment!r}. Pass (kind, steps, end_value).")
        kind, steps, end_value = segment
        check_choice(f"kind in {name}", kind, KINDS)
        _check_steps(f"steps in {name}", steps)
        _check_values(**{f"end_value in {name}": end_value})
        if kind in ("exponential", "inverse_sqrt"):
            for end in (value, end_value):
                check_scalar(f"An end of the {kind} {name}", end, "more than 0", lambda x: x > 0)
        rows.append(
            (start, KINDS.index(kind), end_value if kind == "constant" else value, end_value)
        )
        start, value = start + steps, end_value
    rows.append((start, KINDS.index("constant"), value, value))

    # NumPy keeps concrete values concrete inside jit, where they can still be checked.
    xp: Any = jnp if is_traced(rows) else np
    table = xp.array([[xp.asarray(x, np.float32) for x in row] for row in rows])
    return Schedule(xp.pad(table, ((0, MAX_SEGMENTS + 1 - len(rows)), (0, 0)), mode="edge"))


def constant(value: ArrayLike) -> Schedule:
    """`value` at every step."""
    _check_values(value=value)
    return piecewise(value, [])


def linear(
    init_value: ArrayLike,
    end_value: ArrayLike,
    transition_steps: ArrayLike,
    transition_begin: ArrayLike = 0,
) -> Schedule:
    """`optax.linear_schedule`: holds until `transition_begin`, then moves in a straight line."""
    _check_values(init_value=init_value, end_value=end_value)
    _check_steps("transition_steps", transition_steps)
    _check_steps("transition_begin", transition_begin)
    # As in Optax, a transition of no steps never happens.
    moves: Any = transition_steps > 0  # type: ignore[operator]
    end_value = moves * end_value + (1 - moves) * init_value
    return piecewise(
        init_value,
        [("constant", transition_begin, init_value), ("linear", transition_steps, end_value)],
    )


def warmup_cosine(
    init_value: ArrayLike,
    peak_value: ArrayLike,
    warmup_steps: ArrayLike,
    decay_steps: ArrayLike,
    end_value: ArrayLike = 0.0,
) -> Schedule:
    """`optax.warmup_cosine_decay_schedule`. As there, `decay_steps` includes the warmup."""
    _check_steps("warmup_steps", warmup_steps)
    _check_steps("decay_steps", decay_steps)
    remaining = decay_steps - warmup_steps  # type: ignore[operator]
    wanted = "decay_steps above warmup_steps, as it includes them"
    check_scalar("decay_steps - warmup_steps", remaining, wanted, lambda x: x > 0)
    return warmup_stable_decay(
        init_value, peak_value, warmup_steps, 0, remaining, end_value, decay="cosine"
    )


def warmup_stable_decay(
    init_value: ArrayLike,
    peak_value: ArrayLike,
    warmup_steps: ArrayLike,
    stable_steps: ArrayLike,
    decay_steps: ArrayLike,
    end_value: ArrayLike = 0.0,
    decay: str = "linear",
) -> Schedule:
    """A linear warmup, a plateau and a decay of kind `decay`, each with its own length."""
    _check_values(init_value=init_value, peak_value=peak_value, end_value=end_value)
    _check_steps("warmup_steps", warmup_steps)
    _check_steps("stable_steps", stable_steps)
    _check_steps("decay_steps", decay_steps)
    check_choice("decay", decay, KINDS)
    return piecewise(
        init_value,
        [
            ("linear", warmup_steps, peak_value),
            ("constant", stable_steps, peak_value),
            (decay, decay_steps, end_value),
        ],
    )
