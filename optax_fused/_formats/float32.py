"""Moments as Optax keeps them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._formats.base import Arrays, Format, Moments, Noise

NARROW_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


@dataclasses.dataclass(frozen=True)
class Float32(Format):
    """Moments in the arithmetic's dtype, or the first rounded to nearest in `mu_dtype`."""

    mu_dtype: np.dtype | None = None

    name = "float32"
    stochastic = False
    differentiable = True

    @classmethod
    def variants(cls) -> list[Format]:
        return [cls(amsgrad, d) for amsgrad in (False, True) for d in (None, *NARROW_DTYPES)]

    @property
    def _mu(self) -> str:
        return f"mu_{self.mu_dtype}" if self.mu_dtype in NARROW_DTYPES else "mu"

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        real = jnp.finfo(dtype).dtype
        fields = {self._mu: dtype if self.mu_dtype is None else self.mu_dtype, "nu": real}
        return fields | ({"nu_max": real} if self.amsgrad else {})

    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        mu, nu = stored[self._mu], stored["nu"]
        if not jnp.iscomplexobj(mu):
            mu = mu.astype(nu.dtype)
        return Moments(mu, nu, stored.get("nu_max"))

    def encode(self, moments: Moments, row: Arrays, noise: Noise) -> dict[str, Array]:
        mu, nu, nu_max = moments
        stored = {self._mu: mu if self.mu_dtype is None else mu.astype(self.mu_dtype), "nu": nu}
        return stored if nu_max is None else stored | {"nu_max": nu_max}
