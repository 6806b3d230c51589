"""A signed slot, mu, and its square, nu, in one 16-bit word, with no blocks.

    bit  15     14 ......... 6   5 ....... 0
         sign   level            steps

`level` is a minifloat for nu, with 7 bits of exponent and 2 of mantissa. Read with 3
bits of mantissa instead, the same bits are close to sqrt(nu). A 32nd of that is the
`origin`, and |mu| + origin lies `steps` places above the origin on that minifloat grid.
So mu is held relative to sqrt(nu), a ratio that their decays bound, with no root or division.

Levels count in a unit, one for the leaf, that shrinks by b2 each step and wraps around in
one octave. The grid thus decays along with nu, and only what a gradient adds to nu is ever
rounded. The octave is [1/2, 1), or lower for betas that need more room for the ratio.

With a maximum this is the high half of a 32-bit word. The low half has 5 more bits of nu's
mantissa, since a maximum would keep the peaks of nu's rounding noise, and 11 of nu_max.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays, Format, Slot
from optax_fused._formats.minifloat import (
    EXPONENT_MASK,
    SIGN_MASK,
    from_bits,
    power_of_two_bits,
    to_bits,
    top_bits,
)

_LEAST_EXPONENT = -74
_NU_BASE = power_of_two_bits(_LEAST_EXPONENT)
_NU_TOP = 1.75 * 2.0 ** (_LEAST_EXPONENT + 127)
_ORIGIN_BASE = power_of_two_bits(_LEAST_EXPONENT // 2 - 5)
_LEVEL, _STEPS = 0x1FF << 6, 0x3F
_FINE, _NU_MAX = 0x1F << 11, 0x7FF
_UNIT = "level_unit"


def _unit(scales: Arrays) -> Array:
    """A fresh state holds zero, which stands for one."""
    return jnp.where(scales[_UNIT] > 0, scales[_UNIT], 1)


def _largest_unit(square: Array) -> Array:
    """The unit under which the last step still holds this value of mu**2 / nu."""
    return jnp.clip(7.3**2 / square, 1 / 16, 1)


class Packed16(Format):
    name = "packed16"
    gradient_limit = 2e7
    least_square = 2.0**_LEAST_EXPONENT

    @classmethod
    def variants(cls, slots: tuple[Slot, ...]) -> list[Format]:
        return [cls(slots)] if [slot.kind for slot in slots[:2]] == ["signed", "square"] else []

    @property
    def _has_maximum(self) -> bool:
        return len(self.slots) > 2

    def _named(self, *values: Array) -> dict[str, Array]:
        return {slot.name: value for slot, value in zip(self.slots, values, strict=True)}

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        if self._has_maximum:
            return {"packed32": np.dtype(np.uint32)}
        return {"packed16": np.dtype(np.uint16)}

    def clamp_gradient(self, grad: Array) -> tuple[Array, Array]:
        # Only mu's share is clamped, and well below where nu saturates. So whatever nu
        # loses of a large gradient, the step errs on the short side. A NaN passes by the square.
        return jnp.clip(grad, -self.gradient_limit, self.gradient_limit), grad * grad

    @property
    def scale_names(self) -> tuple[str, ...]:
        return (_UNIT,)

    def next_scales(self, scales: Arrays, row: Arrays) -> dict[str, Array]:
        # The most that mu**2 / nu can be, for a b2 near 1.
        mu, nu = self.slots[:2]
        most = row[mu.gain] / ((1 + row[mu.decay]) * row[nu.gain])
        # A change of exponent moves every element by a whole number of levels.
        exponent = to_bits(_largest_unit(most) / 2) & EXPONENT_MASK
        mantissa = to_bits(_unit(scales) * row[nu.decay]) & ~EXPONENT_MASK
        return {_UNIT: from_bits(exponent | mantissa)}

    def fit_scales(self, values: Arrays) -> dict[str, Array]:
        mu, nu = (values[slot.name] for slot in self.slots[:2])
        squares = mu**2 / jnp.maximum(nu, self.least_square)
        return {_UNIT: _largest_unit(jnp.max(squares, where=jnp.isfinite(squares), initial=0))}

    def columns(self, old: Arrays, new: Arrays) -> dict[str, Array]:
        return {"level_read": _unit(old), "level_write": 1 / _unit(new)}

    def decode(self, stored: Arrays, row: Arrays) -> dict[str, Array]:
        # Extended by its sign, which is then in float32's place too. These are casts, as
        # Mosaic GPU keeps a bitcast integer unsigned.
        if self._has_maximum:
            whole = stored["packed32"].astype(jnp.int32)
            word = whole >> 16
        else:
            word = stored["packed16"].astype(jnp.int16).astype(jnp.int32)
        level = word & _LEVEL
        origin = (level << 14) + _ORIGIN_BASE
        size = from_bits(origin + ((word & _STEPS) << 20)) - from_bits(origin)
        mu = from_bits(to_bits(size) | (word & SIGN_MASK))
        nu = (level << 15) + _NU_BASE
        if not self._has_maximum:
            return self._named(mu, from_bits(nu) * row["level_read"])
        nu += (whole & _FINE) << 5
        nu_max = ((whole & _NU_MAX) << 19) + _NU_BASE
        return self._named(mu, from_bits(nu) * row["level_read"], from_bits(nu_max))

    def encode(self, values: Arrays, row: Arrays, noise: Arrays) -> dict[str, Array]:
        mu, square, *maximum = (values[slot.name] for slot in self.slots)
        mu_noise, nu_noise = (noise[name] for name in self.streams)
        nu = to_bits(jnp.minimum(square * row["level_write"], _NU_TOP))
        nu += top_bits(nu_noise, 16 if self._has_maximum else 21)
        level = nu & -(1 << 21)
        origin = (level >> 1) + (_ORIGIN_BASE - (_NU_BASE >> 1))
        above = to_bits(jnp.abs(mu) + from_bits(origin)) - origin
        steps = jnp.minimum(above + top_bits(mu_noise, 20), _STEPS << 20)
        # The two fields in their places, under the sign, in the high half of a word.
        fields = (level << 1) - (_NU_BASE << 1) + (steps >> 4)
        word = fields | (to_bits(mu) & SIGN_MASK)
        if self._has_maximum:
            word = (word & -(1 << 16)) | ((nu >> 5) & _FINE)
        # At the window's floor, mu's rounding noise would be larger than the gradients.
        word = lax.select(level > _NU_BASE, word, jnp.zeros_like(word))
        if not maximum:
            return {"packed16": (word >> 16).astype(jnp.uint16)}
        nu_max = to_bits(jnp.clip(maximum[0], self.least_square, _NU_TOP)) - _NU_BASE + (1 << 18)
        return {"packed32": (word | ((nu_max >> 19) & _NU_MAX)).astype(jnp.uint32)}
