"""What an update rule provides."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from optax_fused._common.checks import Range, check_bool
from optax_fused._formats.base import Arrays, Slot
from optax_fused._rules.matrices import Matrices
from optax_fused._rules.newton_schulz import Products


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
    #: Whether its namesake in Optax has weight decay.
    decays_in_optax: ClassVar[bool] = True
    #: Whether its direction takes the slots from before the step, and not only the new ones.
    reads_old_slots: ClassVar[bool] = False
    #: Optax's state for this rule. Its fields are the slots, and maybe `count`.
    optax_state: ClassVar[Any] = None
    #: The slot that each of its fields holds, if they have other names than ours.
    optax_fields: ClassVar[Mapping[str, str]] = {}
    #: Its fields that only repeat the constructor's arguments.
    optax_constants: ClassVar[tuple[str, ...]] = ()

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


class MatrixRule(Rule):
    """A rule that goes on from its element-wise direction to work on whole matrices.

    Those of one shape are stacked, and pass through the methods below in their order.
    """

    #: The arguments of its constructor that also hold for the leaves that are no matrices.
    shared_with_others: ClassVar[tuple[str, ...]] = ()

    @property
    @abc.abstractmethod
    def keeps_rows(self) -> bool:
        """Whether the state has a number for each output of each matrix."""

    @property
    @abc.abstractmethod
    def concludes(self) -> bool:
        """Whether `conclude` does anything."""

    @abc.abstractmethod
    def check_leaf(self, name: str, dtype: np.dtype) -> None:
        """Raises if it cannot take a parameter of `dtype`."""

    @abc.abstractmethod
    def input_factors(self, row: Arrays, squares: Array, unit: Array) -> tuple[Array, Array]:
        """For each matrix `x`: what to multiply it by, and a guard for `precondition`.

        `squares` is the squared norm of `unit * x`.
        """

    @abc.abstractmethod
    def matrix_dtype(self, platform: str | None, dtype: np.dtype) -> np.dtype:
        """The stack's dtype, where the element-wise arithmetic is in `dtype`."""

    @abc.abstractmethod
    def precondition(self, x: Array, guards: Array) -> Array:
        """What comes before `transform`, and needs no kernel."""

    @abc.abstractmethod
    def transform(self, x: Array, products: Products) -> Array:
        """Maps each matrix on its own. A backend may have padded it with zeros."""

    @abc.abstractmethod
    def conclude(
        self, row: Arrays, matrices: Matrices, before: Array, after: Array, kept: Array | None
    ) -> tuple[Array, Array | None]:
        """One leaf's stack, from those before and after the transform, and its next rows."""

    @abc.abstractmethod
    def output_factors(self, row: Arrays, inputs: np.ndarray, outputs: np.ndarray) -> ArrayLike:
        """For each leaf, by the sides of its matrices: what turns that stack into the direction."""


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
