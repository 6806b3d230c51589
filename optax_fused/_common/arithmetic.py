"""Squares that suit complex numbers, and roots that suit derivatives."""

import jax.numpy as jnp
from jax import Array


def squared_size(x: Array) -> Array:
    """`abs(x) ** 2`, with no root taken on the way."""
    return (x * x.conj()).real


def safe_root(square: Array) -> Array:
    """A square root whose derivative at zero is finite."""
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))
