"""The mechanics of a Mosaic GPU launch: finding a block's tiles, and loading them."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends.gpu.launches import LANES, Launch
from optax_fused._common.indices import wrap


class Block(NamedTuple):
    """A block's share of a launch, in uint32 apart from `slot`."""

    slot: Array
    #: Its number among the slot's blocks.
    number: Array
    #: How many tiles it takes.
    turns: Array
    #: Where the slot's span starts.
    start: Array


def _locate(block: Array, launch: Launch) -> Block:
    first_block = first_slot = 0
    found: list[Array] = []
    for span, run in itertools.groupby(launch.spans):
        within, size = block - wrap(first_block), wrap(launch.blocks(span))
        here = [lax.div(within, size) + wrap(first_slot), lax.rem(within, size)]
        here += [jnp.asarray(wrap(span.tiles)), jnp.asarray(wrap(span.start))]
        reached = block >= wrap(first_block)
        found = [*map(functools.partial(lax.select, reached), here, found)] if found else here
        count = len(list(run))
        first_block += count * launch.blocks(span)
        first_slot += count
    slot, number, tiles, start = found
    turns = jnp.minimum(tiles - number * launch.turns, launch.turns)
    return Block(slot.astype(jnp.int32), number, turns, start)


def layout(launch: Launch, arrays: Any) -> Any:
    """A register layout in which each thread moves up to 16 bytes at a time."""
    widest = max(x.dtype.itemsize for x in jax.tree.leaves(arrays))
    vector = min(16 // widest, launch.tile // LANES)
    return plgpu.Layout.WG_STRIDED((launch.tile,), vec_size=vector)


def windows(refs: Any, launch: Launch, slot: int, tile: Array) -> list[Any]:
    """Tile number `tile` of the slot's span, in each of the slot's arrays."""
    span = launch.spans[slot]
    huge = span.size >= 2**31
    with jax.enable_x64() if huge else contextlib.nullcontext():
        first = tile.astype(jnp.int64 if huge else jnp.int32) * launch.tile + span.start
        return [ref.at[pl.ds(first, launch.tile)] for ref in jax.tree.leaves(refs)]


def load(refs: Any, launch: Launch, slot: int, tile: Array, registers: Any) -> Any:
    values = [
        plgpu.load(window, layout=registers, optimized=False)
        for window in windows(refs, launch, slot, tile)
    ]
    # Or LLVM merges the slots' loads, forgets their alignment, and loads element by element.
    lax.optimization_barrier(tile)
    return jax.tree.unflatten(jax.tree.structure(refs), values)


def zeros(launch: Launch, dtype: Any, registers: Any) -> Array:
    return plgpu.layout_cast(jnp.zeros(launch.tile, dtype), registers)


def choose(slot: Array, branch: Callable[[int], Any], count: int) -> Any:
    """`branch(slot)`: a kernel cannot index its operands, so each has its own branch."""
    return lax.switch(slot, [lambda i=i: branch(i) for i in range(count)])


def run(
    body: Callable[[Any, Any, Block], None],
    launch: Launch,
    interpret: bool,
    inputs: Any,
    in_place: Any,
) -> Any:
    """Calls `body(input_refs, in_place_refs, block)`, and returns the new `in_place`."""
    tree = jax.tree.structure((inputs, in_place))

    def optimizer_step(*refs: Any) -> None:
        read, written = jax.tree.unflatten(tree, refs)
        body(read, written, _locate(lax.axis_index("block").astype(jnp.uint32), launch))

    kernel = plgpu.kernel(
        optimizer_step,
        grid=(launch.grid,),
        grid_names=("block",),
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
