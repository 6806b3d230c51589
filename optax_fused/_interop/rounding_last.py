"""Rounds 16-bit parameters, and averages, after transformations that follow ours.

`step` sets a flag in our states, which no wrapper can drop on the way. Our `update` then
returns exact updates, and leaves the residuals and the averages alone.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._common import paths
from optax_fused._common.checks import is_narrow, is_trainable
from optax_fused._common.paths import Path
from optax_fused._engine.finishing import Unfinished, finish
from optax_fused._interop.fusing import Updated
from optax_fused._interop.notes import notes_of
from optax_fused._pipeline.program import AVERAGE, GRAD, PARAM, RESIDUAL
from optax_fused._sharding import layout as layouts
from optax_fused._state.init import InitNote
from optax_fused._state.state import (
    AVERAGING,
    FusedState,
    counters_of,
    find_states,
    is_state,
    map_states,
    stored,
    with_counters,
    with_stored,
)

_FOLLOWS_PARAMETER = {RESIDUAL: "param_rounding='compensated'", AVERAGE: "ema="}


def _is_16_bit(leaf: Any) -> bool:
    return is_trainable(leaf) and jnp.result_type(leaf).itemsize == 2


def is_needed(state: Any, params: Any) -> bool:
    averages = any(AVERAGE in own.moments for own in find_states(state).values())
    return averages or any(map(_is_16_bit, paths.flatten(params).values()))


def flagged(state: Any, flag: bool) -> Any:
    def change(own: FusedState) -> FusedState:
        counters = counters_of(own)
        return with_counters(own, counters._replace(caller_rounds=jnp.int32(flag)))

    return map_states(change, state)


def widen_gradients(grads: Any, state: Any) -> Any:
    """Float32 gradients, and so float32 updates, where 16 bits would lose too much.

    That is in float16, whose range is short, and beside a residual. But wider gradients would
    widen any 16-bit state of the other transformations, so with such a state they stay.
    """
    nodes = jax.tree.leaves(state, is_leaf=is_state)
    if any(map(_is_16_bit, nodes)):
        return grads
    has_residuals = any(RESIDUAL in node.moments for node in nodes if is_state(node))
    narrow = (jnp.float16, jnp.bfloat16) if has_residuals else (jnp.float16,)
    if not any(getattr(x, "dtype", None) in narrow for x in jax.tree.leaves(grads)):
        return grads
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if getattr(x, "dtype", None) in narrow else x, grads
    )


def _keepers(held: Mapping[Path, Any], params: Mapping[Path, Any]) -> dict[Path, Path]:
    """For each parameter that has a residual or an average, the state that keeps it."""
    keepers: dict[Path, Path] = {}
    for where, leaves in held.items():
        for path, fields in leaves.items():
            for field in _FOLLOWS_PARAMETER.keys() & fields.keys():
                is_param = path in params and np.shape(params[path]) == fields[field].shape
                if not is_param or keepers.setdefault(path, where) != where:
                    raise ValueError(
                        f"{_FOLLOWS_PARAMETER[field]} cannot follow {paths.show(path)}: a wrapper "
                        "shows our optimizer other parameters than step has, or two optimizers "
                        "follow the same one. Put the option on an optax_fused.chain around it all."
                    )
    return keepers


def _mode(note: InitNote, path: Path, dtype: np.dtype, fields: Mapping[str, Array]) -> str | None:
    if not is_narrow(dtype):
        return None
    group = note.leaves[path].group if path in note.leaves else note.setup.groups[0]
    if RESIDUAL in fields:
        return "compensated"
    return "nearest" if group.param_rounding == "nearest" else "stochastic"


def _average_columns(old: FusedState, new: FusedState, leaves: int) -> dict[str, Array]:
    was_zeroed, share = old.extras[AVERAGING][0] == 0, new.extras[AVERAGING][1]
    return {
        "average_starts": jnp.full(leaves, was_zeroed, jnp.float32),
        "average_share": jnp.full(leaves, jnp.where(new.count > old.count, share, 0)),
    }


def finish_step(tx: Any, old_state: Any, result: Updated) -> Updated:
    """Steps the 16-bit parameters and the averaged ones that have not been stepped in place."""
    updates, params = paths.flatten(result.updates), paths.flatten(result.params)
    moving = {p: x for p, x in params.items() if not paths.is_hole(updates.get(p))}
    olds, news = find_states(old_state), find_states(result.state)
    held = {where: stored(state) for where, state in news.items()}
    keepers = {} if result.stepped else _keepers(held, params)
    left = [
        p for p in moving if p not in result.stepped and (p in keepers or _is_16_bit(moving[p]))
    ]
    if not left:
        return result

    notes = notes_of(tx, paths.rebuild(result.params, lambda path, _: moving.get(path)), news)
    # The optimizer that chooses a leaf's rounding: its own, or for a stranger's, the first.
    choosers = dict.fromkeys(left, next(iter(news)))
    for where in sorted(news, key=lambda where: notes[where].setup.moves):
        choosers |= dict.fromkeys(notes[where].trained.keys() & set(left), where)
    choosers |= keepers

    stepped, states = dict(result.stepped), dict(news)
    for where, state in news.items():
        if not (own := [path for path in left if choosers[path] == where]):
            continue
        ids, note, leaves = paths.ids(own) | paths.ids(held[where]), notes[where], []
        for path in own:
            param = jnp.asarray(params[path])
            fields = {n: x for n, x in held[where].get(path, {}).items() if n in _FOLLOWS_PARAMETER}
            arrays = fields | {PARAM: param, GRAD: jnp.broadcast_to(updates[path], param.shape)}
            hint = note.leaves[path].hint if path in note.leaves else None
            layout = layouts.find(next(iter(fields.values()), param), hint, state.count)
            leaves.append(
                Unfinished(arrays, ids[path], _mode(note, path, param.dtype, fields), layout)
            )
        columns = _average_columns(olds[where], state, len(own)) if AVERAGE in state.moments else {}
        written = finish(leaves, counters_of(state).seed, olds[where].count, columns)
        stepped |= {path: arrays[PARAM] for path, arrays in zip(own, written, strict=True)}
        states[where] = with_stored(state, dict(zip(own, written, strict=True)))
    new_state = jax.tree.map_with_path(
        lambda keys, node: states.get(paths.plain(keys), node), result.state, is_leaf=is_state
    )
    return result._replace(state=new_state, stepped=stepped)
