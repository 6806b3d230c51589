"""Deals whole matrices out over a mesh, so that each is worked on by one device."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._common.indices import explicit_sharding
from optax_fused._sharding.layout import Layout, axes_of, varying_axes
from optax_fused._sharding.placement import parts

_MOST_PADDING = 8


def with_open_layout(function: Callable[..., Any], args: Any, like: Any) -> Any:
    """`function(*args)`, free to reshape what is sharded, with results sharded `like` these."""
    shardings = jax.tree.map(explicit_sharding, like)
    if not (found := jax.tree.leaves(shardings)):
        return function(*args)
    mesh = found[0].mesh
    specs = jax.tree.map(lambda x: jax.typeof(x).sharding.spec, like)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def _fewest(mesh: Any, axes: Sequence[str], count: int, is_whole: bool) -> tuple[str, ...]:
    """Of the choices of `axes` that leave each device the fewest matrices, the smallest.

    A stack is padded to the number of devices. If it `is_whole` on each, they gather that too.
    """
    choices = (c for n in range(len(axes) + 1) for c in itertools.combinations(axes, n))
    sizes = {choice: parts(mesh, choice) for choice in choices}
    allowed = (c for c, size in sizes.items() if not is_whole or size <= _MOST_PADDING * count)
    return min(allowed, key=lambda choice: (-(-count // sizes[choice]), sizes[choice]))


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, -len(x) % multiple)] + [(0, 0)] * (x.ndim - 1))


def _over_manual_axes(function: Callable[..., Array], mesh: Any, stacks: Sequence[Array]) -> Array:
    """Within the user's own `shard_map`: over the axes along which its types show no change."""
    varying = varying_axes(stacks)
    # Without `check_vma`, and under `pmap`, nothing varies by its type, not even an index.
    same = [a for a in mesh.manual_axes if a in varying_axes(lax.axis_index(a)) - varying]
    if not (axes := _fewest(mesh, same, count := len(stacks[0]), is_whole=True)):
        return function(*stacks)
    each = -(-count // parts(mesh, axes))
    own = (
        lax.dynamic_slice_in_dim(_padded(x, parts(mesh, axes)), lax.axis_index(axes) * each, each)
        for x in stacks
    )
    return lax.all_gather(function(*own), axes, tiled=True, to="invarying")[:count]  # type: ignore[no-any-return]


def _over_open_axes(
    function: Callable[..., Array], mesh: Any, layout: Layout, *stacks: Array
) -> Array:
    open_axes = sorted(layout.open_axes, key=mesh.axis_names.index)
    is_whole = layout.inner is not None and not axes_of(layout.inner)
    axes = _fewest(mesh, open_axes, count := len(stacks[0]), is_whole)
    dealt = PartitionSpec(axes or None)
    on_each = jax.shard_map(
        function, mesh=mesh, in_specs=dealt, out_specs=dealt, axis_names=set(open_axes)
    )
    return on_each(*(_padded(x, parts(mesh, axes)) for x in stacks))[:count]  # type: ignore[no-any-return]


def deal(
    function: Callable[[Array, Array], Array],
    layout: Layout,
    stack_axes: Sequence[int],
    stacks: Sequence[Array],
    scalars: Array,
) -> list[Array]:
    """Maps the matrices of equal stacks to their likes, by `function(matrices, their scalars)`.

    Args:
      function: What each device does.
      layout: That of the leaves which the stacks are from.
      stack_axes: The axes of such a leaf that count its matrices.
      stacks: Arrays of three axes.
      scalars: One for each matrix, stack after stack.
    """
    current, inner = jax.sharding.get_abstract_mesh(), layout.inner
    mesh = layout.mesh if current.empty else current
    is_open = parts(mesh, layout.open_axes) > 1
    if is_open:
        function = functools.partial(_over_open_axes, function, mesh, layout)

    def undealt(x: Array) -> Array:
        """Split as the leaves are. Left to itself, the compiler would gather them, or deal them."""
        free = PartitionSpec.UNCONSTRAINED
        is_split = inner is not None and any(inner[axis] for axis in stack_axes)
        spec = PartitionSpec(free if is_split else None, None, free, free)
        return lax.with_sharding_constraint(x, NamedSharding(mesh, spec)) if is_open else x

    # Interleaved, so that what is split along the stacks stays where it is.
    joined = undealt(jnp.stack(stacks, 1))
    flat = joined.reshape(-1, *joined.shape[2:]), scalars.reshape(len(stacks), -1).T.reshape(-1)
    result = _over_manual_axes(function, mesh, flat)
    return list(jnp.unstack(undealt(result.reshape(joined.shape)), axis=1))
