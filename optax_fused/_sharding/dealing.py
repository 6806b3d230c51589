"""Deals whole matrices out over a mesh, so that each is worked on by one device."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._common.indices import explicit_sharding
from optax_fused._sharding.placement import parts


def with_open_layout(function: Callable[..., Any], args: Any, like: Any) -> Any:
    """`function(*args)`, free to reshape what is sharded, with results sharded `like` these."""
    shardings = jax.tree.map(explicit_sharding, like)
    if not (found := jax.tree.leaves(shardings)):
        return function(*args)
    mesh = found[0].mesh
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def _fewest(mesh: Any, axes: Sequence[str], count: int) -> tuple[str, ...]:
    """Of the choices of `axes` that leave each device the fewest matrices, the smallest."""
    choices = (c for n in range(len(axes) + 1) for c in itertools.combinations(axes, n))
    return min(choices, key=lambda c: (-(-count // parts(mesh, c)), parts(mesh, c)))


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def _over_manual_axes(function: Callable[..., Array], mesh: Any, stacks: Sequence[Array]) -> Array:
    """Within the user's own `shard_map`: over the axes along which its types show no change."""
    varying = {axis for x in stacks for axis in jax.typeof(x).mat.varying}
    # Without `check_vma`, and under `pmap`, nothing varies by its type, not even an index.
    same = [a for a in mesh.manual_axes if a in jax.typeof(lax.axis_index(a)).mat.varying - varying]
    if not (axes := _fewest(mesh, same, count := len(stacks[0]))):
        return function(*stacks)
    each = -(-count // parts(mesh, axes))
    own = (
        lax.dynamic_slice_in_dim(_padded(x, parts(mesh, axes)), lax.axis_index(axes) * each, each)
        for x in stacks
    )
    return lax.all_gather(function(*own), axes, tiled=True, to="invarying")[:count]  # type: ignore[no-any-return]


def _over_open_axes(function: Callable[..., Array], mesh: Any, *stacks: Array) -> Array:
    open_axes = [axis for axis in mesh.axis_names if axis not in mesh.manual_axes]
    if parts(mesh, open_axes) == 1:
        return function(*stacks)
    axes = _fewest(mesh, open_axes, count := len(stacks[0]))
    devices, free = parts(mesh, axes), PartitionSpec.UNCONSTRAINED
    # Until it is dealt, the stack is split as its leaves are, or else the compiler would gather
    # them. But one that is mostly padding must never be whole on a device.
    spec = PartitionSpec(None, free, free) if 2 * count > devices else PartitionSpec(None, axes)

    def undealt(x: Array) -> Array:
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec))  # type: ignore[no-any-return]

    first, *others = (_padded(x, devices) for x in stacks)
    dealt = PartitionSpec(axes or None)
    on_each = jax.shard_map(
        function, mesh=mesh, in_specs=dealt, out_specs=dealt, axis_names=set(open_axes)
    )
    return undealt(on_each(undealt(first), *others))[:count]


def deal(function: Callable[..., Array], mesh: Any, *stacks: Array) -> Array:
    """`function(*stacks)`, which maps each matrix of the first stack on its own to its like."""
    if not (current := jax.sharding.get_abstract_mesh()).empty:
        mesh = current
    return _over_manual_axes(lambda *own: _over_open_axes(function, mesh, *own), mesh, stacks)
