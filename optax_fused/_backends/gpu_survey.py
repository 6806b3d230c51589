"""The Mosaic GPU kernel that reads the gradients for their norm and peaks.

Each block reduces a few tiles of one leaf. XLA adds up the blocks' totals: atomics would
make the order, and so the result, vary.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import gpu_tiles as tiles
from optax_fused._backends.gpu_launches import LANES, Launch, Tuning, schedule
from optax_fused._rule.survey import Survey, combine, reduce

_TUNING = Tuning(tile=2048, most_turns=16, most_leaves=64, most_elements=2**29)


@functools.partial(jax.jit, static_argnums=range(3))
def _launch(
    survey: Survey, launch: Launch, interpret: bool, grads: list[Array]
) -> dict[str, Array]:
    registers, slots = tiles.layout(launch, grads), len(launch.spans)

    def body(grads: list[Any], totals: Any, block: tiles.Block) -> None:
        def turn(tile: Array, sums: dict[str, Array]) -> dict[str, Array]:
            grad = tiles.choose(
                block.slot, lambda i: tiles.load(grads[i], launch, i, tile, registers), slots
            )
            return {n: combine(n, sums[n], term) for n, term in survey.terms(grad).items()}

        first = block.number * launch.turns
        zeros = dict.fromkeys(survey.names, tiles.zeros(launch, survey.dtype, registers))
        sums = lax.fori_loop(first, first + block.turns, turn, zeros)
        for i, name in enumerate(survey.names):
            totals[i, block.slot, block.number.astype(jnp.int32)] = reduce(name, sums[name])

    shape = len(survey.names), slots, max(map(launch.blocks, launch.spans))
    totals = tiles.run(body, launch, interpret, grads, jnp.zeros(shape, survey.dtype))
    return {name: reduce(name, totals[i], 1) for i, name in enumerate(survey.names)}


def measure(survey: Survey, grads: Sequence[Array], *, interpret: bool = False) -> dict[str, Array]:
    """Each of the survey's reductions, as a vector with an entry for each leaf."""
    flat = [grad.reshape(-1) for grad in grads]
    ragged = [i for i, grad in enumerate(flat) if grad.size % LANES]
    owners = [*range(len(flat)), *ragged]
    flat += [tiles.ragged_end(flat[i]) for i in ragged]

    parts, part_owners = [], []
    for launch, members in schedule((x.dtype, x.size, _TUNING) for x in flat):
        parts.append(_launch(survey, launch, interpret, [flat[i] for i in members]))
        part_owners += [owners[i] for i in members]

    # A leaf has up to three parts. Missing ones point at a zero past the last.
    slots: list[list[int]] = [[] for _ in grads]
    for part, owner in enumerate(part_owners):
        slots[owner].append(part)
    columns = np.array([(s + [len(part_owners)] * 2)[:3] for s in slots], np.int32).T

    def gather(name: str) -> Array:
        values = jnp.concatenate([*(part[name] for part in parts), jnp.zeros(1, survey.dtype)])
        return functools.reduce(functools.partial(combine, name), (values[c] for c in columns))

    return {name: gather(name) for name in survey.names}
