"""Fused AdamW for JAX, with low-precision moments and hyperparameters as state."""

from optax_fused import schedules
from optax_fused._api.access import get_hyperparams, get_stats, set_hyperparams
from optax_fused._api.constructors import adam, adamw, scale_by_adam
from optax_fused._api.convert import convert_state
from optax_fused._api.describe import describe
from optax_fused._api.moments import get_moments
from optax_fused._api.shardings import state_shardings
from optax_fused._api.step import step
from optax_fused._state.state import AdamState

__version__ = "0.1.0"

__all__ = [
    "AdamState",
    "adam",
    "adamw",
    "convert_state",
    "describe",
    "get_hyperparams",
    "get_moments",
    "get_stats",
    "scale_by_adam",
    "schedules",
    "set_hyperparams",
    "state_shardings",
    "step",
]
