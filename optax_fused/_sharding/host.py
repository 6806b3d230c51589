"""Arrays in pinned host memory, and streaming them through the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, lax

from optax_fused._common.checks import is_traced
from optax_fused._common.indices import runs_within

KIND = "pinned_host"
#: A part is one leaf, or small ones of up to this many bytes. XLA keeps two copies in
#: flight, so with more arrays in a part both would go the same way.
_PART_BYTES = 2**22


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


def offloaded(name: str, x: Any) -> Any:
    """An array of the state that belongs on the host, wherever a restore has left it."""
    # XLA fails to compile such a move if the array is donated, which tracing does not show.
    if is_traced(x) and not holds(x) and jax.default_backend() != "cpu":
        raise ValueError(
            f"The state of {name} is offloaded, but is not in host memory. After restoring it, "
            "call jax.device_put(state, optax_fused.state_shardings(tx, params))."
        )
    return store(x)


def store_like(tree: Any, model: Any) -> Any:
    """Moves to the host what `model` has there."""
    return jax.tree.map(lambda x, old: store(x) if holds(old) else x, tree, model)


def stream(
    run: Callable[[list[int], list[dict[str, Array]]], tuple[list[dict[str, Array]], Any]],
    leaves: Sequence[dict[str, Array]],
) -> tuple[dict[int, dict[str, Array]], list[Any]]:
    """Calls `run(numbers, leaves)` on a part of the leaves at a time, with all on the device.

    `run` returns new arrays for each leaf, which go back to where the old ones came from,
    and anything else. This returns those arrays by number, and a list of the rest, both in
    the order of the calls.
    """
    away = [{name: x for name, x in leaf.items() if holds(x)} for leaf in leaves]
    sizes = [sum(x.size * x.dtype.itemsize for x in own.values()) for own in away]
    # By size, so that the part that comes in takes as long as the one that goes out.
    parts = list(
        runs_within(dict(sorted(enumerate(sizes), key=lambda pair: -pair[1])), _PART_BYTES)
    )
    written: dict[int, dict[str, Array]] = {}
    others: list[Any] = []

    def returning(number: int) -> dict[int, dict[str, Array]]:
        """The new arrays of a part that belong on the host."""
        part = parts[number] if number >= 0 else ()
        return {i: {n: x for n, x in written[i].items() if n in away[i]} for i in part}

    def note(arrays: dict[int, dict[str, Array]]) -> None:
        for i, own in arrays.items():
            written[i] = written[i] | own

    for number, part in enumerate(parts):
        coming = [away[i] for i in part]
        if number:
            # In lockstep, so that one part comes in while the last goes out, and no more.
            held = coming, returning(number - 1), returning(number - 2), others[-1]
            coming, going, gone, others[-1] = lax.optimization_barrier(held)
            note(gone | store(going))
        new, other = run(part, [leaves[i] | fetch(x) for i, x in zip(part, coming, strict=True)])
        written |= zip(part, new, strict=True)
        others.append(other)
    note(store(returning(len(parts) - 1)))
    return written, others
