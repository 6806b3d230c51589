"""What each format costs in validation loss: `python -m examples.benchmarks.quality`.

Runs from scratch differ between seeds by far more than the formats do. So one float32 run
gets past the noisy start, and every format continues from there on the same batches.
"""

import argparse
import json
import random
import re
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_fused as of
from examples.benchmarks import gpt, timing

BETAS = [(0.9, 0.999), (0.9, 0.95), (0.98, 0.999)]
#: The moments, and how bfloat16 parameters are rounded. Otherwise they are float32.
VARIANTS = [
    "float32",
    "bfloat16",
    "float8",
    "packed16",
    "float32+stochastic",
    "packed16+stochastic",
    "packed16+compensated",
]


class Size(NamedTuple):
    vocabulary: int = 8192
    width: int = 256
    layers: int = 4
    context: int = 256
    batch: int = 32
    shared_steps: int = 3000
    paired_steps: int = 2500
    validation_batches: int = 120
    files: int = 9000


def load_tokens(size: Size) -> np.ndarray:
    """The installed packages' Python sources: common words are tokens, the rest bytes."""
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(files)
    text = b"".join(file.read_bytes()[:20000] for file in files[: size.files])
    words = re.findall(rb" ?[A-Z]?[a-z]+| ?[A-Z]+| ?[^\w\s]+|\s+|.", text)
    common = Counter(words).most_common(size.vocabulary - 256)
    codes = {word: [256 + rank] for rank, (word, _) in enumerate(common)}
    return np.fromiter(chain.from_iterable(map(codes.get, words, words)), np.int32)


def optimizer(variant: str, size: Size) -> optax.GradientTransformation:
    moments, _, rounding = variant.partition("+")
    stable, decay = size.shared_steps - size.shared_steps // 15, size.paired_steps * 49 // 50
    return of.adamw(
        of.schedules.warmup_stable_decay(4e-5, 2e-3, size.shared_steps // 15, stable, decay, 4e-5),
        weight_decay=0.1,
        mask=lambda params: jax.tree.map(lambda p: p.ndim > 1, params),
        clip_norm=1.0,
        moments=moments,
        param_rounding=rounding or "stochastic",
    )


def cast(variant: str, params: Any) -> Any:
    return optax.tree.cast(params, jnp.bfloat16 if "+" in variant else jnp.float32)


def lower(variant: str, size: Size, tokens: jax.Array, params: Any) -> Any:
    """The program that trains for some steps, and returns the validation loss too."""
    tx, split = optimizer(variant, size), int(0.95 * len(tokens))

    def batch(tokens: jax.Array, key: jax.Array) -> jax.Array:
        starts = jax.random.randint(key, (size.batch, 1), 0, len(tokens) - size.context - 1)
        return tokens[starts + jnp.arange(size.context + 1)]

    def train(tokens: jax.Array, params: Any, state: Any, order: int, steps: int) -> Any:
        training, held_out = tokens[:split], tokens[split:]

        def step(number: jax.Array, carry: Any) -> Any:
            params, state = carry
            key = jax.random.fold_in(jax.random.key(order), number)
            return of.step(tx, jax.grad(gpt.loss)(params, batch(training, key)), state, params)

        params, state = jax.lax.fori_loop(0, steps, step, (params, state))
        keys = jax.random.split(jax.random.key(0), size.validation_batches)
        losses = jax.lax.map(lambda key: gpt.loss(params, batch(held_out, key)), keys)
        return losses.mean(), params, state

    params = cast(variant, params)
    return jax.jit(train).lower(tokens, params, tx.init(params), 0, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--variants", nargs="+", default=VARIANTS[1:])
    parser.add_argument("--orders", type=int, default=1, help="data orders to average over")
    parser.add_argument("--small", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()

    size = Size(512, 64, 1, 16, 2, 15, 10, 2, 20) if args.small else Size()
    variants, tokens = ["float32", *args.variants], jnp.asarray(load_tokens(size))
    first = gpt.init(jax.random.key(0), *size[:4])
    lowered = [lower(variant, size, tokens, first) for variant in variants]
    programs = [lowered[0].compile()]
    with ThreadPoolExecutor() as pool:
        programs += pool.map(lambda program: program.compile(), lowered[1:])

    rows = []
    for b1, b2 in BETAS:
        state = of.set_hyperparams(optimizer("float32", size).init(first), b1=b1, b2=b2)
        _, shared, state = programs[0](tokens, first, state, 0, size.shared_steps)
        losses = {}
        for variant, program in zip(variants, programs, strict=True):
            params = cast(variant, shared)
            own = of.convert_state(state, optimizer(variant, size), params)
            runs = [
                program(tokens, params, own, order + 1, size.paired_steps)[0]
                for order in range(args.orders)
            ]
            losses[variant] = float(np.mean(runs))
        base = losses.pop("float32")
        rows.append({"betas": f"{b1}, {b2}", "float32": base})
        rows[-1] |= {variant: round(loss - base, 5) for variant, loss in losses.items()}
        timing.print_table(rows[-1:])
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
