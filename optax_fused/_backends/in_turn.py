"""lax on a CPU, for programs that would need temporaries: a part of the leaves at a time.

There, XLA gives each output a loop of its own, which computes all that it needs anew. What one
loop reads and another overwrites, it copies, for all leaves at once. So a part's outputs are
written in stages, each in a branch that waits for the last, and the narrow outputs of one stage
leave it in shared words.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import lax as reference
from optax_fused._backends.base import Leaf, Results, Table, Task, in_order
from optax_fused._common.indices import runs_within
from optax_fused._formats.base import Arrays
from optax_fused._pipeline.program import AVERAGE, GRAD, PARAM, RESIDUAL, UPDATE

_PARTS, _CACHED = 16, 2**20
#: An output needs the old arrays of its own stage and of later ones. The slots come last.
_STAGES, _SLOTS = {AVERAGE: 0, PARAM: 1, RESIDUAL: 1, UPDATE: 1}, 2


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


def _pairs(leaf: Leaf) -> list[tuple[str, str]]:
    narrow = [name for name, x in leaf.items() if x.dtype.itemsize <= 2]
    return list(zip(narrow[::2], narrow[1::2], strict=False))


def _joined(leaf: Leaf) -> Leaf:
    """Each pair of narrow arrays in one word, under the first one's name."""
    result = dict(leaf)
    for first, second in _pairs(leaf):
        high, low = (
            lax.bitcast_convert_type(leaf[n], _unsigned(leaf[n].dtype)) for n in (first, second)
        )
        result[first] = high.astype(jnp.uint32) << 16 | low.astype(jnp.uint32)
        del result[second]
    return result


def _parted(words: Leaf, like: Leaf) -> Leaf:
    result = dict(words)
    for first, second in _pairs(like):
        for name, bits in (first, words[first] >> 16), (second, words[first]):
            dtype = like[name].dtype
            result[name] = lax.bitcast_convert_type(bits.astype(_unsigned(dtype)), dtype)
    return result


def _stages(leaf: Leaf) -> dict[str, int]:
    # One loop compiles sooner than two, and is as fast while its words stay in the cache.
    if len(leaf) == 2 and _pairs(leaf) and all(x.size <= _CACHED for x in leaf.values()):
        return dict.fromkeys(leaf, _SLOTS)
    return {name: _STAGES.get(name, _SLOTS) for name in leaf}


def _at_stage(stage: int, leaf: Leaf) -> Leaf:
    return {name: leaf[name] for name, own in _stages(leaf).items() if own == stage}


def _totals(tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf]) -> Arrays:
    """XLA writes each term to memory before it adds them up, unless the reduction is plain."""

    def exact() -> Arrays:
        return reference.run(tasks, table, leaves)[1]

    pairs = zip(tasks, leaves, strict=True)
    quick = [task.program.quick_totals(table.row(task.row), leaf) for task, leaf in pairs]
    if not all(quick):
        return exact()
    stacked = {name: jnp.stack([leaf[name] for leaf in quick]) for name in quick[0]}
    is_finite = jnp.isfinite(jnp.stack([*stacked.values()])).all()
    is_finite = reference.on_one_cpu(is_finite)
    return lax.cond(is_finite, lambda: stacked, exact)  # type: ignore[no-any-return]


def _run_part(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], last: Array
) -> tuple[Results, Array]:
    shapes, totals = jax.eval_shape(lambda *args: reference.run(tasks, *args), table, leaves)
    if totals:
        totals = reference.sealed(lambda: _totals(tasks, table, leaves), last)
        last = next(iter(totals.values()))

    def compute(stage: int) -> list[Leaf]:
        return [_joined(_at_stage(stage, x)) for x in reference.run(tasks, table, leaves)[0]]

    written: list[Leaf] = [{} for _ in leaves]
    for stage in sorted({stage for leaf in shapes for stage in _stages(leaf).values()}):
        words = reference.sealed(functools.partial(compute, stage), last)
        for leaf, own, like in zip(written, words, shapes, strict=True):
            leaf |= _parted(own, _at_stage(stage, like))
        last = jax.tree.leaves(words)[-1]
    return (written, totals), last


def run(tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf]) -> Results:
    """For leaves that are neither sharded nor empty."""
    sizes = {number: leaf[GRAD].size for number, leaf in enumerate(leaves)}
    done, last = [], leaves[0][GRAD]
    for part in runs_within(sizes, sum(sizes.values()) // _PARTS):
        own = [tasks[i] for i in part], table, [leaves[i] for i in part]
        results, last = _run_part(*own, last)
        done.append((part, results))
    return in_order(done)
