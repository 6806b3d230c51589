"""Whole training steps of a tiny model: `python -m examples.benchmarks.small_models`.

An actor and a critic of three layers each train under `scan`, alone and as 64 seeds under `vmap`.
"""

import argparse
import functools
import json
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_fused as of
from examples.benchmarks import timing

SHAPES = [shape for n in (6, 1) for shape in ((17, 64), (64,), (64, 64), (64,), (64, n), (n,))]
SEEDS = 64
OPTIMIZERS = {
    "plain descent": optax.sgd(1e-3),
    "optax": optax.chain(
        optax.clip_by_global_norm(0.5), optax.adam(optax.linear_schedule(1e-3, 0, 2000))
    ),
    "ours": of.adam(of.schedules.linear(1e-3, 0, 2000), clip_norm=0.5),
}


def loss(params: list[jax.Array]) -> jax.Array:
    def network(w: list[jax.Array]) -> jax.Array:
        hidden = jnp.tanh(jnp.ones((256, 17)) @ w[0] + w[1])
        return jnp.tanh(hidden @ w[2] + w[3]) @ w[4] + w[5]

    return jnp.mean(network(params[:6]) ** 2) + jnp.mean(network(params[6:]) ** 2)


def train(tx: optax.GradientTransformation, steps: int, params: Any) -> Any:
    def step(carry: Any, _: None) -> Any:
        params, state = carry
        return of.step(tx, jax.grad(loss)(params), state, params), None

    # With the state, so that the compiler cannot leave any of its upkeep out.
    return jax.lax.scan(step, (params, tx.init(params)), length=steps)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--json", type=Path, help="where to write the results")
    args, rows = parser.parse_args(), []
    steps = args.steps
    for seeds in (), (SEEDS,):
        params = [timing.random_array(i, (*seeds, *s), jnp.float32) for i, s in enumerate(SHAPES)]
        for name, tx in OPTIMIZERS.items():
            one = functools.partial(train, tx, steps)
            run, times = timing.compile_fresh(jax.vmap(one) if seeds else one, (), params), []
            for _ in range(5):
                start = time.perf_counter()
                jax.block_until_ready(run.function(params))
                times.append((time.perf_counter() - start) / steps * 1e6)
            row = {"seeds": max(seeds, default=1), "optimizer": name}
            rows.append(row | {"wall us a step": min(times), "compile s": run.seconds})
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}")
    timing.print_table(rows)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
