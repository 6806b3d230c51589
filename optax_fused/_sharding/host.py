"""Arrays in pinned host memory, and streaming them through the device."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax import Array, lax

KIND = "pinned_host"
#: A part is at most this many bytes, unless one leaf is larger.
_PART_BYTES = 2**25
#: While one part is computed, the next comes in and the last goes out.
_IN_FLIGHT = 3


def holds(x: Any) -> bool:
    """Whether `x` is a JAX array in host memory."""
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def is_asked(hint: Any) -> bool:
    """Whether a sharding names the host's memory."""
    return (getattr(hint, "memory_kind", None) or "").endswith("_host")


def fetch(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.device_put(x, jax.memory.Space.Device) if holds(x) else x, tree
    )


def store(tree: Any) -> Any:
    return jax.tree.map(lambda x: x if holds(x) else jax.device_put(x, jax.memory.Space.Host), tree)


def store_like(tree: Any, model: Any) -> Any:
    """Moves to the host what `model` has there."""
    return jax.tree.map(lambda x, old: store(x) if holds(old) else x, tree, model)


def _parts(sizes: Sequence[int]) -> Iterator[list[int]]:
    part: list[int] = []
    taken = 0
    for number, size in enumerate(sizes):
        if part and taken + size > _PART_BYTES:
            yield part
            part, taken = [], 0
        part.append(number)
        taken += size
    yield part


def stream(
    run: Callable[[list[int], list[dict[str, Array]]], tuple[list[dict[str, Array]], Any]],
    leaves: Sequence[dict[str, Array]],
) -> list[tuple[list[int], list[dict[str, Array]], Any]]:
    """Calls `run(numbers, leaves)` on a part of the leaves at a time, with all on the device.

    `run` returns new arrays for each leaf, which go back to where the old ones came from,
    and anything else. This returns the numbers and those two for each part.
    """
    away = [{name: x for name, x in leaf.items() if holds(x)} for leaf in leaves]
    sizes = [sum(x.size * x.dtype.itemsize for x in own.values()) for own in away]
    done: list[tuple[list[int], list[dict[str, Array]], Any]] = []
    for part in _parts(sizes):
        coming = [away[i] for i in part]
        if len(done) >= _IN_FLIGHT:
            # Or XLA would fetch every part at once.
            numbers, written, rest = done[-_IN_FLIGHT]
            gone = [{n: x for n, x in leaf.items() if holds(x)} for leaf in written]
            coming, gone, rest = lax.optimization_barrier((coming, gone, rest))
            done[-_IN_FLIGHT] = numbers, [a | b for a, b in zip(written, gone, strict=True)], rest
        written, rest = run(part, [leaves[i] | fetch(x) for i, x in zip(part, coming, strict=True)])
        written = [
            {name: store(x) if name in away[i] else x for name, x in leaf.items()}
            for i, leaf in zip(part, written, strict=True)
        ]
        done.append((part, written, rest))
    return done
