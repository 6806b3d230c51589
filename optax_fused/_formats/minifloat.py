"""Rounding of float32 values by their bits, in operations that every backend lowers."""

from collections.abc import Callable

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


def _round_bits(
    x: Array, dtype: DTypeLike, addend: Callable[[Array, int], Array], signed: bool
) -> Array:
    """Adds `addend(bits, dropped)` to the bits of `x`, and drops those that `dtype` lacks."""
    x, info = x.astype(jnp.float32), jnp.finfo(dtype)
    dropped = MANTISSA - int(info.nmant)

    def cut(y: Array) -> Array:
        return from_bits((to_bits(y) + addend(to_bits(y), dropped)) & -(1 << dropped))

    if info.minexp == jnp.finfo(jnp.float32).minexp:
        return cut(x)
    # Subnormals are as far apart as the lowest normal numbers: round them there.
    lift = jnp.full_like(x, float(info.tiny))
    if signed:
        lift = from_bits(to_bits(x) & SIGN_MASK | power_of_two_bits(int(info.minexp)))
    lift = lax.select(jnp.abs(x) < float(info.tiny), lift, jnp.zeros_like(x))
    return cut(x + lift) - lift


def dither(x: Array, dtype: DTypeLike, noise: Array, *, signed: bool = True) -> Array:
    """`round_stochastically` for an `x` that is within the range of `dtype`."""
    return _round_bits(x, dtype, lambda _, dropped: top_bits(noise, dropped), signed)


def _in_range(x: Array, dtype: DTypeLike) -> Array:
    return jnp.abs(x) <= float(jnp.finfo(dtype).max)


def round_stochastically(x: Array, dtype: DTypeLike, noise: Array | None) -> Array:
    """A float32 neighbour of `x` that `dtype` holds, without bias if `noise` is uniform.

    Noise of zero truncates. With no noise, and for a NaN or past the largest value, `x` is
    left as it is, for a cast to round.
    """
    x = x.astype(jnp.float32)
    return x if noise is None else lax.select(_in_range(x, dtype), dither(x, dtype, noise), x)


def round_to_nearest(x: Array, dtype: DTypeLike) -> Array:
    """A cast to 16 bits and back, which no compiler can skip and which needs no such dtype.

    A NaN, or a value past the largest, is left as it is.
    """

    def half(bits: Array, dropped: int) -> Array:
        return ((bits >> dropped) & 1) + ((1 << (dropped - 1)) - 1)

    x = x.astype(jnp.float32)
    rounded = _round_bits(x, dtype, half, signed=True)
    return lax.select(_in_range(x, dtype), rounded, x)


#: How far the exponent's bias in float32 is above that in float16.
_REBIAS = (127 - 15) << MANTISSA


def from_float16_bits(bits: Array) -> Array:
    """The float32 value of a uint16 that holds a float16."""
    bits = bits.astype(jnp.int32)
    size = bits & 0x7FFF
    normal = from_bits(
        lax.select(size < 0x7C00, (size << 13) + _REBIAS, size << 13 | EXPONENT_MASK)
    )
    value = lax.select(size < 0x400, size.astype(jnp.float32) * 2.0**-24, normal)
    return from_bits(to_bits(value) | (bits << 16) & SIGN_MASK)


def to_float16_bits(x: Array) -> Array:
    """The uint16 that holds the float16 nearest to `x`."""
    # Up to half a spacing past the largest value still rounds to it.
    size = jnp.abs(x.astype(jnp.float32))
    size = lax.select(size < 65520, round_to_nearest(jnp.minimum(size, 65504), jnp.float16), size)
    bits = lax.select(
        size < 2.0**-14, (size * 2.0**24).astype(jnp.int32), (to_bits(size) - _REBIAS) >> 13
    )
    special = jnp.where(x == x, 0x7C00, 0x7E00).astype(jnp.int32)
    bits = lax.select(_in_range(size, jnp.float16), bits, special)
    return (bits | (to_bits(x) >> 16) & 0x8000).astype(jnp.uint16)
