"""Lets XLA add several small updates to their parameters in one launch on a GPU.

It does that for work of one shape that shares an operand, so the updates are multiplied by ones.
"""

import collections
import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from optax_fused._backends.base import Leaf
from optax_fused._common.indices import explicit_sharding
from optax_fused._pipeline.program import UPDATE

_MOST_JOINED, _SMALL = 16, 2**20


def join_updates(written: Sequence[Leaf], chosen: Sequence[bool]) -> list[Leaf]:
    """`written`, with the same values."""
    alike, result = collections.defaultdict(list), list(written)
    for number in itertools.compress(range(len(written)), chosen):
        x = written[number][UPDATE]
        # A complex product with 1 turns an infinity into NaN.
        if x.ndim and x.size <= _SMALL and not jnp.iscomplexobj(x):
            alike[x.shape, x.dtype, explicit_sharding(x)].append(number)
    for (shape, dtype, sharding), numbers in alike.items():
        for first in range(0, len(numbers) - 1, _MOST_JOINED):
            index = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1, out_sharding=sharding)
            ones = lax.optimization_barrier(np.ones(2, dtype))
            factor = ones.at[index & 1].get(out_sharding=sharding)
            for number in numbers[first : first + _MOST_JOINED]:
                result[number] = written[number] | {UPDATE: written[number][UPDATE] * factor}
    return result
