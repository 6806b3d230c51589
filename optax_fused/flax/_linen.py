"""Linen's `TrainState`, going through `optax_fused.step`."""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_fused._api.step import step
from optax_fused._sharding import placement


class TrainState(train_state.TrainState):
    """A drop-in `flax.training.train_state.TrainState`."""

    @classmethod
    def create(cls, *, apply_fn: Any, params: Any, tx: Any, **kwargs: Any) -> Self:
        state = super().create(apply_fn=apply_fn, params=params, tx=tx, **kwargs)
        # As an array beside the parameters, or a sharded train step would compile twice.
        anchor = next(iter(jax.tree.leaves(params)), None)
        return state.replace(step=placement.beside(state.step, anchor))

    def apply_gradients(
        self, *, grads: Any, extra_args: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> Self:
        """Takes a step. `extra_args` go to the optimizer, and `kwargs` replace fields."""
        extra = extra_args or {}
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:
            # Flax's FP8 layers pass their new scales as gradients.
            own, state = step(
                self.tx, grads["params"], self.opt_state, self.params["params"], **extra
            )
            params = {"params": own, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, state = step(self.tx, grads, self.opt_state, self.params, **extra)
        return self.replace(step=self.step + 1, params=params, opt_state=state, **kwargs)
