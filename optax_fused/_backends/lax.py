"""The reference backend: the rule on whole leaves, fused by XLA."""

import collections
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import ORIGIN, Table, Task, block_index, explicit_sharding, wrap
from optax_fused._rule import adam
from optax_fused._rule.adam import Leaf, Result, Rule
from optax_fused._rule.survey import Survey, reduce

#: On a GPU, up to this many small leaves of one type share a fusion, and so a launch.
_MOST_LEAVES, _SMALL = 8, 2**20
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _row(table: Table, number: Array, like: Array, gather: bool) -> dict[str, Array]:
    if not gather:
        return table.only(number).row(0)
    # XLA computes a scalar that several outputs use in a launch of its own, but it fuses
    # a gather, and then finds that the elements of a thread all load the same address.
    numbers = jnp.full_like(like, number, number.dtype)
    return {
        name: matrix[:, column].at[numbers].get(**_IN_BOUNDS, out_sharding=explicit_sharding(like))
        for matrix, kind in zip(table.matrices, table.names, strict=True)
        for column, name in enumerate(kind)
    }


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _update_leaf(
    rule: Rule,
    smooth: bool,
    gather: bool,
    table: Table,
    number: Array,
    strides: list[Array],
    leaf: Leaf,
) -> Result:
    real = jnp.finfo(rule.dtype).dtype
    row = {
        name: x if x.dtype == jnp.uint32 else x.astype(real)
        for name, x in _row(table, number, leaf.grad, gather).items()
    }
    index = None
    if rule.stochastic and not smooth:
        index = block_index(leaf.grad, strides, row.get(ORIGIN, 0))
    if smooth:
        # The square root has no derivative at zero, where a gradient of zero leaves nu.
        row["eps_root"] += jnp.finfo(real).tiny
    return adam.apply(rule, row, index, leaf, smooth=smooth)


def update(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, smooth: bool = False
) -> list[Result]:
    """Updates leaf `i` with row `i`. `smooth` selects the form that has derivatives."""
    on_gpu = jax.default_backend() == "gpu"
    alike = collections.defaultdict(list)
    for number, (task, leaf) in enumerate(zip(tasks, leaves, strict=True)):
        alike[task, leaf.grad.shape].append(number)

    results = {}
    for (task, shape), numbers in alike.items():
        # A stochastic rule is long, and merged copies of it compile slowly.
        merge = on_gpu and math.prod(shape) <= _SMALL and not task.rule.stochastic
        size = _MOST_LEAVES if merge else 1
        strides = [*map(wrap, task.strides)] if task.rule.stochastic else []
        for batch in (numbers[i : i + size] for i in range(0, len(numbers), size)):
            # Behind the barrier, the constants are data and the batches share nothing. So
            # XLA compiles one fusion for a shape, and does not merge the batches.
            own, rows, own_strides = lax.optimization_barrier((table, [*np.int32(batch)], strides))
            for number, row in zip(batch, rows, strict=True):
                results[number] = _update_leaf(
                    task.rule, smooth, on_gpu and not smooth, own, row, own_strides, leaves[number]
                )
    return [results[number] for number in range(len(leaves))]


@functools.partial(jax.jit, static_argnums=0)
def _measure_leaf(survey: Survey, grad: Array) -> dict[str, Array]:
    return {name: reduce(name, terms) for name, terms in survey.terms(grad).items()}


def measure(survey: Survey, grads: Sequence[Array]) -> dict[str, Array]:
    """Each of the survey's reductions, as a vector with an entry for each leaf."""
    found = [_measure_leaf(survey, grad) for grad in grads]
    return {name: jnp.stack([leaf[name] for leaf in found]) for name in survey.names}
