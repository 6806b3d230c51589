"""Positions: of elements in a leaf, and of leaves in a vector."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def wrap(value: int) -> np.uint32:
    """Indices only feed a hash, so they are kept modulo 2**32."""
    return np.uint32(value % 2**32)


def explicit_sharding(x: Array) -> Any:
    """The sharding in the type of `x`, if it is on an Explicit mesh."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def block_index(block: Array, strides: Iterable[Any], first: Any) -> Array:
    """The global indices of a block, from iotas: a reshape could gather a sharded leaf.

    `strides` and `first` are uint32.
    """
    sharding = explicit_sharding(block)
    index = jnp.full_like(block, first, jnp.uint32)
    for axis, stride in enumerate(strides):
        index += lax.broadcasted_iota(jnp.uint32, block.shape, axis, out_sharding=sharding) * stride
    return index


def take(vector: Array, positions: Sequence[int]) -> Array:
    """`vector[positions]`, with no gather in the usual cases. Just past its end is a zero."""
    if len(vector) in positions:
        vector = jnp.pad(vector, (0, 1))
    if list(positions) == list(range(len(vector))):
        return vector
    if len(set(positions)) == 1:
        return jnp.broadcast_to(vector[positions[0]], len(positions))
    return jnp.asarray(vector).at[np.array(positions, np.int32)].get(mode="promise_in_bounds")


def put(vector: Any, positions: Sequence[int], values: Array) -> Array:
    """`vector` with `values` at `positions`. Those just past its end are dropped."""
    order = np.arange(len(vector) + 1) + len(positions)
    order[list(positions)] = np.arange(len(positions))
    values, order = values.astype(vector.dtype), order[:-1]
    if (order < len(positions)).all():
        return take(values, order.tolist())
    return take(jnp.concatenate([values, vector]), order.tolist())


def runs_within(sizes: Mapping[int, int], most: int) -> Iterator[list[int]]:
    """Runs of the keys whose sizes add up to at most `most`, or else single ones."""
    part: list[int] = []
    taken = 0
    for number, size in sizes.items():
        if part and taken + size > most:
            yield part
            part, taken = [], 0
        part.append(number)
        taken += size
    yield part
