"""What a moment format provides."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np
from jax import Array

Arrays = Mapping[str, Array]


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
    #: Whether `next_scales` needs the leaf's largest gradient, which costs a read of it.
    needs_peak: ClassVar[bool] = False
    #: The size of gradient at which the format's range ends.
    gradient_limit: ClassVar[float | None] = None
    #: The least second moment that `decode` returns. It stands for zero.
    nu_floor: ClassVar[float] = 0.0

    @classmethod
    def variants(cls) -> list["Format"]:
        """One instance for each set of field names that the format can have."""
        return [cls(amsgrad=False), cls(amsgrad=True)]

    def admit(self, grad: Array) -> tuple[Array, Array]:
        """What the first and the second moment take of a gradient."""
        return grad, (grad * grad.conj()).real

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

    def next_scales(self, scales: Arrays, row: Arrays) -> dict[str, Array]:
        """The scales after a step. `row` has the betas, and if needed the `"peak"`."""
        return {}

    def fit_scales(self, moments: Moments) -> dict[str, Array]:
        """Scales for moments that come from elsewhere."""
        return {}

    def columns(self, old: Arrays, new: Arrays) -> dict[str, Array]:
        """The scalars for decoding under the `old` scales and encoding under the `new`."""
        return {}
