"""Both moments in bfloat16."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._formats.base import Arrays, Format, Moments, Noise
from optax_fused._formats.minifloat import round_stochastically

_FIELDS = ("mu_bfloat16", "nu_bfloat16", "nu_max_bfloat16")


class BFloat16(Format):
    """Rounded stochastically: to nearest, a decay of 0.999 would never move `nu`."""

    name = "bfloat16"
    differentiable = True

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return dict.fromkeys(_FIELDS[: 2 + self.amsgrad], np.dtype(jnp.bfloat16))

    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        return Moments(*(stored[f].astype(jnp.float32) for f in _FIELDS if f in stored))

    def encode(self, moments: Moments, row: Arrays, noise: Noise) -> dict[str, Array]:
        # A running maximum would keep every upward rounding, so it goes to nearest.
        return {
            field: round_stochastically(x, jnp.bfloat16, bits)
            for field, x, bits in zip(_FIELDS, moments, (noise.mu, noise.nu, None), strict=True)
            if x is not None
        }
