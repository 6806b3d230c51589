"""How a compiled step is timed."""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

#: Takes the values that a step carries, and returns the next ones.
Step = Callable[[Any], Any]
#: The steps of a round: whole cycles of the cases that accumulate.
_ROUND = 32
_SLOW_MS = 80


class Compiled(NamedTuple):
    function: Any
    seconds: float


def compile_fresh(function: Callable[..., Any], donated: tuple[int, ...], *args: Any) -> Compiled:
    """Traces, lowers and compiles, with nothing cached from earlier cases."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function, donate_argnums=donated).lower(*args).compile()
    return Compiled(compiled, time.perf_counter() - start)


def wall_ms(
    step: Step, carry: Any, wait: Step = jax.block_until_ready, cycle: int = 1
) -> tuple[float, Any]:
    """The median over 3 rounds, each of 32 queued steps, or 2 slow ones, and one wait.

    A round is at least one `cycle` of calls that differ in their work.
    """

    def one_round(steps: int) -> float:
        nonlocal carry
        start = time.perf_counter()
        for _ in range(steps):
            carry = step(carry)
        wait(carry)
        return (time.perf_counter() - start) * 1000 / steps

    one_round(1)
    steps = _ROUND if one_round(1) < _SLOW_MS else max(2, cycle)
    return statistics.median(one_round(steps) for _ in range(3)), carry


def device_ms(step: Step, carry: Any, steps: int = 8) -> tuple[float | None, int | None]:
    """The summed time and the number of one step's kernels and copies, from the profiler."""
    if jax.default_backend() == "cpu":
        return None, None
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(steps):
                carry = jax.block_until_ready(step(carry))
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    durations = [
        event.duration_ns
        for plane in profile.planes
        if plane.name in ("/device:GPU:0", "/device:TPU:0")
        for line in plane.lines
        if line.name.startswith(("Stream", "XLA Ops"))
        for event in line.events
    ]
    return sum(durations) / steps / 1e6, len(durations) // steps


def copy_rate() -> float:
    """Bytes read and written each second by a pass over one large array."""
    size = 2**26 if jax.default_backend() == "cpu" else 2**30
    step = jax.jit(jnp.negative, donate_argnums=0)
    wall, array = wall_ms(step, jnp.arange(size, dtype=jnp.float32))
    return 8 * size / (device_ms(step, array)[0] or wall) * 1e3


@functools.partial(jax.jit, static_argnums=(1, 2))
def random_array(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    key = jax.random.key(seed, impl="rbg")
    return jax.random.uniform(key, shape, minval=-0.03, maxval=0.03).astype(dtype)


def print_table(rows: list[dict[str, Any]]) -> None:
    def cell(value: Any) -> str:
        return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)

    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip(), flush=True)
