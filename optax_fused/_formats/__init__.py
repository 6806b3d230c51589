"""Moment formats. A new one is a file beside this and an entry in `FORMATS`."""

from optax_fused._formats.base import Format
from optax_fused._formats.bfloat16 import BFloat16
from optax_fused._formats.float8 import Float8
from optax_fused._formats.float32 import Float32
from optax_fused._formats.packed16 import Packed16

FORMATS: dict[str, type[Format]] = {f.name: f for f in (Float32, BFloat16, Float8, Packed16)}
