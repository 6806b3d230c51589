"""Times a whole train step of a 539M GPT: `python -m examples.benchmarks.train_step`."""

import argparse
import functools
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import optax

from examples.benchmarks import cases, gpt, timing

CASES = [
    cases.BASELINE,
    "float32/f32/step",
    "packed16/f32/step",
    "packed16/f32/step+lax",
    "packed16/f32/step+pallas",
    "packed16/bf16/update",
    "packed16/bf16/step",
    "packed16/bf16/TrainState",
    "packed16/bf16/Optimizer",
    "optax/f32/update+accumulate",
    "float32/f32/step+accumulate",
    "packed16/bf16/step+accumulate",
]


def _trainer(name: str) -> tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]:
    """How to make what a step carries from float32 parameters, and the step."""
    case = cases.parse(name)
    start, params, step = case.interface
    return (
        lambda first: start(optax.tree.cast(first, case.dtype)),
        lambda carry, tokens: step(carry, jax.grad(gpt.loss)(params(carry), tokens)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--small", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()

    vocabulary, width, layers, context = (256, 64, 1, 16) if args.small else (32768, 2048, 8, 1024)
    params = gpt.init(jax.random.key(0), vocabulary, width, layers, context)
    tokens = jax.random.randint(jax.random.key(1), (2, context + 1), 0, vocabulary)
    starts, steps = zip(*map(_trainer, args.cases), strict=True)
    lowered = [
        jax.jit(step, donate_argnums=0).lower(jax.eval_shape(start, params), tokens)
        for start, step in zip(starts, steps, strict=True)
    ]
    # The first compilation tunes the matrix products, and the others reuse its choices.
    compiled = [lowered[0].compile()]
    with ThreadPoolExecutor() as pool:
        compiled += pool.map(lambda program: program.compile(), lowered[1:])

    rows = []
    for name, start, program in zip(args.cases, starts, compiled, strict=True):
        advance = functools.partial(lambda program, carry: program(carry, tokens), program)
        wall, carry = timing.wall_ms(advance, start(jax.tree.map(jax.numpy.copy, params)))
        memory = program.memory_analysis()
        size = (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30
        device = timing.device_ms(advance, carry)[0]
        rows.append({"case": name, "wall ms": wall, "device ms": device, "GiB": size})
        baseline = cases.parse(name).baseline
        if other := next((row for row in rows if row["case"] == baseline), None):
            rows[-1] |= {"x speed": other["wall ms"] / wall, "x less memory": other["GiB"] / size}
    timing.print_table(rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
