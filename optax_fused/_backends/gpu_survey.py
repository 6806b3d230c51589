"""The Mosaic GPU kernel that reads the gradients for their norm and peaks.

Each leaf of a launch gets the same number of blocks, which stride over its tiles. XLA
adds up the blocks' totals: atomics would make the order, and so the result, vary.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from optax_fused._backends import gpu_tiles as tiles
from optax_fused._backends.gpu_launches import LANES, Span, Tuning, schedule
from optax_fused._rule.survey import Survey, combine, reduce

TUNING = Tuning(tile=2048, most_leaves=64, most_elements=2**29)
#: Blocks for the largest leaf of a launch: at most this many, and 8 tiles or more each.
_MOST_BLOCKS, _LEAST_TILES = 4096, 8


@functools.partial(jax.jit, static_argnums=range(4))
def _launch(
    survey: Survey, tile: int, spans: tuple[Span, ...], interpret: bool, grads: list[Array]
) -> dict[str, Array]:
    registers = tiles.layout(tile, grads)
    blocks = min(-(-max(span.tiles for span in spans) // _LEAST_TILES), _MOST_BLOCKS)

    def body(inputs: Any, totals: dict[str, Any], slot: Array, block: Array) -> None:
        counts, grads = inputs

        def add_tile(turn: Array, sums: dict[str, Array]) -> dict[str, Array]:
            number = block + turn * blocks
            grad = tiles.choose(
                slot, lambda i: tiles.load(grads[i], spans[i], number, registers, tile), len(spans)
            )
            return {n: combine(n, sums[n], term) for n, term in survey.terms(grad).items()}

        turns = lax.div(counts[slot] - block + (blocks - 1), np.int32(blocks))
        zeros = plgpu.layout_cast(jnp.zeros(tile, survey.dtype), registers)
        sums = lax.fori_loop(np.int32(0), turns, add_tile, dict.fromkeys(survey.names, zeros))
        for name in survey.names:
            totals[name][slot, block] = reduce(name, sums[name])

    counts = np.array([span.tiles for span in spans], np.int32)
    empty = {name: lax.empty((len(spans), blocks), survey.dtype) for name in survey.names}
    totals = tiles.run(body, (len(spans), blocks), interpret, (counts, grads), empty)
    return {name: reduce(name, total, 1) for name, total in totals.items()}


def measure(survey: Survey, grads: Sequence[Array], *, interpret: bool = False) -> dict[str, Array]:
    """Each of the survey's reductions, as a vector with an entry for each leaf."""
    flat = [grad.reshape(-1) for grad in grads]
    ragged = [i for i, grad in enumerate(flat) if grad.size % LANES]
    owners = [*range(len(flat)), *ragged]
    flat += [tiles.ragged_end(flat[i]) for i in ragged]

    parts, part_owners = [], []
    for tile, members, spans in schedule([x.dtype for x in flat], [x.size for x in flat], TUNING):
        parts.append(_launch(survey, tile, spans, interpret, [flat[i] for i in members]))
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
