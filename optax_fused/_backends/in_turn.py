"""lax on a CPU, for programs that write narrow arrays: a part of the leaves at a time.

There, XLA gives each output a loop of its own, which computes all that it needs anew. It also
copies what two of them read, for all leaves at once. So the narrow outputs leave the program in
shared words, and each part runs in a branch that waits for the last.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import lax as reference
from optax_fused._backends.base import Leaf, Results, Table, Task, in_order
from optax_fused._common.indices import runs_within
from optax_fused._pipeline.program import GRAD

_PARTS = 16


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


def _run_part(
    tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf], last: Array
) -> tuple[Results, Array]:
    written, totals = jax.eval_shape(lambda *args: reference.run(tasks, *args), table, leaves)

    def compute() -> Any:
        written, totals = reference.run(tasks, table, leaves)
        return [*map(_joined, written)], totals

    words, totals = reference.sealed(compute, last)
    return ([*map(_parted, words, written)], totals), jax.tree.leaves((totals, words))[-1]


def run(tasks: Sequence[Task], table: Table, leaves: Sequence[Leaf]) -> Results:
    """For leaves that are neither sharded nor empty."""
    sizes = {number: leaf[GRAD].size for number, leaf in enumerate(leaves)}
    done, last = [], leaves[0][GRAD]
    for part in runs_within(sizes, sum(sizes.values()) // _PARTS):
        own = [tasks[i] for i in part], table, [leaves[i] for i in part]
        results, last = _run_part(*own, last)
        done.append((part, results))
    return in_order(done)
