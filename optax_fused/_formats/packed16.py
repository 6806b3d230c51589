"""Both moments in one 16-bit word, with no blocks and no scales.

    bit  15 ......... 7   6      5 ....... 0
         level            sign   steps

`level` is a minifloat for nu, with 7 bits of exponent and 2 of mantissa. Read with 3
bits of mantissa instead, the same bits are close to sqrt(nu). A 32nd of that is the
`origin`, and |mu| + origin lies `steps` places above the origin on that minifloat grid.
So mu is held relative to sqrt(nu), a ratio that Adam bounds, with no root or division.

AMSGrad adds a high half: 11 bits for the maximum, and 5 more bits of nu's mantissa,
since a running maximum would keep the peaks of nu's rounding noise.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import FAST_B2, Arrays, Format, Moments, Noise
from optax_fused._formats.minifloat import from_bits, power_of_two_bits, to_bits, top_bits

_LEAST_EXPONENT = -76
_NU_BASE = power_of_two_bits(_LEAST_EXPONENT)
_ORIGIN_BASE = power_of_two_bits(_LEAST_EXPONENT // 2 - 5)
_NU_TOP = 2**30 - 1
_LEVEL, _SIGN, _STEPS = 0xFF80, 0x40, 0x3F


def _origin(level: Array) -> Array:
    return (level << 13) + _ORIGIN_BASE


def _round_nu(nu: Array, dither: Array | int) -> Array:
    """The bits of `nu` above the window's floor, ready to be truncated."""
    return jnp.clip(to_bits(nu) - _NU_BASE + dither, 0, _NU_TOP)


class Packed16(Format):
    name = "packed16"
    gradient_limit = 1.75**0.5 * 2.0 ** ((_LEAST_EXPONENT + 127) / 2)
    nu_floor = 2.0**_LEAST_EXPONENT

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        if self.amsgrad:
            return {"packed32": np.dtype(np.uint32)}
        return {"packed16": np.dtype(np.uint16)}

    def columns(self, row: Arrays, old: Arrays, new: Arrays) -> dict[str, Array]:
        return {"nu_lean": jnp.where(row["b2"] > FAST_B2, 0, 3).astype(jnp.uint32)}

    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        word = stored["packed32" if self.amsgrad else "packed16"].astype(jnp.int32)
        level = word & _LEVEL
        origin = _origin(level)
        size = from_bits(origin + ((word & _STEPS) << 20)) - from_bits(origin)
        mu = from_bits(to_bits(size) | ((word & _SIGN) << 25))
        nu = (level << 14) + _NU_BASE
        if not self.amsgrad:
            return Moments(mu, from_bits(nu))
        nu_max = ((word >> 2) & (0x7FF << 19)) + _NU_BASE
        return Moments(mu, from_bits(nu + (word & (0x1F << 16))), from_bits(nu_max))

    def encode(self, moments: Moments, row: Arrays, noise: Noise) -> dict[str, Array]:
        assert noise.mu is not None and noise.nu is not None
        if self.amsgrad:
            dither = top_bits(noise.nu, 16)
        else:
            # Unbiased noise in nu lengthens the step. So a fast average leans upwards, by
            # 3/32 u(1 - u) for a uniform u, which is unbiased in log(nu) instead.
            u = noise.nu >> 24
            lean = u * (255 - u) * row["nu_lean"]
            dither = top_bits(noise.nu, 21) + lean.astype(jnp.int32)
        nu = _round_nu(moments.nu, dither)
        level = (nu >> 14) & _LEVEL
        origin = _origin(level)
        above = to_bits(jnp.abs(moments.mu) + from_bits(origin)) - origin
        steps = jnp.minimum((above + top_bits(noise.mu, 20)) >> 20, _STEPS)
        word = level | ((to_bits(moments.mu) >> 25) & _SIGN) | steps
        # Below the window, mu's rounding noise would be larger than the gradients.
        word = lax.select(level == 0, level, word)
        if moments.nu_max is None:
            return {"packed16": word.astype(jnp.uint16)}
        nu_max = _round_nu(moments.nu_max, 1 << 18) >> 19
        return {"packed32": (word | (nu & (0x1F << 16)) | (nu_max << 21)).astype(jnp.uint32)}
