"""An E4M3 first moment and a float16 second, each under one scale for the leaf."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays, Format, Moments, Noise
from optax_fused._formats.minifloat import clamp, round_stochastically

_FIELDS = {"mu": "mu_e4m3", "nu": "nu_float16", "nu_max": "nu_max_float16"}
_DTYPES = {"mu": jnp.float8_e4m3fn, "nu": jnp.float16, "nu_max": jnp.float16}
_LARGEST = {name: float(jnp.finfo(dtype).max) for name, dtype in _DTYPES.items()}
#: Keeps a bound's reciprocal finite.
_LEAST_BOUND = 2.0**-100
#: The least stored second moment. Lower subnormals are too coarse to divide by.
_NU_FLOOR = 2.0**-20
#: Eight times E4M3's least step. Where sqrt(nu) is below this, rounding noise in mu
#: would outgrow mu itself and lengthen the step, so mu is truncated instead.
_NOISE_LIMIT = 2.0**-6


class Float8(Format):
    """The scales are bounds on the moments' sizes, mapped to each dtype's largest value.

    A bound follows its moment's own recurrence, fed with the leaf's largest gradient.
    So it holds before the moments are computed, and a spike cannot saturate them.
    """

    name = "float8"
    needs_peak = True
    gradient_limit = 2.0**60

    @property
    def _moments(self) -> tuple[str, ...]:
        return Moments._fields[: 2 + self.amsgrad]

    @property
    def scale_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_bound" for name in self._moments)

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {_FIELDS[name]: np.dtype(_DTYPES[name]) for name in self._moments}

    def admit(self, grad: Array) -> tuple[Array, Array]:
        return super().admit(clamp(grad, self.gradient_limit))

    def next_scales(self, scales: Arrays, row: Arrays) -> dict[str, Array]:
        peak = jnp.minimum(row["peak"], self.gradient_limit)
        new = {
            "mu_bound": row["b1"] * scales["mu_bound"] + row["1-b1"] * peak,
            "nu_bound": row["b2"] * scales["nu_bound"] + row["1-b2"] * peak * peak,
        }
        if self.amsgrad:
            new["nu_max_bound"] = jnp.maximum(scales["nu_max_bound"], new["nu_bound"])
        return new

    def fit_scales(self, moments: Moments) -> dict[str, Array]:
        return {
            f"{name}_bound": jnp.max(jnp.abs(x), where=jnp.isfinite(x), initial=0)
            for name, x in moments._asdict().items()
            if x is not None
        }

    def columns(self, old: Arrays, new: Arrays) -> dict[str, Array]:
        def unit(scales: Arrays, name: str) -> Array:
            return jnp.maximum(scales[f"{name}_bound"], _LEAST_BOUND) / _LARGEST[name]

        columns = {"noisy_nu": (_NOISE_LIMIT * unit(new, "mu")) ** 2}
        for name in self._moments:
            columns |= {f"{name}_read": unit(old, name), f"{name}_write": 1 / unit(new, name)}
        return columns

    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        return Moments(
            *(stored[_FIELDS[n]].astype(jnp.float32) * row[f"{n}_read"] for n in self._moments)
        )

    def encode(self, moments: Moments, row: Arrays, noise: Noise) -> dict[str, Array]:
        def store(name: str, least: float, bits: Array | None) -> dict[str, Array]:
            x = jnp.clip(getattr(moments, name) * row[f"{name}_write"], least, _LARGEST[name])
            return {_FIELDS[name]: round_stochastically(x, _DTYPES[name], bits)}

        assert noise.mu is not None
        mu_noise = lax.select(moments.nu < row["noisy_nu"], jnp.zeros_like(noise.mu), noise.mu)
        stored = store("mu", -_LARGEST["mu"], mu_noise) | store("nu", _NU_FLOOR, noise.nu)
        return stored | (store("nu_max", _NU_FLOOR, None) if self.amsgrad else {})
