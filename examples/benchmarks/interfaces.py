"""The four ways to take a step, each as functions of what a training loop carries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax

import optax_fused as of


class Interface(NamedTuple):
    #: From the parameters to the carry, and back.
    start: Callable[[Any], Any]
    params: Callable[[Any], Any]
    #: From the carry and the gradients to the next carry.
    step: Callable[[Any, Any], Any]


def _step(tx: Any) -> Interface:
    return Interface(
        lambda params: (params, tx.init(params)),
        lambda carry: carry[0],
        lambda carry, grads: of.step(tx, grads, carry[1], carry[0]),
    )


def _update(tx: Any) -> Interface:
    def step(carry: Any, grads: Any) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return _step(tx)._replace(step=step)


def _train_state(tx: Any) -> Interface:
    from optax_fused.flax import TrainState

    return Interface(
        lambda params: TrainState.create(apply_fn=None, params=params, tx=tx),
        lambda state: state.params,
        lambda state, grads: state.apply_gradients(grads=grads),
    )


def _optimizer(tx: Any) -> Interface:
    from flax import nnx

    from optax_fused.flax import Optimizer

    class Model(nnx.Module):
        def __init__(self, params: Any) -> None:
            self.params = nnx.data(jax.tree.map(nnx.Param, params))

    def start(params: Any) -> Any:
        model = Model(params)
        return model, Optimizer(model, tx, wrt=nnx.Param)

    def step(carry: Any, grads: Any) -> Any:
        model, optimizer = carry
        optimizer.update(model, nnx.state(Model(grads)))
        return carry

    return Interface(start, lambda carry: nnx.as_pure(carry[0].params), step)


INTERFACES = {"step": _step, "update": _update, "TrainState": _train_state, "Optimizer": _optimizer}
