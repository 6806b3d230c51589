"""Adam (Kingma and Ba, 2015), with Optax's Nesterov momentum and PyTorch's AMSGrad."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from optax_fused._common.checks import DECAY, SIZE
from optax_fused._formats.base import Arrays, Slot
from optax_fused._rules.base import Rule, debias

_SLOTS = (
    Slot("mu", "signed", "b1", "1-b1"),
    Slot("nu", "square", "b2", "1-b2"),
    Slot("nu_max", "maximum"),
)


@dataclasses.dataclass(frozen=True)
class Adam(Rule):
    nesterov: bool = False
    amsgrad: bool = False
    bias_correction: bool = True

    name = "adamw"
    ranges: ClassVar = {
        "b1": DECAY,
        "b2": DECAY,
        "eps": SIZE._replace(needs_float32=True),
        "eps_root": SIZE,
    }
    defaults: ClassVar = {"b1": 0.9, "b2": 0.999, "eps": 1e-8, "eps_root": 0.0, "mu_dtype": None}
    checked = ("eps", "eps_root")
    optax_state = optax.ScaleByAdamState

    @classmethod
    def variants(cls) -> list[Self]:
        return [cls(), cls(amsgrad=True)]

    @classmethod
    def check(cls, least: Mapping[str, Any]) -> None:
        eps, eps_root = least["eps"], least["eps_root"]
        if np.any(np.maximum(eps, eps_root) < np.finfo(np.float32).tiny):
            raise ValueError(
                f"eps={eps} and eps_root={eps_root} are both zero in float32, so a gradient of "
                "zero would give NaN. Make one of them positive, such as eps=1e-8."
            )

    @property
    def slots(self) -> tuple[Slot, ...]:
        return _SLOTS[: 2 + self.amsgrad]

    @property
    def debiased(self) -> tuple[Slot, ...]:
        return _SLOTS[:2]

    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        def correction(beta: str, t: Array) -> Array:
            return debias(values[f"1-{beta}"], t) if self.bias_correction else jnp.ones_like(t)

        row = {name: values[name] for name in ("b1", "1-b1", "b2", "1-b2", "eps", "eps_root")}
        row |= {"mu_weight": correction("b1", t), "nu_weight": correction("b2", t)}
        if self.nesterov:
            row["grad_weight"] = values["1-b1"] * row["mu_weight"]
            row["mu_weight"] = values["b1"] * correction("b1", t + 1)
        return row

    def smooth_scalars(self, row: Arrays) -> Arrays:
        # The square root has no derivative at zero, where a gradient of zero leaves nu.
        return {**row, "eps_root": row["eps_root"] + jnp.finfo(row["eps_root"].dtype).tiny}

    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        mu = row["b1"] * old["mu"] + row["1-b1"] * g
        nu = row["b2"] * old["nu"] + row["1-b2"] * square
        new = {"mu": mu, "nu": nu}
        if self.amsgrad:
            # Not a maximum, which may drop a NaN.
            most = old["nu_max"].astype(nu.dtype)
            nu = new["nu_max"] = lax.select(most > nu, most, nu)

        mu_hat = row["mu_weight"] * mu
        if self.nesterov:
            mu_hat += row["grad_weight"] * g
        return mu_hat / (jnp.sqrt(row["nu_weight"] * nu + row["eps_root"]) + row["eps"]), new
