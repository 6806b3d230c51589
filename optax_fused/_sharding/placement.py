"""Which devices hold a new state."""

import functools
import math
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from optax_fused._common import paths
from optax_fused._common.checks import is_traced
from optax_fused._common.indices import explicit_sharding
from optax_fused._common.paths import Path
from optax_fused._sharding import host

Hint = NamedSharding | PartitionSpec | None
#: For each axis of an array, the mesh axes that split it.
Split = tuple[tuple[str, ...], ...]


def hints(shardings: Any, params: Any, wanted: Collection[Path]) -> dict[Path, Hint]:
    """What the `shardings` option says about each leaf."""
    if shardings is None:
        return dict.fromkeys(wanted)
    found = paths.spread("shardings", shardings, params, wanted)
    arrays = paths.flatten(params)
    for path, hint in found.items():
        if not isinstance(hint, Hint):
            raise TypeError(
                f"shardings is {hint!r} at {paths.show(path)}. "
                "Pass a NamedSharding or a PartitionSpec."
            )
        if hint is not None:
            _check_fit(path, arrays[path], hint)
    return found


def _check_fit(path: Path, array: Any, hint: NamedSharding | PartitionSpec) -> None:
    mesh, spec, shape = mesh_of(array, hint), spec_of(hint), np.shape(array)
    for number, entry in enumerate(() if mesh.empty else spec.partitions):
        axes = [axis for axis in jax.tree.leaves(entry) if axis not in mesh.manual_axes]
        size = shape[number] if number < len(shape) else 1
        if not set(axes) <= set(mesh.axis_names) or size % parts(mesh, axes):
            raise ValueError(
                f"shardings is {spec} at {paths.show(path)}, which does not fit its shape "
                f"{shape} on the mesh {dict(mesh.shape)}. Name axes of the mesh that divide it."
            )


def split(spec: PartitionSpec, rank: int, axes: Collection[str]) -> Split:
    """The part of `spec` that is on the mesh axes `axes`."""
    entries = [e if isinstance(e, tuple) else (e,) for e in spec.partitions]
    entries += [()] * (rank - len(entries))
    return tuple(tuple(axis for axis in entry if axis in axes) for entry in entries)


def parts(mesh: Any, axes: Collection[str]) -> int:
    """Into how many shards these axes of the mesh split an array."""
    return math.prod(mesh.shape[axis] for axis in axes)


def mesh_of(array: Any, hint: Hint) -> Any:
    """The mesh that the code runs on, as far as tracing shows it. It may be empty."""
    if not (mesh := jax.sharding.get_abstract_mesh()).empty:
        return mesh
    if isinstance(hint, NamedSharding):
        return hint.mesh
    if not is_traced(array) and isinstance(getattr(array, "sharding", None), NamedSharding):
        return array.sharding.mesh
    return jax.typeof(array).sharding.mesh


def spec_of(hint: NamedSharding | PartitionSpec) -> PartitionSpec:
    return hint.spec if isinstance(hint, NamedSharding) else hint


def zeros(param: Any, dtype: np.dtype, hint: Hint) -> Array:
    """Zeros that are sharded as the hint says, or else like the parameter."""
    mesh = mesh_of(param, hint)
    if hint is None or mesh.empty or mesh.manual_axes:
        if is_traced(param) and not mesh.empty and not mesh.manual_axes:
            # The compiler shards an array like the ones that it is computed from.
            return (param.real > np.inf).astype(dtype)
        return jnp.zeros_like(param, dtype)
    sharding = NamedSharding(mesh, spec_of(hint))
    if isinstance(mesh, jax.sharding.Mesh) and not is_traced(param):
        return jnp.zeros(np.shape(param), dtype, device=sharding)
    return _constrained_zeros(np.shape(param), dtype, sharding)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _constrained_zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: NamedSharding) -> Array:
    """Outside `jit`, a constraint on the Auto axes would undo the split along the Explicit ones."""
    mesh = sharding.mesh
    explicit, auto = (
        NamedSharding(mesh, PartitionSpec(*split(sharding.spec, len(shape), axes)))
        for axes in (mesh.explicit_axes, mesh.auto_axes)
    )
    array = jnp.zeros(shape, dtype, out_sharding=explicit if mesh.explicit_axes else None)
    return jax.lax.with_sharding_constraint(array, auto) if mesh.auto_axes else array


def copy(param: Any, dtype: np.dtype, hint: Hint) -> Array:
    """The parameter in a buffer of its own, sharded as `zeros` would be."""
    like = zeros(param, dtype, hint)
    if not is_traced(like):
        return jax.device_put(jnp.array(param, dtype), like.sharding if like.committed else None)
    return like + reshard_like(jnp.asarray(param, dtype), like)


def reshard_as(x: Array, sharding: NamedSharding | None) -> Array:
    """Gives `x` a sharding that comes from a type on an Explicit mesh, if there is one."""
    if sharding is None or jax.typeof(x).sharding == sharding:
        return x
    return jax.sharding.reshard(x, sharding)


def reshard_like(x: Array, model: Array) -> Array:
    return reshard_as(x, explicit_sharding(model))


def place_like(value: Any, like: Any) -> Array:
    """`value` with the dtype, the devices and the memory of `like`, in a buffer of its own."""
    value = jnp.array(host.fetch(value), dtype=jnp.result_type(like))
    if is_traced((value, like)):
        value = reshard_like(value, like)
        return host.store(value) if host.holds(like) else value
    return jax.device_put(value, like.sharding) if getattr(like, "committed", False) else value


def replicated(sharding: Sharding) -> Sharding:
    """The sharding of a scalar in the memory of the same devices."""
    if isinstance(sharding, NamedSharding):
        return NamedSharding(sharding.mesh, PartitionSpec())
    return sharding.with_memory_kind("device")


def beside(tree: Any, anchor: Any) -> Any:
    """Replicates small arrays where `anchor` is: a step leaves them there, and a state
    that started elsewhere would compile twice."""
    tree = jax.tree.map(jnp.asarray, tree)
    if not isinstance(anchor, jax.Array) or is_traced((anchor, tree)) or not anchor.committed:
        return tree
    return jax.device_put(tree, replicated(anchor.sharding))


def scalars_beside(tree: Any, anchor: Any) -> Any:
    """`beside`, for those arrays of a state that its `init` left on no particular device."""
    return jax.tree.map(
        lambda x: x if is_traced(x) or getattr(x, "committed", True) else beside(x, anchor), tree
    )
