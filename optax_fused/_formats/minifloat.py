"""Rounding of float32 values by their bits, in operations that every backend lowers."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

MANTISSA = 23
EXPONENT_MASK = 0x7F800000
SIGN_MASK = -(2**31)


def to_bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x.astype(jnp.float32), jnp.int32)


def from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def power_of_two_bits(exponent: int) -> int:
    return (exponent + 127) << MANTISSA


def clamp(x: Array, limit: float) -> Array:
    """Clips `x` to `limit` on both sides, and keeps a NaN, which `clip` may drop."""
    return lax.select(x == x, jnp.clip(x, -limit, limit), x)


def top_bits(noise: Array, count: int) -> Array:
    """The `count` best bits of uint32 `noise`, as int32."""
    return (noise >> (32 - count)).astype(jnp.int32)


def round_stochastically(x: Array, dtype: DTypeLike, noise: Array | None) -> Array:
    """Rounds float32 `x` to a neighbour in `dtype`, without bias if `noise` is uniform.

    Noise of zero truncates, and noise of 2**31 rounds to nearest. `None` is a plain
    cast, which, unlike the others, has a derivative.
    """
    if noise is None:
        return x.astype(dtype)
    x, info = x.astype(jnp.float32), jnp.finfo(dtype)
    dropped = MANTISSA - int(info.nmant)

    def dither(y: Array) -> Array:
        return from_bits((to_bits(y) + top_bits(noise, dropped)) & -(1 << dropped))

    if info.minexp == jnp.finfo(jnp.float32).minexp:
        rounded = dither(x)
    else:
        # Subnormals are as far apart as the lowest normal numbers: round them there.
        sign = to_bits(x) & SIGN_MASK
        lift = from_bits(sign | power_of_two_bits(int(info.minexp)))
        lift = lax.select(jnp.abs(x) < float(info.tiny), lift, jnp.zeros_like(x))
        rounded = dither(x + lift) - lift
    # A carry out of a NaN's mantissa would turn it into a zero.
    return lax.select(x == x, rounded, x).astype(dtype)
