"""The Pallas TPU kernel: one leaf a call, pipelined through VMEM in blocks, in place."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optax_fused._backends.base import ORIGIN, Table, Task, block_index, wrap
from optax_fused._rule import adam
from optax_fused._rule.adam import Leaf, Result

#: Elements in a block, padding included. Nine float32 operands, double-buffered, take
#: 4.5 MiB of the 16 MiB of VMEM that a kernel may use, and leave the rest to temporaries.
_BLOCK = 2**16
#: The minor axes are tiled by (8, 128) words, which is 32 rows of an 8-bit dtype.
_ROWS, _COLUMNS = 32, 128


def _block_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The largest block within the budget. Each axis is whole, or in whole tiles."""
    if len(shape) == 1:
        return (min(shape[0], _BLOCK),)
    granules = [1] * (len(shape) - 2) + [_ROWS, _COLUMNS]
    block: list[int] = []
    room = _BLOCK
    for axis in reversed(range(len(shape))):
        granule = granules[axis]
        most = max(room // math.prod(granules[:axis]) // granule, 1) * granule
        block.insert(0, min(shape[axis], most))
        room //= pl.cdiv(block[0], granule) * granule
    return tuple(block)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_leaf(task: Task, interpret: bool, table: Table, leaf: Leaf) -> Result:
    rule, original = task.rule, leaf.grad.shape
    # Leaves keep their shape, as a reshape would copy them. Only short ones gain a rank.
    if len(original) < 2 and leaf.grad.size <= _BLOCK // _ROWS:
        leaf = jax.tree.map(lambda x: x.reshape(1, -1), leaf)
    shape = leaf.grad.shape
    strides = task.strides if shape == original else (0, 1)
    block = _block_shape(shape)

    def adamw(table: Table, refs: Leaf, outputs: Result) -> None:
        row, tile, index = table.row(0), jax.tree.map(lambda ref: ref[...], refs), None
        if rule.stochastic:
            first = row.get(ORIGIN, wrap(0))
            for axis, (size, stride) in enumerate(zip(block, strides, strict=True)):
                first += pl.program_id(axis).astype(jnp.uint32) * wrap(size * stride)
            index = block_index(tile.grad, map(wrap, strides), first)
        # What a block holds past the leaf's edge is arbitrary, and is never written back.
        result = adam.apply(rule, row, index, tile)
        for ref, value in zip(*map(jax.tree.leaves, (outputs, result)), strict=True):
            ref[...] = value

    def specs(tree: Any, spec: pl.BlockSpec) -> Any:
        return jax.tree.map(lambda _: spec, tree)

    def like(x: Array) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, x.dtype, manual_axis_type=jax.typeof(leaf.grad).mat)

    output: Any = leaf.param if rule.in_place else jax.ShapeDtypeStruct(shape, rule.update_dtype)
    shapes = jax.tree.map(like, Result(output, leaf.stored))
    # The in-place operands are the last ones, in the order of the outputs.
    operands, outputs = len(jax.tree.leaves((table, leaf))), 1 + len(leaf.stored)
    aliases = {operands - outputs + i: i for i in range(0 if rule.in_place else 1, outputs)}
    if interpret and any(size % part for size, part in zip(shape, block, strict=True)):
        aliases = {}  # The interpreter would return them padded to whole blocks.
    blocked = pl.BlockSpec(block, lambda *position: position)
    (result,) = pl.pallas_call(
        adamw,
        out_shape=(shapes,),
        grid=tuple(map(pl.cdiv, shape, block)),
        in_specs=[specs(table, pl.BlockSpec(memory_space=pltpu.SMEM)), specs(leaf, blocked)],
        out_specs=(specs(shapes, blocked),),
        input_output_aliases=aliases,
        compiler_params=pltpu.CompilerParams(dimension_semantics=(pltpu.PARALLEL,) * len(shape)),
        interpret=pltpu.InterpretParams(out_of_bounds_reads="raise") if interpret else False,
    )(table, leaf)
    return jax.tree.map(lambda x: x.reshape(original), result)


def update(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, interpret: bool = False
) -> list[Result]:
    """Updates leaf `i` with row `i`."""
    return [
        _update_leaf(task, interpret, table.only(number), leaf)
        for number, (task, leaf) in enumerate(zip(tasks, leaves, strict=True))
    ]
