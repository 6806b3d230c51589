"""Every slot in bfloat16."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._formats.base import Arrays, Format
from optax_fused._formats.minifloat import round_stochastically


class BFloat16(Format):
    """Rounded stochastically: to nearest, a decay of 0.999 would never move a slot."""

    name = "bfloat16"
    differentiable = True

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        return {f"{slot.name}_bfloat16": np.dtype(jnp.bfloat16) for slot in self.slots}

    def decode(self, stored: Arrays, row: Arrays) -> dict[str, Array]:
        return {s.name: stored[f"{s.name}_bfloat16"].astype(jnp.float32) for s in self.slots}

    def encode(self, values: Arrays, row: Arrays, noise: Arrays) -> dict[str, Array]:
        return {
            f"{name}_bfloat16": round_stochastically(x, jnp.bfloat16, noise.get(name))
            for name, x in values.items()
        }
