"""Hyperparameters as users give them: numbers, arrays, schedules and functions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from optax_fused._common.checks import (
    LARGEST,
    SIZE,
    Range,
    check_scalar,
    is_traced,
)
from optax_fused._rules import Rule
from optax_fused.schedules import Schedule

Value = ArrayLike | Schedule | Callable[[Array], ArrayLike]

#: The pipeline's own: those that each group has, and those that all groups share.
OF_A_GROUP = {"learning_rate": SIZE, "weight_decay": SIZE}
SHARED = {
    "learning_rate_scale": SIZE,
    "clip_norm": Range("a number above 0", lambda x: x > 0),
    "accumulate": Range("a whole number, 1 or more", lambda x: x >= 1 and x.is_integer()),
    "ema": Range("a number in [0, 1]", lambda x: 0 <= x <= 1, needs_float32=True),
}


def range_of(name: str, rule: type[Rule]) -> Range:
    return {**OF_A_GROUP, **SHARED, **rule.ranges}[name]


def is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, Schedule)


def check(name: str, value: Value, allowed: Range) -> None:
    """Raises for a value outside the hyperparameter's range."""
    if isinstance(value, Schedule):
        if not is_traced(value):
            for end in np.unique(np.asarray(value.segments)[:, 2:]):
                check_scalar(f"A value in the schedule for {name}", end, *allowed[:2])
    elif not is_function(value):
        dtype = getattr(value, "dtype", None)
        if allowed.needs_float32 and dtype in (jnp.bfloat16, jnp.float16):
            raise ValueError(
                f"{name} arrives as {dtype}, where 0.999 and 1e-8 are lost. "
                "Pass a float32; with optax.inject_hyperparams, add hyperparam_dtype=jnp.float32."
            )
        check_scalar(name, value, *allowed[:2])


def check_together(rule: type[Rule], values: Mapping[str, Any]) -> None:
    """Runs the rule's own check, if all that it looks at is known."""
    own = {name: values[name] for name in rule.checked}
    if own and not any(is_function(x) or is_traced(x) for x in own.values()):
        rule.check({n: x.segments[:, 2:].min() if callable(x) else x for n, x in own.items()})


def at_step(name: str, value: Value, count: Array) -> Any:
    if not callable(value):
        return value
    found = value(count)
    # As text, a NaN equals itself, and what is no number is left to `check`.
    if not is_traced(found) and str(found) != str(again := value(count)):
        raise ValueError(
            f"The function for {name} returns {found} and then {again} for the same step. It is "
            "called more than once a step, so make it depend on its argument alone."
        )
    return found


def ahead(function: Any, count: Array, otherwise: Any) -> Any:
    """A function's value for the next step, which is only reported.

    Optax never asks for the step after the last, so the function need have no value there.
    """
    try:
        value = two_floats(function(count))[0]
    except Exception:
        return otherwise
    if is_traced((value, otherwise)):
        return lax.stop_gradient(jnp.where(jnp.isfinite(value), value, otherwise))
    return value if np.isfinite(value) else otherwise


def two_floats(value: Any) -> tuple[Any, Any]:
    """A number as a float32, and what that drops. Without it, `1 - 0.999` is off by 1e-5.

    The parts of a traced float64 keep that dtype, and so its derivative keeps its digits.
    """
    if is_traced(value):
        value = jnp.minimum(value.astype(jnp.promote_types(value.dtype, jnp.float32)), LARGEST)
        # Not a cast, which XLA skips on a GPU when its result is widened again.
        rounded = lax.reduce_precision(value, 8, 23) if value.dtype == jnp.float64 else value
        return rounded, value - rounded
    value = LARGEST if float(value) == math.inf else float(value)
    return np.float32(value), np.float32(value - float(np.float32(value)))
