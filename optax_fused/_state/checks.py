"""Checks of the numbers that users pass. A tracer has no value yet, and passes."""

from collections.abc import Callable, Collection
from typing import Any

import jax
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_scalar(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> None:
    """Raises unless `value` is a real scalar for which `holds` is true."""
    is_real = isinstance(value, int | float) or (
        hasattr(value, "dtype") and jax.numpy.isdtype(value.dtype, ("integral", "real floating"))
    )
    if isinstance(value, bool) or not is_real:
        raise TypeError(f"{name} must be a real number, but is {value!r}. Pass {wanted}.")
    if np.shape(value):
        raise ValueError(
            f"{name} must be a scalar, but has shape {np.shape(value)}. Pass {wanted}, "
            "and use jax.vmap to sweep over several."
        )
    if not is_traced(value) and not holds(float(value)):
        raise ValueError(f"{name} is {value}, which is out of range. Pass {wanted}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(value == choice for choice in choices):
        listed = ", ".join(map(repr, choices))
        raise ValueError(f"Unknown {name}: {value!r}. Choose from {listed}.")


def check_flag(name: str, value: Any) -> None:
    """Raises unless `value` is one truth value, concrete or traced."""
    if not (isinstance(value, int) or hasattr(value, "dtype")) or np.shape(value):
        got = f"has shape {np.shape(value)}" if hasattr(value, "shape") else f"is {value!r}"
        raise ValueError(f"{name} must be a single boolean, but {got}. Pass True or False.")
