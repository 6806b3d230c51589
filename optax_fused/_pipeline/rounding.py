"""Updates of 16-bit parameters, which plain addition would round away."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.minifloat import EXPONENT_MASK, from_bits, power_of_two_bits, to_bits

MODES = ("stochastic", "nearest", "compensated")


def _binade(x: Array, dtype: np.dtype) -> Array:
    """The bits of the power of two that fixes the spacing of `dtype` around `x`."""
    bits, least = to_bits(x) & EXPONENT_MASK, int(jnp.finfo(dtype).minexp)
    if least == jnp.finfo(jnp.float32).minexp:
        return bits
    return jnp.maximum(bits, power_of_two_bits(least))


def _units_per_binade(dtype: np.dtype) -> float:
    """A residual is an int16, in 65536ths of the parameter's spacing."""
    return 2.0 ** (int(jnp.finfo(dtype).nmant) + 16)


def with_residual(param: Array, residual: Array, dtype: np.dtype) -> Array:
    """The master weight of `param`, a float32 that holds a value of `dtype`."""
    fraction = residual.astype(jnp.int32).astype(jnp.float32) * (1 / _units_per_binade(dtype))
    return param + fraction * from_bits(_binade(param, dtype))


def residual_of(param: Array, master: Array, dtype: np.dtype) -> Array:
    """What `with_residual` needs to get `master` back from `param`, as an int32."""
    reciprocal = from_bits(2 * power_of_two_bits(0) - _binade(param, dtype))
    fraction = (master - param) * reciprocal
    units = lax.round(fraction * _units_per_binade(dtype), lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.clip(units, -32768, 32767).astype(jnp.int32)


def leeway(near: Array, move: Array, param_dtype: np.dtype, update_dtype: np.dtype) -> Array:
    """How far an update may differ from `move`, and still take a parameter to the same value.

    That is half the spacing at `near`, less what the update's own rounding can add. It is
    below zero where there is no room.
    """
    param, update = jnp.finfo(param_dtype), jnp.finfo(update_dtype)
    half = from_bits(_binade(near, param_dtype)) * (float(param.eps) / 2 * (1 - 2**-6))
    if update.minexp > jnp.finfo(jnp.float32).minexp:
        half -= float(update.smallest_subnormal)
    return half - jnp.abs(move) * float(update.eps)
