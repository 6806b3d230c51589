"""What the two Mosaic GPU kernels share: the launch itself, and access to tiles."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends.gpu_launches import LANES, Span


def layout(tile: int, arrays: Any) -> Any:
    """A register layout in which each thread moves up to 16 bytes at a time."""
    widest = max(x.dtype.itemsize for x in jax.tree.leaves(arrays))
    return plgpu.Layout.WG_STRIDED((tile,), vec_size=min(16 // widest, tile // LANES))


def window(ref: Any, span: Span, number: Array, tile: int) -> Any:
    """Tile `number` of the span."""
    huge = span.size >= 2**31
    with jax.enable_x64() if huge else contextlib.nullcontext():
        first = number.astype(jnp.int64 if huge else jnp.int32) * tile + span.start
        return ref.at[pl.ds(first, tile)]


def load(ref: Any, span: Span, number: Array, registers: Any, tile: int) -> Array:
    return plgpu.load(window(ref, span, number, tile), layout=registers, optimized=False)


def choose(slot: Array, branch: Callable[[int], Any], count: int) -> Any:
    """`branch(slot)`: a kernel cannot index its operands, so each has its own branch."""
    return lax.switch(slot, [lambda i=i: branch(i) for i in range(count)])


def ragged_end(flat: Array) -> Array:
    """The elements past the last whole tile, padded to one: Mosaic GPU masks nothing."""
    rest = flat.size % LANES
    return jnp.pad(flat[flat.size - rest :], (0, LANES - rest))


def run(
    body: Callable[..., None], grid: Sequence[int], interpret: bool, inputs: Any, in_place: Any
) -> Any:
    """Calls `body(input_refs, in_place_refs, *block)`, and returns the new `in_place`."""
    names = tuple(f"block{axis}" for axis in range(len(grid)))
    tree = jax.tree.structure((inputs, in_place))

    def adamw(*refs: Any) -> None:
        body(*tree.unflatten(refs), *map(lax.axis_index, names))

    kernel = plgpu.kernel(
        adamw,
        grid=tuple(grid),
        grid_names=names,
        interpret=plgpu.InterpretGPUParams() if interpret else None,
        compiler_params=plgpu.CompilerParams(
            # Square roots to 1 ulp and quotients to 2, as in XLA's own GPU code.
            approx_math=True,
            # Each element is loaded and stored by one thread, and by no other.
            unsafe_no_auto_barriers=True,
            # Lowers twice as fast as the default, and takes one element a thread.
            lowering_semantics=plgpu.LoweringSemantics.Lane,
        ),
    )

    def call(refs: Any) -> None:
        kernel(*jax.tree.leaves((inputs, refs)))

    return pl.run_state(call)(in_place)
