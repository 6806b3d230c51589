"""Flax's two optimizer wrappers, going through `optax_fused.step`.

The stock ones work too, but always call `optax.apply_updates`, which rules out the
in-place kernel. Needs the `flax` extra.
"""

from collections.abc import Mapping
from typing import Any, Self

import jax
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

from optax_fused._api.step import step
from optax_fused._state import placement

__all__ = ["Optimizer", "TrainState"]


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


class Optimizer(nnx.Optimizer):
    """A drop-in `nnx.Optimizer`."""

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Steps `model` in place. `kwargs` go to the optimizer.

        Returns the change of each parameter. Under `jit` that costs nothing unless used.
        """
        params, gradients = (
            nnx.as_pure(nnx.state(tree, self.wrt, graph=getattr(self, "graph", None)))
            for tree in (model, grads)
        )
        state, extra = nnx.as_pure((self.opt_state, kwargs))
        new_params, state = step(self.tx, gradients, state, params, **extra)
        nnx.update(model, new_params)
        nnx.update(self.opt_state, nnx.state(state))
        self.step[...] += 1
        return jax.tree.map(lambda new, old: new - old, new_params, params)
