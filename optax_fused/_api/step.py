"""`step`: new parameters in one pass, for any Optax transformation."""

import contextlib
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_fused._common import paths
from optax_fused._common.checks import is_traced, with_standard_promotion
from optax_fused._engine.controls import asked_for
from optax_fused._engine.optimizer import Optimizer, keep_weak_type
from optax_fused._interop import rounding_last
from optax_fused._interop.fusing import TracedUpdate, Updated
from optax_fused._pipeline.program import GRAD_SUM
from optax_fused._state.state import find_states, is_state, stored


def _refuse(names: Collection[str], why: str) -> None:
    if names:
        raise ValueError(
            f"{' and '.join(f'{name}=' for name in sorted(names))} would have no effect: {why}. "
            "Build tx with optax_fused.chain(...), which handles it for all of its members."
        )


def _update(tx: Any, grads: Any, state: Any, params: Any, extra: Mapping[str, Any]) -> Updated:
    """`tx.update`, in place as far as that is possible, and with every rounding done."""
    asked = asked_for(extra)
    rounds = rounding_last.is_needed(state, params)
    given = rounding_last.flagged(state, True) if rounds else state
    traced = result = None
    if asked or is_traced((grads, state, params)):
        traced = TracedUpdate(tx, grads, given, params, extra)
    elif rounds:
        # Outside jit, a transformation is free to look at its values, and then has no trace.
        with contextlib.suppress(jax.errors.JAXTypeError):
            traced = TracedUpdate(tx, grads, given, params, extra)

    if traced is not None:
        lost = {name for note in traced.notes for name in asked - note.received}
        _refuse(lost, "a wrapper around our optimizer drops extra arguments")
        result = traced.run_in_place()
    if result is None:
        wide = rounding_last.widen_gradients(grads, state) if rounds else grads
        if traced is not None and wide is grads:
            result = traced.run()
        else:
            updates, new_state = tx.update(wide, given, params, **extra)
            result = Updated(updates, new_state, params, {})
    if not rounds:
        return result
    result = result._replace(state=rounding_last.flagged(result.state, False))
    return rounding_last.finish_step(tx, state, result)


def _apply(result: Updated) -> Any:
    updates = paths.flatten(result.updates)

    def apply(path: paths.Path, param: Any) -> Any:
        if path in result.stepped:
            new = result.stepped[path]
            return new if new is param else keep_weak_type(param, new)
        if (owner := paths.nearest(path, updates)) is None:
            raise ValueError(
                f"There is no update for the parameter {paths.show(path)}. "
                "Pass gradients with the structure of the parameters."
            )
        if updates[owner] is None:
            return param
        return keep_weak_type(param, optax.apply_updates(param, updates[path]))

    return paths.rebuild(result.params, apply)


def _keep_where(keep: Any, old: Any, new: Any) -> Any:
    if is_state(new) or new is old:
        return new
    return keep_weak_type(new, jnp.where(keep, old, new))


def _hold_back(old: Any, new: Any, done: Any, extra: Mapping[str, Any]) -> tuple[Any, Any]:
    """Makes `skip` and `active` hold for the other transformations, which know neither.

    `old` and `new` are the parameters and the state. Those in `done` were only ours to move.
    """
    (old_params, old_state), (params, state) = old, new
    before, ours = paths.flatten(old_params), find_states(state)
    keep: dict[paths.Path, Any] = {
        p: False for p, x in paths.flatten(params).items() if p not in done and x is not before[p]
    }
    if extra.get("active") is not None:
        # With accumulation, a leaf also steps for the micro-batches before this one.
        summed = {p for s in ours.values() for p, own in stored(s).items() if GRAD_SUM in own}
        active = paths.spread("active", extra["active"], params, keep.keys() - summed)
        keep |= {path: jnp.logical_not(flag) for path, flag in active.items()}
    if extra.get("skip") is not None:
        skip = jnp.asarray(extra["skip"], bool)
        stays = skip
        for where, own in find_states(old_state).items():
            stays &= ours[where].count == own.count
        keep = {path: flag | stays for path, flag in keep.items()}
        state = jax.tree.map(
            lambda a, b: _keep_where(skip, a, b), old_state, state, is_leaf=is_state
        )
    return paths.rebuild(
        params, lambda p, x: _keep_where(keep[p], before[p], x) if p in keep else x
    ), state


def _is_multi_steps(node: Any) -> bool:
    """Whether it is the state of an `optax.MultiSteps` around one of ours."""
    return isinstance(node, optax.MultiStepsState) and bool(find_states(node))


def _recover_accumulators(state: Any) -> Any:
    """`optax.MultiSteps` clears its mean by a product, in which a NaN would stay for good."""

    def recover(node: Any) -> Any:
        if not _is_multi_steps(node):
            return node
        cleared = jax.tree.map(lambda x: jnp.where(node.mini_step == 0, 0, x), node.acc_grads)
        inner = _recover_accumulators(node.inner_opt_state)
        return node._replace(acc_grads=cleared, inner_opt_state=inner)

    return jax.tree.map(recover, state, is_leaf=lambda x: _is_multi_steps(x) or is_state(x))


@with_standard_promotion
def step(
    tx: optax.GradientTransformation, grads: Any, state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """Returns `(params, state)` after one step: `tx.update`, then `optax.apply_updates`.

    If our optimizer comes last in `tx`, the parameters are written in the same pass as the
    moments, and in place if they are donated. If it is anywhere else in `tx`, each 16-bit
    parameter is rounded once, at the end.

    Args:
      tx: Any Optax transformation.
      grads: The gradients.
      state: The state of `tx`.
      params: The parameters.
      **extra_args: Passed on to `tx.update`. `active`, `skip`, `grad_scale` and
        `batch_weight` raise if they cannot reach an optimizer of ours.
    """
    if params is None:
        raise ValueError("params is None. Call step(tx, grads, state, params).")
    if isinstance(optimizer := getattr(tx.update, "__self__", None), Optimizer):
        return optimizer.run(grads, state, params, extra_args, in_place=True)

    # Transformations may edit the containers that they are given.
    grads, own_state, own_params = jax.tree.map(lambda x: x, (grads, state, params))
    if not find_states(state):
        _refuse(asked_for(extra_args), "tx holds no optimizer of optax_fused")
        updates, new_state = tx.update(grads, own_state, own_params, **extra_args)
        return _apply(Updated(updates, new_state, own_params, {})), new_state

    nodes = jax.tree.leaves(state, is_leaf=_is_multi_steps)
    if extra_args.get("batch_weight") is not None and any(map(_is_multi_steps, nodes)):
        raise ValueError(
            "batch_weight= would have no effect: optax.MultiSteps takes its own, plain mean. "
            "Use accumulate= in its place."
        )
    result = _update(tx, grads, own_state, own_params, extra_args)
    new = _apply(result), _recover_accumulators(result.state)
    if extra_args.get("skip") is None and extra_args.get("active") is None:
        return new
    return _hold_back((params, state), new, result.in_place, extra_args)
