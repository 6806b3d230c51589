"""What an update rule provides."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from optax_fused._common.checks import Range, check_bool
from optax_fused._formats.base import Arrays, Slot


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """Turns a gradient into a direction. The pipeline does all that comes before and after.

    The fields of a subclass are its flags, which are fixed when a step is compiled.
    """

    #: As in `groups={"name": {"rule": ...}}`.
    name: ClassVar[str]
    #: The rule's hyperparameters.
    ranges: ClassVar[Mapping[str, Range]] = {}
    #: What a group takes where it chooses this rule and gives no value. With the flags,
    #: these are the rule's own arguments.
    defaults: ClassVar[Mapping[str, Any]] = {}
    #: The one among them that gives signed slots a dtype.
    dtype_argument: ClassVar[str] = "mu_dtype"
    #: The hyperparameters that `check` looks at together.
    checked: ClassVar[tuple[str, ...]] = ()
    #: Optax's state for this rule. Its fields are the slots, and maybe `count`.
    optax_state: ClassVar[Any] = None

    @classmethod
    def flags(cls) -> dict[str, Any]:
        return {field.name: field.default for field in dataclasses.fields(cls)}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        for name in cls.flags():
            check_bool(name, arguments[name])
        return cls(**{name: bool(arguments[name]) for name in cls.flags()})

    @classmethod
    def variants(cls) -> list[Self]:
        """An instance for each set of slots that the rule can have. The first is Optax's."""
        return [cls()]

    @classmethod  # noqa: B027
    def check(cls, least: Mapping[str, Any]) -> None:
        """Raises if the least values of the `checked` hyperparameters do not go together."""

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return tuple(self.ranges)

    @property
    @abc.abstractmethod
    def slots(self) -> tuple[Slot, ...]:
        """What the rule keeps for each element."""

    @property
    def debiased(self) -> tuple[Slot, ...]:
        """The slots that the rule divides by `1 - decay**t`."""
        return ()

    @abc.abstractmethod
    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        """What `direction` reads from its row, as vectors over the leaves.

        Args:
          values: Each hyperparameter, and its exact complement under `"1-" + name`.
          t: The number of this step on each leaf's own clock, from 1.
        """

    def smooth_scalars(self, row: Arrays) -> Arrays:
        """The row for taking derivatives."""
        return row

    @abc.abstractmethod
    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        """The direction and the new slots, for the gradient `g` and its square."""


def debias(complement: Array, t: Array) -> Array:
    """`1 / (1 - beta**t)` from `1 - beta`, without its cancellation."""
    complement = jnp.minimum(complement, 1 - jnp.finfo(complement.dtype).epsneg)
    return -1 / jnp.expm1(t * jnp.log1p(-complement))


class Identity(Rule):
    """For updates that other code has computed, and that only need finishing."""

    name = "chain"

    @property
    def slots(self) -> tuple[Slot, ...]:
        return ()

    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        return {}

    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        return g, {}
