"""What a moment format provides."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

Arrays = Mapping[str, Array]

#: Up to this `b2`, a step moves the second moment by a good part of a coarse level.
FAST_B2 = 0.99


class Moments(NamedTuple):
    """Decoded moments. `nu_max` is `None` without AMSGrad."""

    mu: Array
    nu: Array
    nu_max: Array | None = None


class Noise(NamedTuple):
    """A uint32 of random bits for each element and each rounded quantity."""

    mu: Array | None = None
    nu: Array | None = None
    param: Array | None = None


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """A way to store the moments of one leaf, in arrays of the leaf's shape.

    `decode` and `encode` work element by element. They may read per-leaf scalars from
    `row`, which holds what `columns` returned.
    """

    amsgrad: bool = False

    name: ClassVar[str]
    #: Whether `encode` uses its noise.
    stochastic: ClassVar[bool] = True
    #: Whether derivatives pass through the stored arrays.
    differentiable: ClassVar[bool] = False
    #: Gradients are clamped to this size, where the second moment's range ends.
    gradient_limit: ClassVar[float | None] = None
    #: The least second moment that `decode` returns. It stands for zero.
    nu_floor: ClassVar[float] = 0.0

    @classmethod
    def variants(cls) -> list["Format"]:
        """One instance for each set of field names that the format can have."""
        return [cls(amsgrad=False), cls(amsgrad=True)]

    def admit(self, grad: Array) -> tuple[Array, Array]:
        """The gradient and its square, within the format's range."""
        square = (grad * grad.conj()).real
        if (limit := self.gradient_limit) is None:
            return grad, square
        # Clamping hides how gradients fall, when float32 would shorten its steps. So the
        # first moment's limit is lower, and steps out of range err on the short side.
        return jnp.clip(grad, -0.7 * limit, 0.7 * limit), jnp.minimum(square, limit**2)

    @abc.abstractmethod
    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        """Names and dtypes of the stored arrays, when arithmetic is in `dtype`."""

    @abc.abstractmethod
    def decode(self, stored: Arrays, row: Arrays) -> Moments:
        """Reads the moments. Arrays of zeros are a fresh state."""

    @abc.abstractmethod
    def encode(self, moments: Moments, row: Arrays, noise: Noise) -> dict[str, Array]:
        """Rounds the moments for storage."""

    @property
    def scale_names(self) -> tuple[str, ...]:
        """Names of the scalars that the state keeps for each leaf."""
        return ()

    def next_scales(self, scales: Arrays, row: Arrays, peak: Array) -> dict[str, Array]:
        """The scales after a step whose largest gradient has the size `peak`."""
        return {}

    def fit_scales(self, moments: Moments) -> dict[str, Array]:
        """Scales for moments that come from elsewhere."""
        return {}

    def columns(self, row: Arrays, old: Arrays, new: Arrays) -> dict[str, Array]:
        """The scalars for decoding under the `old` scales and encoding under the `new`."""
        return {}
