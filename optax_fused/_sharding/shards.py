"""Running code on each shard of some leaves, and joining what it finds."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._formats.base import Arrays
from optax_fused._pipeline.program import PEAK
from optax_fused._sharding import placement
from optax_fused._sharding.layout import Layout, spec_of, varying_axes


def _reshard_to(x: Array, layout: Layout) -> Array:
    """Gives `x` the layout's split on the Explicit axes, which `shard_map` insists on."""
    if not layout.mesh.explicit_axes or layout.inner is None:
        return x
    split = placement.split(spec_of(layout.inner), x.ndim, layout.mesh.explicit_axes)
    return jax.sharding.reshard(x, NamedSharding(layout.mesh, spec_of(split)))


def _varying_like(results: Any, inputs: Any) -> Any:
    """An unchecked `shard_map` forgets over which axes of an outer one its results vary."""
    axes = tuple(sorted(varying_axes(inputs)))
    return lax.pcast(results, axes, to="varying") if axes else results


def on_each(
    function: Callable[[Any, list[Any]], tuple[list[Any], Any]],
    layouts: Sequence[Layout],
    shared: Any,
    leaves: Sequence[Any],
) -> tuple[list[Any], Any]:
    """Calls `function(shared, leaves)` on each shard. Its second result is replicated."""
    mesh, axes = layouts[0].mesh, layouts[0].open_axes
    if not axes:
        return function(shared, list(leaves))
    specs = [spec_of(layout.inner or ()) for layout in layouts]
    placed = [
        {name: _reshard_to(x, layout) for name, x in leaf.items()}
        for layout, leaf in zip(layouts, leaves, strict=True)
    ]
    written, totals = jax.shard_map(
        function,
        mesh=mesh,
        in_specs=(PartitionSpec(), specs),
        out_specs=(specs, PartitionSpec()),
        axis_names=axes,
        check_vma=False,
    )(shared, placed)
    pairs = zip(written, placed, strict=True)
    written = [_varying_like(new, (shared, old)) for new, old in pairs]
    return written, _varying_like(totals, (shared, placed))


def join_totals(totals: Arrays, axes: tuple[str, ...]) -> dict[str, Array]:
    """The totals of whole leaves, from those of their shards along `axes`."""
    if not axes:
        return dict(totals)
    return {
        name: lax.pmax(lax.stop_gradient(x), axes) if name == PEAK else lax.psum(x, axes)
        for name, x in totals.items()
    }
