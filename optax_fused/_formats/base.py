"""What a moment format provides."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from jax import Array

from optax_fused._common.arithmetic import squared_size

Arrays = Mapping[str, Array]
#: Before the name of a stream of random bits, it stands for that stream one step earlier.
EARLIER = "earlier_"


class Slot(NamedTuple):
    """A value that a rule keeps for each element, such as a momentum.

    A `"signed"` slot becomes `decay * slot + gain * g` at each step, and a `"square"` the
    same with `g**2`. A `"maximum"` is the running maximum of the square before it.
    """

    name: str
    kind: Literal["signed", "square", "maximum"]
    #: The names of the rule's scalars in that recurrence.
    decay: str = ""
    gain: str = ""
    #: Whether the rule magnifies noise in the slot, so that less of it is worth more arithmetic.
    sensitive: bool = False


@dataclasses.dataclass(frozen=True)
class Format(abc.ABC):
    """A way to store the slots of one leaf, in arrays of the leaf's shape.

    `decode` and `encode` work element by element. They may read per-leaf scalars from
    `row`, which holds what `columns` returned.
    """

    slots: tuple[Slot, ...]

    name: ClassVar[str]
    #: Whether `encode` rounds stochastically.
    stochastic: ClassVar[bool] = True
    #: Whether derivatives pass through the stored arrays.
    differentiable: ClassVar[bool] = False
    #: Whether `next_scales` needs the leaf's largest gradient, which costs a read of it.
    needs_peak: ClassVar[bool] = False
    #: The size of gradient at which the format's range ends.
    gradient_limit: ClassVar[float | None] = None
    #: The least square that `decode` returns. It stands for zero.
    least_square: ClassVar[float] = 0.0

    @classmethod
    def variants(cls, slots: tuple[Slot, ...]) -> list["Format"]:
        """An instance for each way in which the format can store `slots`, if it can."""
        return [cls(slots)]

    @property
    def streams(self) -> tuple[str, ...]:
        """The slots for which `encode` takes random bits.

        A running maximum would keep every upward rounding, so it goes to nearest.
        """
        return tuple(s.name for s in self.slots if self.stochastic and s.kind != "maximum")

    def clamp_gradient(self, grad: Array) -> tuple[Array, Array]:
        """The gradient and its square, as far as the format's range can take them."""
        return grad, squared_size(grad)

    @abc.abstractmethod
    def fields(self, dtype: np.dtype) -> dict[str, np.dtype]:
        """Names and dtypes of the stored arrays, when arithmetic is in `dtype`."""

    @abc.abstractmethod
    def decode(self, stored: Arrays, row: Arrays) -> dict[str, Array]:
        """Reads the slots. Arrays of zeros are a fresh state."""

    @abc.abstractmethod
    def encode(self, values: Arrays, row: Arrays, noise: Arrays) -> dict[str, Array]:
        """Rounds the slots for storage. The caller casts each field to its dtype."""

    def refine(self, values: Arrays, stored: Arrays, row: Arrays, noise: Arrays) -> Arrays:
        """The new slots, less what is known of the rounding error in the `stored` ones."""
        return values

    @property
    def scale_names(self) -> tuple[str, ...]:
        """Names of the scalars that the state keeps for each leaf."""
        return ()

    def next_scales(self, scales: Arrays, row: Arrays) -> dict[str, Array]:
        """The scales after a step. `row` has the rule's scalars, and if needed `"peak"`."""
        return {}

    def fit_scales(self, values: Arrays) -> dict[str, Array]:
        """Scales for slots that come from elsewhere."""
        return {}

    def columns(self, old: Arrays, new: Arrays) -> dict[str, Array]:
        """The scalars for decoding under the `old` scales and encoding under the `new`."""
        return {}
