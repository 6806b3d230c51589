"""How a leaf is split over devices, as far as tracing shows or the user has said."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from optax_fused._common.indices import explicit_sharding, strides_of, wrap
from optax_fused._sharding import placement
from optax_fused._sharding.placement import Split, parts


def axes_of(split: Split) -> tuple[str, ...]:
    return tuple(sorted(axis for entry in split for axis in entry))


def spec_of(split: Split) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in split))


def varying_axes(tree: Any) -> frozenset[str]:
    """The axes of the user's `shard_map` over which any of the arrays varies, by its type."""
    return frozenset(axis for x in jax.tree.leaves(tree) for axis in jax.typeof(x).mat.varying)


def _mappable(mesh: Any) -> list[str]:
    """The axes that a `shard_map` takes by default: not those that a `vmap` is spread over."""
    axes: list[str] = []
    current = jax.sharding.get_abstract_mesh()
    probe = jax.shard_map(
        lambda: axes.extend(jax.sharding.get_abstract_mesh().manual_axes),
        mesh=mesh if current.empty else current,
        in_specs=(),
        out_specs=None,
    )
    # Newer JAX refuses a `shard_map` with no axis left.
    with contextlib.suppress(ValueError):
        jax.eval_shape(probe)
    return axes


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: Any
    #: The split that the user's own `shard_map` or `pmap` has made already.
    outer: Split
    #: The split of the array that we see, or `None` if the compiler decides it.
    inner: Split | None
    #: The strides of the unsharded leaf.
    strides: tuple[int, ...]
    #: On an Explicit mesh, the sharding of the leaf's state, as a type. Work is done there.
    typed: NamedSharding | None

    @property
    def open_axes(self) -> frozenset[str]:
        """The mesh axes that a kernel still needs a `shard_map` over."""
        axes = _mappable(self.mesh) if self.mesh.explicit_axes else self.mesh.axis_names
        return frozenset(axes) - frozenset(self.mesh.manual_axes)

    @property
    def is_on_one_device(self) -> bool:
        """As far as tracing shows, and with no mesh axes in the types of its arrays."""
        mesh = self.mesh
        return bool(mesh.empty or (mesh.size == 1 and len(mesh.auto_axes) == len(mesh.axis_names)))

    def shard_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.inner is None:
            return shape
        return tuple(n // parts(self.mesh, e) for n, e in zip(shape, self.inner, strict=True))

    def origin(self, split: Split, shape: tuple[int, ...]) -> Array:
        """How far `split` moves this device's shard, of `shape`, in the unsharded leaf."""
        origin = jnp.zeros((), jnp.uint32)
        for entry, size, stride in zip(split, shape or (1,), self.strides or (1,), strict=False):
            if entry:
                origin += lax.axis_index(entry).astype(jnp.uint32) * wrap(size * stride)
        return origin


def find(array: Any, hint: placement.Hint, count: Array, has_members: bool = False) -> Layout:
    """The layout of a leaf whose state is `array`, in a state whose step count is `count`."""
    aval = jax.typeof(array)
    mesh = placement.mesh_of(array, hint)
    shape, manual = aval.shape, mesh.manual_axes
    open_axes, typed = set(mesh.axis_names) - set(manual), explicit_sharding(array)
    if hint is None or mesh.empty:
        # What varies over an axis is split over it, unless the whole optimizer varies.
        varying = aval.mat.varying - jax.typeof(count).mat.varying
        outer = placement.split(
            PartitionSpec(tuple(a for a in manual if a in varying)), len(shape), manual
        )
        known = parts(mesh, mesh.auto_axes) == 1
        inner = placement.split(aval.sharding.spec, len(shape), open_axes) if known else None
    else:
        spec = placement.spec_of(hint)
        outer = placement.split(spec, len(shape), manual)
        # Under pmap, a scalar is a shard of a vector.
        inner = placement.split(spec, len(shape), open_axes)[: len(shape)]
        if has_members and typed is not None:
            # The state of a chain's members is not here, so `array` may be a replicated parameter.
            wanted, found = (
                placement.split(x, len(shape), mesh.explicit_axes) for x in (spec, typed.spec)
            )
            if wanted[: len(shape)] != found:
                typed = NamedSharding(typed.mesh, spec_of(wanted))
    whole = [n * parts(mesh, entry) for n, entry in zip(shape, outer, strict=False)]
    return Layout(mesh, outer, inner, strides_of(whole), typed)
