"""Reading and changing our state, wherever a chain or a wrapper keeps it."""

import functools
import sys
from typing import Any

import jax
from jax import Array

from optax_fused._state import hyperparams, paths
from optax_fused._state.checks import check_choice
from optax_fused._state.options import DEFAULT
from optax_fused._state.state import AdamState, is_state, unbox


def find_states(tree: Any) -> dict[paths.Path, AdamState]:
    found = {path: node for path, node in paths.flatten(tree, is_state).items() if is_state(node)}
    if not found:
        raise ValueError(
            f"state, a {type(tree).__name__}, holds no state of optax_fused. Pass what the "
            "init of an optimizer with optax_fused.adamw in it returned."
        )
    return found


def _only_state(tree: Any) -> AdamState:
    state, *others = (found := find_states(tree)).values()
    if others:
        raise ValueError(
            f"state holds {len(found)} states of optax_fused, at "
            f"{', '.join(map(paths.show, found))}. Pass the part that holds just one."
        )
    return state


def next_values(state: AdamState, group: str) -> dict[str, Array]:
    """The hyperparameters that the group's next step will use."""
    records = state.hyperparams[DEFAULT] | state.hyperparams[group]
    values, _ = hyperparams.evaluate([*map(unbox, records.values())], unbox(state.count))
    return {name: values[..., i] for i, name in enumerate(records)}


def get_hyperparams(state: Any, group: str | None = None) -> dict[str, Array]:
    """The values that the next step will use, in `group` or else in the default group."""
    own, group = _only_state(state), DEFAULT if group is None else group
    check_choice("group", group, own.hyperparams)
    return next_values(own, group)


def get_stats(state: Any) -> dict[str, Array]:
    """For logging: the `count` of steps taken, of steps `skipped`, and the `grad_norm`.

    The norm is that of the last step taken, after `grad_scale` and before clipping. It is
    measured only with `clip_norm` or `skip_nonfinite`, and is 0 otherwise.
    """
    own = _only_state(state)
    return {name: unbox(getattr(own, name)) for name in ("count", "skipped", "grad_norm")}


def _set(state: Any, group: str, values: dict[str, hyperparams.Value]) -> Any:
    if not is_state(state) or group not in state.hyperparams:
        return state
    groups = {name: dict(records) for name, records in state.hyperparams.items()}
    for name, value in values.items():
        for other, records in groups.items():
            if name in records and group in (other, DEFAULT):
                change = functools.partial(
                    hyperparams.replace, value=value, inherited=other != group
                )
                records[name] = jax.tree.map(change, records[name])
    state = state._replace(hyperparams=groups)
    if values.keys() & {"eps", "eps_root"}:
        for current in (next_values(state, name) for name in groups):
            hyperparams.check_denominator(current["eps"], current["eps_root"])
    return state


def set_hyperparams(state: Any, group: str | None = None, **values: hyperparams.Value) -> Any:
    """Returns the state with new hyperparameters. A jitted step does not recompile for it.

    A value that is set here holds until it is set again, even over a schedule function
    or `optax.inject_hyperparams`.

    Args:
      state: Anything that holds our state: a chain's state, a `TrainState`, and so on.
        An `nnx.Optimizer`, or a module that holds one, is changed in place and returned.
      group: The group to change. By default, the default group and each group that has
        no value of its own for the hyperparameter.
      **values: Numbers, or schedules from `optax_fused.schedules`.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(state, nnx.Optimizer | nnx.Module):
        held = [x.opt_state for _, x in nnx.iter_graph(state) if isinstance(x, nnx.Optimizer)]
        nnx.update(held, nnx.state(set_hyperparams(nnx.as_pure(held), group, **values)))
        return state

    group = DEFAULT if group is None else group
    found = [own.hyperparams for own in find_states(state).values()]
    check_choice("group", group, {name: None for groups in found for name in groups})
    known = {name: None for groups in found for name in groups.get(group, ())}
    if group == DEFAULT and "clip_norm" in values.keys() - known:
        raise ValueError(
            f"clip_norm={values['clip_norm']} cannot be set, as the optimizer was made without "
            "one. Make it with clip_norm=math.inf, which clips nothing until it is set."
        )
    for name, value in values.items():
        check_choice(f"hyperparameter of group {group!r}", name, known)
        if hyperparams.is_function(value):
            raise TypeError(
                f"{name} is the function {value!r}, which a state cannot hold. Pass a number "
                "or one of optax_fused.schedules, or give the function to the constructor."
            )
        hyperparams.check(name, value)
    return jax.tree.map(lambda node: _set(node, group, values), state, is_leaf=is_state)
