"""A fresh state for given options and parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_fused._formats.float32 import Float32
from optax_fused._rule.rounding import RESIDUAL
from optax_fused._state import hyperparams, paths, placement
from optax_fused._state.checks import is_traced
from optax_fused._state.options import DEFAULT, Group, Options
from optax_fused._state.paths import Path
from optax_fused._state.state import VERSION, AdamState, vector_length

_FLOAT32 = np.dtype(np.float32)


def is_trainable(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return bool(jnp.issubdtype(leaf.dtype, jnp.inexact))
    return isinstance(leaf, float | complex)


def is_narrow(dtype: np.dtype) -> bool:
    return dtype.itemsize < _FLOAT32.itemsize


def _field_names(group: Group) -> list[str]:
    return [*group.format.fields(_FLOAT32), *[RESIDUAL] * (group.param_rounding == "compensated")]


def leaf_fields(group: Group, path: Path, dtype: np.dtype) -> dict[str, np.dtype]:
    """The arrays that a parameter of `dtype` has in this group."""
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    if dtype.itemsize < 2:
        raise TypeError(
            f"The parameter {paths.show(path)} is {dtype}, too narrow to accumulate updates. "
            "Keep it in bfloat16 or wider, and cast it where the model uses it."
        )
    if is_complex and group.format != Float32(group.format.amsgrad):
        raise TypeError(
            f"The parameter {paths.show(path)} is {dtype}, which its moment format cannot "
            "hold. Put it in a group with moments='float32' and no mu_dtype."
        )
    fields = group.format.fields(_FLOAT32 if is_narrow(dtype) else dtype)
    if is_narrow(dtype) and group.param_rounding == "compensated":
        fields[RESIDUAL] = np.dtype(np.int16)
    return fields


def _records(group: Group) -> dict[str, Any]:
    records = {}
    for name, value in group.hyperparams.items():
        first = hyperparams.at_step(value, jnp.zeros((), jnp.int32))
        hyperparams.check(name, first)
        records[name] = hyperparams.record(first, inherited=name in group.inherited)
    return records


def init(options: Options, params: Any) -> AdamState:
    leaves = {path: leaf for path, leaf in paths.flatten(params).items() if is_trainable(leaf)}
    names = options.group_names(params, leaves)
    hints = placement.hints(options.shardings, params, leaves)
    if options.mask is not None:
        paths.spread("mask", options.mask, params, leaves)
    fields = {
        path: leaf_fields(options.groups[names[path]], path, jnp.result_type(leaf))
        for path, leaf in leaves.items()
    }

    def zeros(field: str) -> Any:
        return paths.rebuild(
            params,
            lambda path, leaf: (
                placement.zeros(leaf, fields[path][field], hints[path])
                if field in fields.get(path, ())
                else optax.MaskedNode()
            ),
        )

    # The fields depend on the options alone: `optax.tree_map_params` finds the trees by
    # calling `init` on a placeholder.
    groups = options.groups.values()
    moments = {
        field: zeros(field) for field in sorted({f for g in groups for f in _field_names(g)})
    }
    length = vector_length(len(leaves))
    seed = options.seed
    layout = [f"v{VERSION}", *moments, *sorted(options.groups)]
    layout += ["clip_norm"] * ("clip_norm" in options.groups[DEFAULT].hyperparams)
    small = AdamState(
        count=np.zeros((), np.int32),
        skipped=np.zeros((), np.int32),
        grad_norm=np.zeros((), np.float32),
        seed=seed.astype(jnp.uint32) if is_traced(seed) else np.uint32(int(seed)),
        clocks=jnp.zeros(length, jnp.int32),
        scales={n: np.zeros(length, np.float32) for g in groups for n in g.format.scale_names},
        hyperparams={name: _records(group) for name, group in options.groups.items()},
        moments={},
        version={"+".join(layout): np.int32(VERSION)},
    )
    anchor = next(iter(jax.tree.leaves(moments)), None)
    return placement.beside(small, anchor)._replace(moments=moments)
