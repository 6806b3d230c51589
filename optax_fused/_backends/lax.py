"""The reference backend: a program on whole leaves, fused by XLA."""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import ORIGIN, Leaf, Results, Table, Task
from optax_fused._common import unstable
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.indices import block_index, explicit_sharding, wrap
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.program import GRAD, UPDATE, Program, apply, reduce

#: Up to this many small leaves of one type share a fusion on a GPU, and so a launch.
_MOST_LEAVES, _SMALL, _TINY = 8, 2**20, 2**14
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _broadcast_row(table: Table, number: Array, like: Array) -> dict[str, Array]:
    row = table.only(number).row(0)
    return {name: jnp.full_like(like, x, x.dtype) for name, x in row.items()}


def _gather_row(table: Table, number: Array, like: Array) -> dict[str, Array]:
    # On a GPU, XLA computes a scalar that several outputs use in a launch of its own. But
    # it fuses a gather, and then finds that a thread's elements all load the same address.
    numbers = jnp.full_like(like, number, number.dtype)
    return {
        name: matrix[:, column].at[numbers].get(**_IN_BOUNDS, out_sharding=explicit_sharding(like))
        for matrix, kind in zip(table.matrices, table.names, strict=True)
        for column, name in enumerate(kind)
    }


def _as_it_is(flag: Array) -> Array:
    return flag


def _for_target(target: unstable.Target) -> Callable[[Array], Array]:
    return jnp.zeros_like if target.partitioned or target.platform else _as_it_is


@jax.custom_batching.custom_vmap
def on_one_cpu(flag: Array) -> Array:
    """`flag` for a branch, or a constant false where that branch would do harm.

    Across devices it would need a collective. Under `vmap` both sides would run, and batch all.
    """
    return unstable.call_when_lowered(_for_target, _as_it_is, flag)  # type: ignore[no-any-return]


on_one_cpu.def_vmap(lambda *_: (jnp.zeros((), bool), False))


def sealed(compute: Callable[[], Any], after: Array) -> Any:
    """`compute()`, once `after` is there, in a branch that XLA fuses with nothing outside it.

    On a CPU, it drops optimization barriers before it fuses.
    """

    def never() -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))

    # No number is both, but the compiler cannot tell.
    sample = after[(0,) * after.ndim].real.astype(jnp.float32)
    return lax.cond(on_one_cpu((sample > 1) & (-sample > 0)), never, compute)


def on_arrays(
    program: Program, row: Arrays, index: Array | None, arrays: Arrays, smooth: bool = False
) -> tuple[Leaf, Leaf]:
    """`apply`, with the scalars and the update in the program's dtypes."""
    real = jnp.finfo(program.dtype).dtype
    row = {name: x if x.dtype == jnp.uint32 else x.astype(real) for name, x in row.items()}
    written, terms = apply(program.for_xla(), row, index, arrays, smooth=smooth)
    if UPDATE in written:
        written[UPDATE] = written[UPDATE].astype(program.update_dtype)
    return written, terms


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_leaf(
    program: Program, smooth: bool, table: Table, number: Array, strides: list[Array], leaf: Leaf
) -> tuple[Leaf, dict[str, Array]]:
    if smooth or not table.names:
        row = table.only(number).row(0)
    else:
        row = lax.platform_dependent(
            table, number, leaf[GRAD], cuda=_gather_row, default=_broadcast_row
        )
    index = None
    if program.streams and not smooth:
        index = block_index(leaf[GRAD], strides, 0) + row.get(ORIGIN, wrap(0))
    written, terms = on_arrays(program, row, index, leaf, smooth)
    return written, {name: reduce(name, x) for name, x in terms.items()}


def _leaves_in_a_fusion(program: Program, size: int) -> int:
    if not program.streams:
        return _MOST_LEAVES if size <= _SMALL else 1
    # A program with random bits is long, and merged copies of it compile slowly. They pay on tiny
    # leaves, whose launch is all their time, and on large ones, which share each index's hash.
    return _MOST_LEAVES if size <= _TINY else 1 if size <= _SMALL else 2


@with_standard_promotion
def run(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, smooth: bool = False
) -> Results:
    """`smooth` selects the form that has derivatives."""
    alike = collections.defaultdict(list)
    for number, (task, leaf) in enumerate(zip(tasks, leaves, strict=True)):
        alike[task.program, task.strides, leaf[GRAD].shape].append(number)

    results = {}
    for (program, whole_strides, shape), numbers in alike.items():
        size = _leaves_in_a_fusion(program, math.prod(shape))
        strides = [*map(wrap, whole_strides)] if program.streams else []
        for batch in (numbers[i : i + size] for i in range(0, len(numbers), size)):
            constants = table, [np.int32(tasks[i].row) for i in batch], strides
            # Behind the barrier, the constants are data and the batches share nothing. So
            # XLA compiles one fusion for a shape, and does not merge the batches.
            own, rows, own_strides = (
                lax.optimization_barrier(constants) if table.names else constants
            )
            for number, row in zip(batch, rows, strict=True):
                results[number] = _run_leaf(program, smooth, own, row, own_strides, leaves[number])
    written, totals = zip(*(results[number] for number in range(len(leaves))), strict=True)
    return list(written), {name: jnp.stack([leaf[name] for leaf in totals]) for name in totals[0]}
