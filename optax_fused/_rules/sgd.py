"""Gradient descent, with or without momentum in the form of Sutskever and others (2013)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import optax
from jax import Array

from optax_fused._common.checks import Range, check_bool
from optax_fused._formats.base import Arrays, Slot
from optax_fused._rules.base import Rule


@dataclasses.dataclass(frozen=True)
class SGD(Rule):
    nesterov: bool = False
    has_momentum: bool = True

    name = "sgd"
    ranges: ClassVar = {"momentum": Range("a number in [0, 1]", lambda x: 0 <= x <= 1)}
    defaults: ClassVar = {"momentum": None, "accumulator_dtype": None}
    dtype_argument = "accumulator_dtype"
    decays_in_optax = False
    optax_state = optax.TraceState

    @classmethod
    def flags(cls) -> dict[str, Any]:
        return {"nesterov": False}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        check_bool("nesterov", arguments["nesterov"])
        return cls(bool(arguments["nesterov"]), arguments["momentum"] is not None)

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return ("momentum",) * self.has_momentum

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("trace", "signed", "momentum", "one"),) * self.has_momentum

    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        return {"momentum": values["momentum"], "one": jnp.ones_like(t)} if self.slots else {}

    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        if not self.has_momentum:
            return g, {}
        trace = g + row["momentum"] * old["trace"]
        return g + row["momentum"] * trace if self.nesterov else trace, {"trace": trace}
