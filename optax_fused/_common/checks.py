"""Checks of the numbers and dtypes that users pass. A tracer has no value yet, and passes."""

import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32 = np.dtype(np.float32)
LARGEST = float(np.finfo(np.float32).max)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def check_scalar(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> None:
    """Raises unless `value` is a real scalar for which `holds` is true."""
    is_real = isinstance(value, int | float) or (
        hasattr(value, "dtype") and jnp.isdtype(value.dtype, ("integral", "real floating"))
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


def check_dtype(name: str, value: Any, choices: Collection[str]) -> np.dtype:
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        raise TypeError(f"{name} is {value!r}. Pass one of {', '.join(choices)}.") from None
    check_choice(name, dtype.name, choices)
    return dtype


def check_flag(name: str, value: Any) -> None:
    """Raises unless `value` is one truth value, concrete or traced."""
    if not (isinstance(value, int) or hasattr(value, "dtype")) or np.shape(value):
        got = f"has shape {np.shape(value)}" if hasattr(value, "shape") else f"is {value!r}"
        raise ValueError(f"{name} must be a single boolean, but {got}. Pass True or False.")


def check_bool(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")


def is_trainable(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def is_narrow(dtype: np.dtype) -> bool:
    return dtype.itemsize < FLOAT32.itemsize


def widened(dtype: np.dtype) -> np.dtype:
    """The dtype of the arithmetic on a parameter of `dtype`."""
    return FLOAT32 if is_narrow(dtype) else dtype


class Range(NamedTuple):
    """The values that a number may take."""

    wanted: str
    holds: Callable[[float], bool]
    #: Whether 16 bits would lose its usual values, such as 0.999 or 1e-8.
    needs_float32: bool = False


DECAY = Range("a number in [0, 1)", lambda x: 0 <= x < 1, needs_float32=True)
SIZE = Range("a finite number, 0 or more", lambda x: 0 <= x <= LARGEST)


def with_standard_promotion(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Lets `function` mix dtypes and ranks, which the caller's JAX flags may forbid."""

    @functools.wraps(function)
    def wrapped(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return function(*args, **kwargs)

    return wrapped
