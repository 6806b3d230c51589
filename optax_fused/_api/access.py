"""Reading and changing our state, wherever a chain or a wrapper keeps it."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from optax_fused._common import paths
from optax_fused._common.checks import check_choice, with_standard_promotion
from optax_fused._rules import RULES, Rule
from optax_fused._rules.base import Identity
from optax_fused._sharding import host
from optax_fused._state import hyperparams, settings
from optax_fused._state.hyperparams import SHARED, Value
from optax_fused._state.setup import DEFAULT
from optax_fused._state.state import (
    LEAVES,
    NORMS,
    FusedState,
    counters_of,
    find_states,
    map_states,
    stored,
)

#: What the constructor must be given for a hyperparameter to exist, with no effect yet.
_NEUTRAL = {"clip_norm": "math.inf", "accumulate": "1", "ema": "0.0"}


def states_in(tree: Any, default: Any = None) -> list[FusedState]:
    """Our outermost states. There must be one, unless there is a `default`."""
    if found := list(find_states(tree).values()):
        return found
    if default is None:
        raise ValueError(
            f"state, a {type(tree).__name__}, holds no state of optax_fused. Pass what the "
            "init of an optimizer with one of ours in it returned."
        )
    return list(default)


def _only_state(tree: Any) -> FusedState:
    state, *others = states_in(tree)
    if others:
        raise ValueError(
            f"state holds {len(others) + 1} states of optax_fused, at "
            f"{', '.join(map(paths.show, find_states(tree)))}. Pass the part that holds just one."
        )
    return state


def _next_values(state: FusedState) -> dict[str, dict[str, Array]]:
    """The hyperparameters that each group's next step will use."""
    values = settings.next_values(state.settings, host.fetch(paths.unbox(state.count)))
    shared = {name: x for (_, name), x in values.items() if name in SHARED}
    return {
        group: {name: values[group, name] for name in names} | shared
        for group, names in settings.names(state.settings).items()
    }


def get_hyperparams(state: Any, group: str | None = None) -> dict[str, Array]:
    """The values that the next step will use, in `group` or else in the default group.

    Those that are not set are the constructor's, as the last step or `init` saw it.
    """
    own, group = _only_state(state), DEFAULT if group is None else group
    groups = _next_values(own)
    if len(members := states_in(own.members, ())) == 1:
        inner = _next_values(members[0])
        groups = {name: inner.get(name, {}) | groups.get(name, {}) for name in groups | inner}
    check_choice("group", group, groups)
    return groups[group]


def _like(model: Any, leaves: Mapping[paths.Path, Array]) -> Any:
    return paths.rebuild(model, lambda path, _: leaves.get(path), holes=True)


def get_stats(state: Any) -> dict[str, Any]:
    """Figures for logging. The norms are those of the last step taken.

    - `count` and `skipped`: the steps taken and skipped.
    - `grad_norm`: after `grad_scale` and before clipping. It is measured only with
      `clip_norm`, `skip_nonfinite` or `stats`, and is 0 otherwise.
    - With `accumulate`: whether the last call `stepped`, and the micro-batches `dropped`.
    - With `stats`: `update_norm`, before rounding, and `param_norm`, after the step. Also
      the trees `grad_norms`, `update_norms` and `param_norms`, with `None` for a frozen leaf.
    """
    own = _only_state(state)
    counters = counters_of(own)
    stats = {"count": paths.unbox(own.count)}
    stats |= {"skipped": counters.skipped, "grad_norm": paths.unbox(own.grad_norm)}
    if "accumulate" in settings.names(own.settings)[DEFAULT]:
        stats |= {"stepped": counters.stepped > 0, "dropped": counters.dropped}
    if NORMS in own.extras:
        order = paths.ids(stored(own))
        model = own.extras.get(LEAVES, next(iter(own.moments.values()), None))
        vectors = jnp.unstack(host.fetch(paths.unbox(own.extras[NORMS])), axis=-2)
        for name, vector in zip(("grad", "update", "param"), vectors, strict=True):
            norms = dict(zip(order, jnp.unstack(vector, axis=-1), strict=False))
            stats[f"{name}_norms"] = _like(model, norms)
            stats.setdefault(f"{name}_norm", jnp.linalg.norm(vector, axis=-1))
    return stats


def _rule_with(names: list[str]) -> type[Rule]:
    """The rule whose hyperparameters a group has."""
    own = set(names) - hyperparams.OF_A_GROUP.keys() - SHARED.keys()
    rules: list[type[Rule]] = [Identity, *RULES.values()]
    return min((r for r in rules if own <= r.ranges.keys()), key=lambda rule: len(rule.ranges))


def _set(state: FusedState, group: str, values: Mapping[str, Value | None]) -> FusedState:
    """Sets what the state has. The rest is for our optimizers among a chain's members."""
    names = settings.names(state.settings).get(group, [])
    if others := {name: x for name, x in values.items() if name not in names}:
        state = state._replace(members=map_states(lambda s: _set(s, group, others), state.members))
    own, rule = {name: x for name, x in values.items() if name in names}, _rule_with(names)
    if not own:
        return state
    for name, value in own.items():
        if value is not None:
            hyperparams.check(name, value, hyperparams.range_of(name, rule))
    records = {(group, name): settings.record(value) for name, value in own.items()}
    changed = settings.with_records(host.fetch(state.settings), records)
    state = state._replace(settings=host.store_like(changed, state.settings))
    if any(own.get(name) is not None for name in rule.checked):
        for current in _next_values(state).values():
            if current.keys() >= set(rule.checked):
                hyperparams.check_together(rule, current)
    return state


def _all_names(tree: Any) -> Iterator[dict[str, list[str]]]:
    for state in states_in(tree, ()):
        yield settings.names(state.settings)
        yield from _all_names(state.members)


@with_standard_promotion
def set_hyperparams(state: Any, group: str | None = None, **values: Value | None) -> Any:
    """Returns the state with new hyperparameters. A jitted step does not recompile for it.

    A value that is set here overrules the constructor's, of whatever kind, until it is set
    again or handed back with `None`.

    Args:
      state: Anything that holds our state: a chain's state, a `TrainState`, and so on.
        An `nnx.Optimizer`, or a module that holds one, is changed in place and returned.
        Each of our optimizers in `state` gets the values: pass one's part to change it alone.
      group: The group to change. By default, the default group and each group that has
        no value of its own for the hyperparameter.
      **values: Numbers, schedules from `optax_fused.schedules`, or `None`.
    """
    nnx = sys.modules.get("flax.nnx")
    if nnx and isinstance(state, nnx.Optimizer | nnx.Module):
        held = [x.opt_state for _, x in nnx.iter_graph(state) if isinstance(x, nnx.Optimizer)]
        nnx.update(held, nnx.state(set_hyperparams(nnx.as_pure(held), group, **values)))
        return state

    group, found = DEFAULT if group is None else group, list(_all_names(states_in(state)))
    check_choice("group", group, {name: None for groups in found for name in groups})
    known = {name: None for groups in found for name in groups.get(group, ())}
    for name, value in values.items():
        if group == DEFAULT and name in _NEUTRAL.keys() - known:
            raise ValueError(
                f"{name}={value} cannot be set, as the optimizer was made without one. "
                f"Make it with {name}={_NEUTRAL[name]}, and then set it."
            )
        check_choice(f"hyperparameter of group {group!r}", name, known)
        if hyperparams.is_function(value):
            raise TypeError(
                f"{name} is the function {value!r}, which a state cannot hold. Pass a number "
                "or one of optax_fused.schedules, or give the function to the constructor."
            )
    return map_states(lambda own: _set(own, group, values), state)
