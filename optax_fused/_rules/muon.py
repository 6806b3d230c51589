"""Muon (Jordan and others, 2024): each matrix moves along its momentum's orthogonal factor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import ArrayLike

from optax_fused._common.arithmetic import safe_root, squared_size
from optax_fused._common.checks import (
    DECAY,
    FLOAT32,
    SIZE,
    check_bool,
    check_choice,
    check_dtype,
    check_scalar,
    is_traced,
)
from optax_fused._formats.base import Arrays, Slot
from optax_fused._rules import newton_schulz
from optax_fused._rules.base import MatrixRule, debias
from optax_fused._rules.matrices import Matrices
from optax_fused._rules.newton_schulz import GAIN, STANDARD, Coefficients, Products, matmul

#: Optax's least divisor for "aol" and "schatten", and what NorMuon's authors add to theirs.
_LEAST_DIVISOR, _ROW_EPS = 1e-4, 1e-10
#: The norm of a matrix that is yet to be preconditioned, whose small rows float16 must keep.
_FULL_RANGE = 2.0**15
_DTYPES = {"cuda": jnp.float16, "rocm": jnp.float16, "tpu": jnp.bfloat16}


def _divide(number: float, divisor: Array) -> Array:
    """Zero for a zero divisor, with no infinity on the way for `jax.debug_infs` to stop at."""
    return jnp.where(divisor == 0, 0, number / jnp.where(divisor == 0, 1, divisor))


@dataclasses.dataclass(frozen=True)
class Muon(MatrixRule):
    nesterov: bool = True
    adaptive: bool = False
    normalize_rows: bool = False
    preconditioning: str = "frobenius"
    steps: tuple[Coefficients, ...] = (STANDARD,) * 5
    ns_dtype: np.dtype | None = None
    has_rms: bool = False

    name = "muon"
    ranges: ClassVar = {
        "beta": DECAY,
        "eps": SIZE._replace(needs_float32=True),
        "consistent_rms": SIZE,
        "beta2": DECAY,
    }
    defaults: ClassVar = {
        "ns_coeffs": STANDARD,
        "ns_steps": 5,
        "beta": 0.95,
        "eps": 1e-8,
        "mu_dtype": None,
        "preconditioning": "frobenius",
        "consistent_rms": None,
        "ns_dtype": None,
        "beta2": 0.95,
    }
    optax_state = optax.contrib.MuonState
    # Under its own name, as a checkpoint would otherwise not tell it from Lion's.
    optax_fields: ClassVar = {"mu": "muon_mu"}
    optax_constants = ("ns_coeffs",)
    shared_with_others = ("eps", "mu_dtype", "nesterov")

    @classmethod
    def flags(cls) -> dict[str, Any]:
        return {"nesterov": True, "adaptive": False, "normalize_rows": False}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        for name in cls.flags():
            check_bool(name, arguments[name])
        for name in "ns_steps", "ns_coeffs":
            if is_traced(arguments[name]):
                raise TypeError(
                    f"{name} is traced, but fixes the compiled step. Pass a constant; with "
                    f"optax.inject_hyperparams, add static_args={name!r}."
                )
        steps, dtype = arguments["ns_steps"], arguments["ns_dtype"]
        check_scalar(
            "ns_steps", steps, "a whole number, 1 or more", lambda x: x >= 1 and x.is_integer()
        )
        choices = "frobenius", "spectral", "aol", "schatten"
        check_choice("preconditioning", arguments["preconditioning"], choices)
        if dtype is not None:
            dtype = check_dtype("ns_dtype", dtype, ("float32", "float16", "bfloat16"))
        return cls(
            **{name: bool(arguments[name]) for name in cls.flags()},
            preconditioning=arguments["preconditioning"],
            steps=newton_schulz.schedule(arguments["ns_coeffs"], int(steps)),
            ns_dtype=dtype,
            has_rms=arguments["consistent_rms"] is not None,
        )

    @property
    def hyperparams(self) -> tuple[str, ...]:
        return "beta", "eps", *["consistent_rms"] * self.has_rms, *["beta2"] * self.normalize_rows

    @property
    def slots(self) -> tuple[Slot, ...]:
        return (Slot("muon_mu", "signed", "beta", "1-beta", sensitive=True),)

    @property
    def debiased(self) -> tuple[Slot, ...]:
        return self.slots

    @property
    def keeps_rows(self) -> bool:
        return self.normalize_rows

    @property
    def concludes(self) -> bool:
        return self.normalize_rows or self.adaptive

    def scalars(self, values: Arrays, t: Array) -> dict[str, Array]:
        row = {name: values[name] for name in (*self.hyperparams, "1-beta")}
        row |= {"1-beta2": values["1-beta2"]} if self.normalize_rows else {}
        mu_weight, grad_weight = debias(row["1-beta"], t), jnp.zeros_like(t)
        if self.nesterov:
            grad_weight = row["1-beta"] * mu_weight
            mu_weight = row["beta"] * debias(row["1-beta"], t + 1)
        # The direction is a mean, which cannot overflow. Optax's is `total_weight` times that.
        total = mu_weight + grad_weight
        shares = {"mu_weight": mu_weight / total, "grad_weight": grad_weight / total}
        return row | shares | {"total_weight": total}

    def direction(self, row: Arrays, g: Array, square: Array, old: Arrays) -> tuple[Array, Arrays]:
        mu = row["beta"] * old["muon_mu"] + row["1-beta"] * g
        mu_hat = row["mu_weight"] * mu + row["grad_weight"] * g if self.nesterov else mu
        return mu_hat, {"muon_mu": mu}

    def check_leaf(self, name: str, dtype: np.dtype) -> None:
        if dtype.kind == "c" and self.ns_dtype not in (None, FLOAT32):
            raise TypeError(
                f"The parameter {name} is {dtype}, which ns_dtype={self.ns_dtype} cannot hold. "
                "Leave ns_dtype out."
            )
        if dtype.kind == "c" and self.preconditioning == "schatten":
            raise TypeError(
                f"The parameter {name} is {dtype}, for which Optax's 'schatten' is no norm. "
                "Choose another preconditioning."
            )

    def matrix_dtype(self, platform: str | None, dtype: np.dtype) -> np.dtype:
        if self.ns_dtype is None and dtype == FLOAT32:
            return np.dtype(_DTYPES.get(platform or "", FLOAT32))
        return dtype if self.ns_dtype is None or self.ns_dtype == FLOAT32 else self.ns_dtype

    def input_factors(self, row: Arrays, squares: Array, unit: Array) -> tuple[Array, Array]:
        is_norm = self.preconditioning in ("frobenius", "spectral")
        guard = (row["eps"] if is_norm else _LEAST_DIVISOR) * unit / row["total_weight"]
        divisor = safe_root(squares) + guard
        inverse = _divide(1, divisor)
        gain = GAIN if self.preconditioning == "frobenius" else _FULL_RANGE
        return jnp.minimum(gain * inverse * unit, jnp.finfo(unit.dtype).max), guard * inverse

    def precondition(self, x: Array, guards: Array) -> Array:
        if self.preconditioning == "frobenius":
            return x
        tall, guards = x.shape[1] > x.shape[2], _FULL_RANGE * guards[:, None, None]
        gram = matmul(x.mT.conj(), x) if tall else matmul(x, x.mT.conj())
        if self.preconditioning == "spectral":
            divisor = safe_root(jnp.linalg.eigvalsh(gram)[:, -1:, None]) + guards
        elif self.preconditioning == "aol":
            divisor = jnp.maximum(safe_root(jnp.abs(gram).sum(2 - tall, keepdims=True)), guards)
        else:
            gram_norm = safe_root(squared_size(gram).sum((1, 2), keepdims=True))
            divisor = jnp.maximum(safe_root(gram_norm), guards)
        factor = _divide(GAIN, divisor)
        return (x.astype(gram.dtype) * factor.astype(gram.dtype)).astype(x.dtype)

    def transform(self, x: Array, products: Products) -> Array:
        return newton_schulz.iterate(x, self.steps, products)

    def output_factors(self, row: Arrays, inputs: np.ndarray, outputs: np.ndarray) -> ArrayLike:
        if self.has_rms:
            return row["consistent_rms"] * (np.sqrt(np.maximum(inputs, outputs)) / GAIN)
        return np.sqrt(np.maximum(1, outputs / inputs)) / GAIN  # type: ignore[no-any-return]

    def conclude(
        self, row: Arrays, matrices: Matrices, before: Array, after: Array, kept: Array | None
    ) -> tuple[Array, Array | None]:
        direction = after
        if kept is not None:
            # NorMuon (Li and others, 2025): divides by each output's size, and keeps the norm.
            inputs = 2 if matrices.rows_are_outputs else 1
            squares = jnp.mean(squared_size(after), inputs) / GAIN**2
            kept = row["beta2"] * kept + row["1-beta2"] * squares
            factors = 1 / (safe_root(kept) + _ROW_EPS)
            old, new = (
                safe_root(matrices.fans[0] * jnp.sum(x, 1, keepdims=True))
                for x in (squares, squares * factors**2)
            )
            direction *= jnp.expand_dims(factors * old / (new + _ROW_EPS), inputs)
        if self.adaptive:
            # As in Optax, one dual norm for the whole leaf. A NaN is kept to its own matrix.
            duals = jnp.sum(before.conj() * (after / GAIN), (1, 2))
            direction *= row["total_weight"] * jnp.sum(duals, where=~jnp.isnan(duals))
        return direction, kept
