"""Slots as Optax keeps them."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._common.checks import widened
from optax_fused._formats.base import Arrays, Format, Slot

NARROW_DTYPES = (np.dtype(jnp.bfloat16), np.dtype(jnp.float16))


@dataclasses.dataclass(frozen=True)
class Float32(Format):
    """Slots in the arithmetic's dtype, or signed ones rounded to nearest in `signed_dtype`."""

    signed_dtype: np.dtype | None = None

    name = "float32"
    stochastic = False
    differentiable = True

    @classmethod
    def variants(cls, slots: tuple[Slot, ...]) -> list[Format]:
        return [cls(slots, dtype) for dtype in (None, *NARROW_DTYPES)]

    def _field(self, slot: Slot) -> str:
        is_narrow = slot.kind == "signed" and self.signed_dtype in NARROW_DTYPES
        return f"{slot.name}_{self.signed_dtype}" if is_narrow else slot.name

    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        signed = dtype if self.signed_dtype is None else self.signed_dtype
        real = jnp.finfo(dtype).dtype
        return {self._field(s): signed if s.kind == "signed" else real for s in self.slots}

    def decode(self, stored: Arrays, row: Arrays) -> dict[str, Array]:
        arrays = {slot.name: stored[self._field(slot)] for slot in self.slots}
        return {name: x.astype(widened(x.dtype)) for name, x in arrays.items()}

    def encode(self, values: Arrays, row: Arrays, noise: Arrays) -> dict[str, Array]:
        return {self._field(slot): values[slot.name] for slot in self.slots}
