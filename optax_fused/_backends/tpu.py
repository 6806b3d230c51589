"""The Pallas TPU kernel: one leaf a call, pipelined through VMEM in blocks, in place."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from optax_fused._backends import lax as reference
from optax_fused._backends.base import ORIGIN, Leaf, Results, Table, Task
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.indices import block_index, strides_of, wrap
from optax_fused._formats.minifloat import from_float16_bits, to_float16_bits
from optax_fused._pipeline.program import GRAD, UPDATE, Program, apply

#: Elements in a block, padding included. Twelve float32 operands, double-buffered, take
#: 6 MiB of the 16 MiB of VMEM that a kernel may use, and leave the rest to temporaries.
_BLOCK = 2**16
#: The minor axes are tiled by (8, 128) words, which is 32 rows of an 8-bit dtype.
_ROWS, _COLUMNS = 32, 128


def _block_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """The largest block within the budget. Each axis is whole, or in whole tiles."""
    granules = [1] * (len(shape) - 2) + [_ROWS, _COLUMNS]
    block: list[int] = []
    room = _BLOCK
    for axis in reversed(range(len(shape))):
        granule = granules[axis]
        most = max(room // math.prod(granules[:axis]) // granule, 1) * granule
        block.insert(0, min(shape[axis], most))
        room //= pl.cdiv(block[0], granule) * granule
    return tuple(block)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_leaf(
    program: Program, strides: tuple[int, ...], interpret: bool, table: Table, leaf: Leaf
) -> Leaf:
    shape = original = leaf[GRAD].shape
    # A reshape would copy a matrix, but a vector becomes rows: its blocks would be padded.
    if len(shape) < 2:
        size = leaf[GRAD].size
        shape = (1, size) if size % _COLUMNS else (size // _COLUMNS, _COLUMNS)
        strides = strides_of(shape)
    block = _block_shape(shape)

    dtypes: dict[str, Any] = {name: x.dtype for name, x in leaf.items()}
    dtypes[UPDATE] = program.update_dtype
    # No TPU loads float16, so those arrays travel as their bits.
    passed = {n: jnp.uint16 if dtype == jnp.float16 else dtype for n, dtype in dtypes.items()}
    operands = {n: lax.bitcast_convert_type(x.reshape(shape), passed[n]) for n, x in leaf.items()}

    def optimizer_step(table: Table, refs: Leaf, outputs: Leaf) -> None:
        row, index = table.row(0), None
        tile = {
            name: from_float16_bits(ref[...]) if dtypes[name] == jnp.float16 else ref[...]
            for name, ref in refs.items()
        }
        if program.streams:
            first = row.get(ORIGIN, wrap(0))
            for axis, (size, stride) in enumerate(zip(block, strides, strict=True)):
                first += pl.program_id(axis).astype(jnp.uint32) * wrap(size * stride)
            index = block_index(tile[GRAD], map(wrap, strides), first)
        # What a block holds past the leaf's edge is arbitrary, and is never written back.
        for name, x in apply(program, row, index, tile)[0].items():
            is_half = dtypes[name] == jnp.float16
            outputs[name][...] = to_float16_bits(x) if is_half else x.astype(dtypes[name])

    def specs(tree: Any, spec: pl.BlockSpec) -> Any:
        return jax.tree.map(lambda _: spec, tree)

    varying = jax.typeof(leaf[GRAD]).mat
    shapes = {
        name: jax.ShapeDtypeStruct(shape, passed[name], manual_axis_type=varying)
        for name in program.writes
    }
    aliases = {
        len(table.matrices) + sorted(leaf).index(name): sorted(shapes).index(name)
        for name in program.rewrites
    }
    if interpret and any(size % part for size, part in zip(shape, block, strict=True)):
        aliases = {}  # The interpreter would return them padded to whole blocks.
    blocked = pl.BlockSpec(block, lambda *position: position)
    (written,) = pl.pallas_call(
        optimizer_step,
        out_shape=(shapes,),
        grid=tuple(map(pl.cdiv, shape, block)),
        in_specs=[specs(table, pl.BlockSpec(memory_space=pltpu.SMEM)), specs(leaf, blocked)],
        out_specs=(specs(shapes, blocked),),
        input_output_aliases=aliases,
        compiler_params=pltpu.CompilerParams(dimension_semantics=(pltpu.PARALLEL,) * len(shape)),
        interpret=pltpu.InterpretParams(out_of_bounds_reads="raise") if interpret else False,
    )(table, operands)
    return {n: lax.bitcast_convert_type(x, dtypes[n]).reshape(original) for n, x in written.items()}


@with_standard_promotion
def run(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, interpret: bool = False
) -> Results:
    """XLA takes the totals: its launches cost next to nothing on a TPU."""
    written: list[Leaf] = [
        _run_leaf(program, strides, interpret, table.only(row), leaf) if program.writes else {}
        for (program, strides, row), leaf in zip(tasks, leaves, strict=True)
    ]
    return written, reference.run(tasks, table, leaves)[1] if tasks[0].program.totals else {}
