"""Applies updates that other transformations have changed: rounds once, and averages."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from optax_fused._backends.base import Leaf
from optax_fused._common.checks import widened, with_standard_promotion
from optax_fused._engine import dispatch
from optax_fused._engine.stepping import noise_columns
from optax_fused._formats import Float32
from optax_fused._formats.base import Arrays
from optax_fused._pipeline import noise
from optax_fused._pipeline.program import AVERAGE, GRAD, PARAM
from optax_fused._pipeline.step import Finish, Step
from optax_fused._rules.base import Identity
from optax_fused._sharding.layout import Layout


class Unfinished(NamedTuple):
    """A parameter, with its update in the gradient's place, and any residual or average."""

    arrays: Leaf
    id: int
    rounding: str | None
    layout: Layout


@with_standard_promotion
def finish(leaves: Sequence[Unfinished], seed: Array, count: Array, columns: Arrays) -> list[Leaf]:
    """Ends the step `count` of an optimizer with this seed, as its own last pass would."""
    works = []
    for arrays, _, rounding, layout in leaves:
        dtype = arrays[PARAM].dtype
        last = Finish(
            param_dtype=dtype,
            update_dtype=dtype if arrays[GRAD].dtype == dtype else widened(dtype),
            in_place=True,
            rounding=rounding,
            average_dtype=arrays[AVERAGE].dtype if AVERAGE in arrays else None,
        )
        works.append(dispatch.Work(Step(widened(dtype), Identity(), Float32(()), last), layout))
    keys = noise.fold(seed, jnp.array([leaf.id for leaf in leaves], jnp.int32))
    columns = {**columns, "step_size": jnp.ones(len(leaves), jnp.float32)}
    columns |= noise_columns(works, keys, count)
    return dispatch.run(works, columns, [leaf.arrays for leaf in leaves])[0]
