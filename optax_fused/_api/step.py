"""`step`: new parameters in one pass, for any Optax transformation."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.extend
import optax

from optax_fused._engine.optimizer import Observer, Optimizer, keep_weak_type, observed_by
from optax_fused._state import paths
from optax_fused._state.checks import is_traced
from optax_fused._state.state import AdamState


class _Call(NamedTuple):
    optimizer: Optimizer
    arguments: tuple[Any, Any, Any, Mapping[str, Any]]
    updates: Any
    new_state: AdamState


class _Recorder(Observer):
    """Notes the calls of our `update` that a chain makes at the caller's own trace level.

    It answers them through lax. If an in-place step then replaces such a call, nothing
    uses the answer, and JAX drops it from the program.
    """

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self._trace = jax.extend.core.get_opaque_trace_state()

    def on_update(
        self, optimizer: Optimizer, grads: Any, state: Any, params: Any, extra: Mapping[str, Any]
    ) -> tuple[Any, AdamState] | None:
        if params is None or jax.extend.core.get_opaque_trace_state() != self._trace:
            return None
        reference = Optimizer(dataclasses.replace(optimizer.options, implementation="lax"))
        result = reference.run(grads, state, params, extra, in_place=False)
        self.calls.append(_Call(optimizer, (grads, state, params, extra), *result))
        return result


def _is_last(call: _Call, updates: Mapping[paths.Path, Any], params: Any) -> bool:
    """Whether the call saw the very parameters, and its very updates are the final ones."""
    seen = paths.flatten(call.arguments[2])
    return all(
        paths.is_hole(update) or (updates.get(path) is update and params.get(path) is seen[path])
        for path, update in paths.flatten(call.updates).items()
    )


def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """Returns `(params, state)` after one step: `tx.update`, then `optax.apply_updates`.

    The parameters are written in the same pass as the moments, and in place if donated,
    when `tx` is one of ours, or under `jit` when nothing changes our updates afterwards,
    as in an `optax.chain` that ends in ours.

    Args:
      tx: Any Optax transformation.
      grads: The gradients.
      state: The state of `tx`.
      params: The parameters.
      **extra_args: Passed on to `tx.update`, such as `active`, `skip` and `grad_scale`.
    """
    if params is None:
        raise ValueError("params is None. Call step(tx, grads, state, params).")
    if isinstance(optimizer := getattr(tx.update, "__self__", None), Optimizer):
        return optimizer.run(grads, state, params, extra_args, in_place=True)

    recorder = _Recorder()
    # Outside jit, nothing would drop a replaced call's work.
    with observed_by(recorder if is_traced((grads, state, params)) else None):
        updates, new_state = tx.update(grads, state, params, **extra_args)

    stepped: dict[paths.Path, Any] = {}
    update_at, param_at = paths.flatten(updates), paths.flatten(params)
    if all(_is_last(call, update_at, param_at) for call in recorder.calls):
        replaced: dict[int, Any] = {}
        for call in recorder.calls:
            new_params, own_state = call.optimizer.run(*call.arguments, in_place=True)
            stepped |= {k: p for k, p in paths.flatten(new_params).items() if not paths.is_hole(p)}
            pairs = zip(*map(jax.tree.leaves, (call.new_state, own_state)), strict=True)
            replaced |= {id(old): new for old, new in pairs}
        new_state = jax.tree.map(lambda leaf: replaced.get(id(leaf), leaf), new_state)
    elif any("pallas" in call.optimizer.options.implementation for call in recorder.calls):
        updates, new_state = tx.update(grads, state, params, **extra_args)
        update_at = paths.flatten(updates)

    def apply(path: paths.Path, param: Any) -> Any:
        if path in stepped:
            return stepped[path]
        if (owner := paths.nearest(path, update_at)) is None:
            raise ValueError(
                f"There is no update for the parameter {paths.show(path)}. "
                "Pass gradients with the structure of the parameters."
            )
        if update_at[owner] is None:
            return param
        return keep_weak_type(param, optax.apply_updates(param, update_at[path]))

    return paths.rebuild(params, apply), new_state
