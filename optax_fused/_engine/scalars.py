"""The scalars of a step, worked out once, as *columns*: vectors over the leaves."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._common.arithmetic import safe_root
from optax_fused._common.indices import take
from optax_fused._engine.controls import Controls
from optax_fused._engine.plan import Plan
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.gradients import shrink
from optax_fused._state import settings
from optax_fused._state.hyperparams import SHARED
from optax_fused._state.setup import DEFAULT
from optax_fused._state.state import FusedState

_Kind = TypeVar("_Kind", bound=Hashable)


def hyperparams(plan: Plan, state: FusedState, given: settings.Given) -> tuple[Arrays, FusedState]:
    """This step's values: shared ones as scalars, the others as columns with complements.

    The state that is returned waits for the values, so XLA can then change it in place.
    """
    order, dtype = settings.keys(state.settings), plan.real_dtype
    following = settings.follows(plan.setup)
    found = settings.resolve(state.settings, state.count, following, given.now, given.remainder)
    found, count, held = lax.optimization_barrier((found, state.count, state.settings))
    state = state._replace(count=count, settings=held)
    values, remainders = (x.astype(dtype) for x in found)

    result, place = {}, {key: position for position, key in enumerate(order)}
    for name, anywhere in {name: position for (_, name), position in place.items()}.items():
        if name in SHARED:
            result[name] = values[place[DEFAULT, name]] + remainders[place[DEFAULT, name]]
            result[f"1-{name}"] = (1 - values[anywhere]) - remainders[anywhere]
            continue
        # A leaf whose rule lacks the hyperparameter never reads it.
        positions = [place.get((leaf.group.name, name), anywhere) for leaf in plan.leaves]
        value, remainder = take(values, positions), take(remainders, positions)
        result |= {name: value + remainder, f"1-{name}": (1 - value) - remainder}
    return result, state


def by_kind(kinds: Sequence[_Kind], columns_of: Callable[[_Kind], Arrays]) -> dict[str, Array]:
    """Columns in which each leaf has the entries of its own rule, or of its own format."""
    result: dict[str, Array] = {}
    for kind in dict.fromkeys(kinds):
        is_own = np.array([other == kind for other in kinds])
        for name, column in columns_of(kind).items():
            result[name] = jnp.where(is_own, column, result[name]) if name in result else column
    return result


def rate_and_decay(plan: Plan, values: Arrays, controls: Controls) -> dict[str, Array]:
    # `scale_by_adam` and `chain` have no rate, and pass on the sign that they get.
    size: Any = -values.get("learning_rate", -jnp.ones(len(plan.leaves), plan.real_dtype))
    for factor in values.get("learning_rate_scale"), controls.multipliers:
        size = size if factor is None else size * factor
    if "weight_decay" not in values:
        return {"step_size": size}
    decayed = True if controls.decayed is None else controls.decayed
    return {"step_size": size, "weight_decay": jnp.where(decayed, values["weight_decay"], 0)}


def norm_parts(squares: Array, shrunk_squares: Array) -> tuple[Array, Array]:
    """A norm as `root / first`, where `first` is what has shrunk a huge gradient, or 1."""
    dtype = squares.dtype
    overflowed = ~jnp.isfinite(squares)
    total = jnp.where(overflowed, shrunk_squares, squares)
    return safe_root(total), jnp.where(overflowed, shrink(dtype), 1).astype(dtype)


def clip_factors(root: Array, first: Array, unscale: Any, clip_norm: Array) -> dict[str, Array]:
    """The factors that unscale and clip. One factor for a huge gradient would underflow."""
    clips = lax.stop_gradient(root * unscale / first) > clip_norm
    factor = jnp.where(clips, clip_norm / jnp.where(clips, root, 1), unscale)
    return {"grad_shrink": jnp.where(clips, first, 1), "grad_factor": factor}
