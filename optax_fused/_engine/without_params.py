"""`update(grads, state)`: as in Optax, it works until something needs the parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_fused._common.checks import is_traced
from optax_fused._state import settings
from optax_fused._state.options import Options
from optax_fused._state.state import FusedState

_REMEDY = "Call update(grads, state, params) or step(tx, grads, state, params)."
_DECAYS = f"params is None, but weight decay needs the parameters. {_REMEDY}"


def check_params_are_optional(options: Options) -> None:
    """Raises if the constructor's arguments need the parameters."""
    setup = options.setup
    for name, is_on in ("ema", setup.average_dtype is not None), ("stats", setup.stats):
        if is_on:
            raise ValueError(f"params is None, but {name}= needs the parameters. {_REMEDY}")
    for values in options.values.values():
        decay = values.get("weight_decay", 0)
        if callable(decay) or (not is_traced(decay) and decay != 0):
            raise ValueError(_DECAYS)


def _refuse(decays: Any, count: Any) -> Any:
    if np.any(decays):
        raise ValueError(_DECAYS)
    return count


def check_no_decay(options: Options, state: FusedState) -> FusedState:
    """Raises if a weight decay is set in the state, or is traced, and is not zero.

    Under `jit` that shows only when the step runs, so the returned state waits for the check.
    """
    order = settings.keys(state.settings)
    places = [number for number, (_, name) in enumerate(order) if name == "weight_decay"]
    if not places:
        return state
    given = settings.given(options.values, state.count, state.count)
    values, _ = settings.resolve(
        state.settings, state.count, settings.follows(options.setup), given.now, given.remainder
    )
    decays = jnp.any(lax.stop_gradient(values)[np.array(places)] != 0)
    if not is_traced(decays):
        return state._replace(count=_refuse(decays, state.count))
    like = jax.ShapeDtypeStruct((), jnp.int32, manual_axis_type=jax.typeof(state.count).mat)
    refuse = functools.partial(jax.pure_callback, _refuse, like, vmap_method="broadcast_all")
    return state._replace(count=lax.cond(decays, refuse, lambda _, x: x, decays, state.count))
