"""Flax's two optimizer wrappers, going through `optax_fused.step`.

The stock ones work too, but always call `optax.apply_updates`, which rules out the
in-place kernel. Needs the `flax` extra.
"""

from typing import TYPE_CHECKING, Any

from optax_fused.flax._linen import TrainState

if TYPE_CHECKING:
    from optax_fused.flax._nnx import Optimizer

__all__ = ["Optimizer", "TrainState"]


def __getattr__(name: str) -> Any:
    # Imported on demand, as NNX fails to import on some versions of JAX where linen works.
    if name != "Optimizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from optax_fused.flax._nnx import Optimizer

    return Optimizer
