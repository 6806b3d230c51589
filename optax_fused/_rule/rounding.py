"""Updates of 16-bit parameters, which plain addition would round away."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays
from optax_fused._formats.minifloat import (
    EXPONENT_MASK,
    from_bits,
    power_of_two_bits,
    round_stochastically,
    to_bits,
)

MODES = ("stochastic", "nearest", "compensated")

#: The field of compensated parameters: an int16, in 65536ths of the parameter's spacing.
RESIDUAL = "residual"


def _binade(param: Array) -> Array:
    """The bits of the power of two that fixes the spacing of values around `param`."""
    least = power_of_two_bits(int(jnp.finfo(param.dtype).minexp))
    return jnp.maximum(to_bits(param) & EXPONENT_MASK, least)


def _units_per_binade(param: Array) -> float:
    return 2.0 ** (int(jnp.finfo(param.dtype).nmant) + 16)


def widen(param: Array, stored: Arrays, dtype: np.dtype) -> Array:
    """The parameter in the arithmetic's dtype, with its residual if it has one."""
    if RESIDUAL not in stored:
        return param.astype(dtype)
    fraction = stored[RESIDUAL].astype(jnp.int32).astype(dtype) * (1 / _units_per_binade(param))
    return param.astype(dtype) + fraction * from_bits(_binade(param))


def residual(param: Array, target: Array) -> Array:
    """What `widen` needs to get `target` back from `param`."""
    reciprocal = from_bits(2 * power_of_two_bits(0) - _binade(param))
    fraction = (target - param.astype(target.dtype)) * reciprocal
    units = lax.round(fraction * _units_per_binade(param), lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.clip(units, -32768, 32767).astype(jnp.int32).astype(jnp.int16)


def land(mode: str, param: Array, target: Array, noise: Array | None, dtype: np.dtype) -> Array:
    """The update, in `dtype`, that takes `param` to the rounded value of `target`."""
    if mode == "nearest":
        noise = None
    elif mode == "compensated":
        # Nearest by bits: XLA may skip a cast whose result is widened again.
        noise = jnp.full_like(target, np.uint32(2**31), jnp.uint32)
    return round_stochastically(target, param.dtype, noise).astype(dtype) - param.astype(dtype)


def add(param: Array, update: Array) -> Array:
    """`optax.apply_updates` for one leaf, so that both interfaces give the same bits."""
    return (param.astype(update.dtype) + update).astype(param.dtype)
