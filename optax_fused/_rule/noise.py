"""Random bits for rounding, from the seed, the leaf, its clock and the element's index.

An element's bits are `hash(index) * multiplier + offset`. The multiplier is drawn anew
for each leaf and each window of steps. Within a window the offset advances by an
irrational share of 2**32, so that consecutive roundings of one element tend to cancel.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_fused._formats.base import Arrays, Noise

_GOLDEN = np.uint32(0x9E3779B9)
#: 2**32 times the fractions of the golden ratio, sqrt(2) and sqrt(3).
_ADVANCE = {"mu": _GOLDEN, "nu": np.uint32(0x6A09E667), "param": np.uint32(0xBB67AE85)}
_LOG2_WINDOW = 4


def _avalanche(x: Array) -> Array:
    """MurmurHash3's 32-bit finalizer (Austin Appleby, public domain)."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def columns(seed: Array, leaves: ArrayLike, clocks: Array) -> dict[str, Array]:
    """The uint32 scalars that `draw` reads, for the leaves with these numbers."""
    clocks = clocks.astype(jnp.uint32)
    key = _avalanche(_avalanche(seed) + jnp.asarray(leaves, jnp.uint32) * _GOLDEN)
    result = {}
    for name, advance in _ADVANCE.items():
        # A slow average spends many steps on one coarse level. Evenly spread bits would
        # bias its decay, so nu draws independent ones.
        window = clocks if name == "nu" else clocks >> _LOG2_WINDOW
        drawn = _avalanche(key + window * _GOLDEN + advance)
        result[f"{name}_multiplier"] = drawn | 1
        result[f"{name}_offset"] = _avalanche(drawn) + clocks * advance
    return result


def draw(row: Arrays, index: Array) -> Noise:
    """The noise of the elements at uint32 `index`. The high bits are the random ones."""
    # A permutation of the indices. Its square term keeps neighbours uncorrelated.
    hashed = index * (2 * index + 1)
    return Noise(*(hashed * row[f"{n}_multiplier"] + row[f"{n}_offset"] for n in Noise._fields))
