"""Both moments in one 16-bit word, with no blocks and no scales.

    bit  15     14 ......... 6   5 ....... 0
         sign   level            steps

`level` is a minifloat for nu, with 7 bits of exponent and 2 of mantissa. Read with 3
bits of mantissa instead, the same bits are close to sqrt(nu). A 32nd of that is the
`origin`, and |mu| + origin lies `steps` places above the origin on that minifloat grid.
So mu is held relative to sqrt(nu), a ratio that Adam bounds, with no root or division.

With AMSGrad this is the high half of a 32-bit word. The low half has 5 more bits of nu's
mantissa, since a maximum would keep the peaks of nu's rounding noise, and 11 of nu_max.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import FAST_B2, Arrays, Format, Moments, Noise
from optax_fused._formats.minifloat import (
    SIGN_MASK,
    from_bits,
    power_of_two_bits,
    to_bits,
    top_bits,
)

_LEAST_EXPONENT = -76
_NU_BASE = power_of_two_bits(_LEAST_EXPONENT)
_ORIGIN_BASE = power_of_two_bits(_LEAST_EXPONENT // 2 - 5)
# Masks in the 32-bit word. The sign is in float32's place there.
_LEVEL, _STEPS, _FINE, _NU_MAX = 0x1FF << 22, 0x3F << 16, 0x1F << 11, 0x7FF


class Packed16(Format):
    name = "packed16"
    gradient_limit = 6e7
    nu_floor = 2.0**_LEAST_EXPONENT

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        if self.amsgrad:
            return {"packed32": np.dtype(np.uint32)}
        return {"packed16": np.dtype(np.uint16)}

    def columns(self, row: Arrays, old: Arrays, new: Arrays) -> dict[str, Array]:
        return {"nu_lean": jnp.where(row["b2"] > FAST_B2, 0, 3).astype(jnp.uint32)}

    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        if self.amsgrad:
            word = stored["packed32"].astype(jnp.int32)
        else:
            word = stored["packed16"].astype(jnp.int32) << 16
        level = word & _LEVEL
        origin = (level >> 2) + _ORIGIN_BASE
        size = from_bits(origin + ((word & _STEPS) << 4)) - from_bits(origin)
        mu = from_bits(to_bits(size) | (word & SIGN_MASK))
        nu = (level >> 1) + _NU_BASE
        if not self.amsgrad:
            return Moments(mu, from_bits(nu))
        nu_max = ((word & _NU_MAX) << 19) + _NU_BASE
        return Moments(mu, from_bits(nu + ((word & _FINE) << 5)), from_bits(nu_max))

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
        # The gradient limit keeps nu below the top level.
        nu = to_bits(moments.nu) - _NU_BASE + dither
        level = nu & (_LEVEL >> 1)
        origin = (level >> 1) + _ORIGIN_BASE
        above = to_bits(jnp.abs(moments.mu) + from_bits(origin)) - origin
        steps = jnp.minimum(above + top_bits(noise.mu, 20), _STEPS << 4)
        sign = lax.shift_right_logical(to_bits(moments.mu), np.int32(16)) & 0x8000
        word = ((level + (steps >> 5)) >> 15) | sign
        if self.amsgrad:
            word = (word << 16) | ((nu >> 5) & _FINE)
        # At the window's floor, mu's rounding noise would be larger than the gradients.
        word = lax.select(nu < 1 << 21, jnp.zeros_like(word), word)
        if moments.nu_max is None:
            return {"packed16": word.astype(jnp.uint16)}
        nu_max = jnp.maximum(to_bits(moments.nu_max) - _NU_BASE + (1 << 18), 0) >> 19
        return {"packed32": (word | (nu_max & _NU_MAX)).astype(jnp.uint32)}
