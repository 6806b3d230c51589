"""Fused optimizers for JAX, with low-precision moments and hyperparameters as state."""

from optax_fused import schedules
from optax_fused._api.access import get_hyperparams, get_stats, set_hyperparams
from optax_fused._api.constructors import adam, adamw, chain, lion, muon, scale_by_adam, sgd
from optax_fused._api.convert import convert_state
from optax_fused._api.describe import describe
from optax_fused._api.moments import get_ema, get_moments
from optax_fused._api.shardings import state_shardings
from optax_fused._api.step import step
from optax_fused._state.state import FusedState

#: Every optimizer has the same class of state.
AdamState = FusedState

__version__ = "0.3.0"

__all__ = [
    "AdamState",
    "FusedState",
    "adam",
    "adamw",
    "chain",
    "convert_state",
    "describe",
    "get_ema",
    "get_hyperparams",
    "get_moments",
    "get_stats",
    "lion",
    "muon",
    "scale_by_adam",
    "schedules",
    "set_hyperparams",
    "sgd",
    "state_shardings",
    "step",
]
