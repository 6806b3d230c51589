"""Checks a step's arguments against the state, and lists what to do with each leaf."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._engine import layout as layouts
from optax_fused._engine import routing
from optax_fused._engine.layout import Layout
from optax_fused._rule.adam import Leaf, Rule
from optax_fused._state import paths, placement
from optax_fused._state.checks import check_flag, is_traced
from optax_fused._state.init import is_narrow, is_trainable, leaf_fields
from optax_fused._state.options import Group, Options
from optax_fused._state.paths import Path
from optax_fused._state.state import AdamState, stored

_FLOAT32 = np.dtype(np.float32)
_SAME_TREE = "Pass gradients, parameters and a state that all come from one tree."
_CONVERT = "Use optax_fused.convert_state to turn it into this optimizer's state."


@dataclasses.dataclass(frozen=True)
class Entry:
    """Everything static about one leaf's step."""

    #: The leaf's position in the state's vectors.
    number: int
    group: str
    rule: Rule
    bias_correction: bool
    layout: Layout
    route: routing.Route


def _is_absent(grad: Any) -> bool:
    return paths.is_hole(grad) or getattr(grad, "dtype", None) == jax.dtypes.float0


def _match(grads: Any, params: Any, arrays: Mapping[Path, Any]) -> dict[Path, Leaf]:
    """The leaves that have a gradient."""
    grad_at = paths.flatten(grads)
    param_at = None if params is None else paths.flatten(params)
    for path, grad in grad_at.items():
        if path in arrays or _is_absent(grad):
            continue
        if param_at and not paths.is_hole(param := param_at.get(path)) and not is_trainable(param):
            raise TypeError(
                f"The parameter {paths.show(path)} is {getattr(param, 'dtype', repr(param))}, but "
                "has a gradient. Make it floating-point, or pass None as its gradient."
            )
        raise ValueError(f"grads has the leaf {paths.show(path)}, but the state not. {_SAME_TREE}")

    for path in (*arrays, *(p for p, x in (param_at or {}).items() if is_trainable(x))):
        owner = paths.nearest(path, grad_at)
        if owner is None or (owner != path and not _is_absent(grad_at[owner])):
            raise ValueError(f"grads lacks the leaf {paths.show(path)}. {_SAME_TREE}")

    leaves = {}
    for path, fields in arrays.items():
        if param_at is not None and paths.is_hole(param_at.get(path)):
            raise ValueError(f"params lacks the leaf {paths.show(path)}. {_SAME_TREE}")
        if not _is_absent(grad_at.get(path)):
            grad = grad_at[path]
            leaves[path] = Leaf(grad, None if param_at is None else param_at[path], fields)
            shapes = {"gradient": grad, "parameter": leaves[path].param} | fields
            shapes = {name: np.shape(x) for name, x in shapes.items() if x is not None}
            if len(set(shapes.values())) > 1:
                raise ValueError(f"The shapes at {paths.show(path)} differ: {shapes}. {_SAME_TREE}")
    return leaves


def _rule(group: Group, path: Path, leaf: Leaf, in_place: bool) -> Rule:
    grad = jnp.result_type(leaf.grad)
    param = grad if leaf.param is None else jnp.result_type(leaf.param)
    if not is_trainable(leaf.grad) or (grad.kind == "c" and param.kind != "c"):
        raise TypeError(
            f"The gradient of {paths.show(path)} is {grad}, and the parameter {param}. "
            "Pass a floating-point gradient, and a complex one only for a complex parameter."
        )
    rounding = None
    if "learning_rate" not in group.hyperparams:
        pass  # The output is a direction, which does not land on a parameter.
    elif leaf.param is not None and is_narrow(param):
        rounding = group.param_rounding or "stochastic"
    elif is_narrow(param) and group.param_rounding not in (None, "nearest"):
        raise ValueError(
            f"param_rounding={group.param_rounding!r} needs the value of {paths.show(path)}, "
            "but params is None. Call update(grads, state, params)."
        )

    fields = {name: x.dtype for name, x in leaf.stored.items()}
    wanted = leaf_fields(group, path, param)
    # Without the parameter, only the state tells how wide the arithmetic is.
    if (fields.keys() != wanted.keys()) if leaf.param is None else (fields != wanted):
        found, expected = ({n: d.name for n, d in x.items()} for x in (fields, wanted))
        raise ValueError(
            f"The state holds {paths.show(path)} as {found}, but this optimizer stores a "
            f"{param} parameter as {expected}. {_CONVERT}"
        )
    inexact = (d for d in (param, *fields.values()) if d.kind in "fc")
    dtype = max((_FLOAT32, *inexact), key=lambda d: (d.kind == "c", d.itemsize))
    # Updates have the gradients' dtype where they can: `optax.apply_if_finite` relies on it.
    update_dtype = param if grad == param else dtype
    return Rule(
        group.format, group.nesterov, group.cautious, rounding, dtype, update_dtype, in_place
    )


def check_state(options: Options, state: Any) -> None:
    if not isinstance(state, AdamState):
        raise TypeError(
            f"state is a {type(state).__name__}, not this optimizer's AdamState. Pass what "
            f"init returned, or if it is from another Adam: {_CONVERT}"
        )
    found = {name: sorted(values) for name, values in state.hyperparams.items()}
    wanted = {name: sorted(group.hyperparams) for name, group in options.groups.items()}
    if found != wanted:
        raise ValueError(
            f"The state has the hyperparameters {found}, but this optimizer {wanted}. {_CONVERT}"
        )
    for records in state.hyperparams.values():
        for name, record in records.items():
            if np.ndim(record) == 0:
                raise ValueError(
                    f"The state's {name} was overwritten with the number {record}, as "
                    f"optax.tree.set does. Use optax_fused.set_hyperparams(state, {name}=...)."
                )


def make(
    options: Options, grads: Any, state: AdamState, params: Any, *, in_place: bool
) -> tuple[dict[Path, Entry], list[Leaf]]:
    """The entry and the arrays of each leaf that has a gradient."""
    arrays = stored(state)
    leaves = _match(grads, params, arrays)
    numbers = {path: number for number, path in enumerate(arrays)}
    model = grads if params is None else params
    names = options.group_names(model, leaves)
    hints = placement.hints(options.shardings, model, leaves)

    entries = {}
    for path, leaf in leaves.items():
        group = options.groups[names[path]]
        rule = _rule(group, path, leaf, in_place)
        layout = layouts.find(next(iter(leaf.stored.values())), hints[path], state.count)
        shape, grad_dtype = np.shape(leaf.grad), jnp.result_type(leaf.grad)
        route = routing.choose(options.implementation, path, shape, grad_dtype, rule, layout)
        entries[path] = Entry(
            numbers[path], names[path], rule, group.bias_correction, layout, route
        )
    return entries, list(leaves.values())


def flags(name: str, prefix: Any, params: Any, wanted: Mapping[Path, Any]) -> Array | None:
    """A tree prefix of booleans, as a vector over the wanted leaves."""
    if prefix is None:
        return None
    values = paths.spread(name, prefix, params, wanted)
    for path, value in values.items():
        check_flag(f"{name} at {paths.show(path)}", value)
    xp: Any = jnp if is_traced(values) else np
    return xp.array([xp.asarray(value, bool) for value in values.values()], bool)  # type: ignore[no-any-return]
