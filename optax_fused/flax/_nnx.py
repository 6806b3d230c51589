"""`nnx.Optimizer`, going through `optax_fused.step`."""

from typing import Any

import jax
from flax import nnx

from optax_fused._api.step import step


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
