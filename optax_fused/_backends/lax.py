"""The reference backend: the rule on whole leaves, fused by XLA."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends.base import ORIGIN, Table, Task, block_index
from optax_fused._rule import adam
from optax_fused._rule.adam import Leaf, Result
from optax_fused._rule.survey import Survey, reduce


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update_leaf(task: Task, smooth: bool, table: Table, number: Array, leaf: Leaf) -> Result:
    # Behind the barrier the row number is data. So leaves of one shape share one compiled
    # fusion, and XLA neither merges them nor repeats the table's arithmetic in each.
    table, number = lax.optimization_barrier((table, number))
    rule = task.rule
    real = jnp.finfo(rule.dtype).dtype
    row = {
        name: x if x.dtype == jnp.uint32 else x.astype(real)
        for name, x in table.only(number).row(0).items()
    }
    index = None
    if rule.stochastic and not smooth:
        index = block_index(leaf.grad.shape, task.strides, row.get(ORIGIN, 0))
    if smooth:
        # The square root has no derivative at zero, where a gradient of zero leaves nu.
        row["eps_root"] += jnp.finfo(real).tiny
    return adam.apply(rule, row, index, leaf, smooth=smooth)


def update(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], *, smooth: bool = False
) -> list[Result]:
    """Updates leaf `i` with row `i`. `smooth` selects the form that has derivatives."""
    return [
        _update_leaf(task, smooth, table, np.uint32(number), leaf)
        for number, (task, leaf) in enumerate(zip(tasks, leaves, strict=True))
    ]


@functools.partial(jax.jit, static_argnums=0)
def _measure_leaf(survey: Survey, grad: Array) -> dict[str, Array]:
    return {name: reduce(name, terms) for name, terms in survey.terms(grad).items()}


def measure(survey: Survey, grads: Sequence[Array]) -> dict[str, Array]:
    """Each of the survey's reductions, as a vector with an entry for each leaf."""
    found = [_measure_leaf(survey, grad) for grad in grads]
    return {name: jnp.stack([leaf[name] for leaf in found]) for name in survey.names}
