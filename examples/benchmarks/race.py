"""Loss against wall time for AdamW and Muon: `python -m examples.benchmarks.race`.

Each optimizer trains the GPT of `quality` from scratch at three rates, on the same batches.
"""

import argparse
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_fused as of
from examples.benchmarks import corpus, gpt, timing
from examples.benchmarks.quality import MUON, SMALL, Size


def _clipped(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


_ADAMW: dict[str, Any] = {"b2": 0.95, "weight_decay": 0.1, "mask": gpt.matrices}
_ADAMW_RATES, _MUON_RATES = (3e-4, 8e-4, 2e-3), (1e-3, 3e-3, 9e-3)
#: Each optimizer from its schedule, and its peak rates.
RUNNERS: dict[str, tuple[Callable[[Any], Any], tuple[float, ...]]] = {
    "optax.adamw": (lambda x: _clipped(optax.adamw(x, **_ADAMW)), _ADAMW_RATES),
    "optax_fused.adamw": (
        lambda x: of.adamw(x, clip_norm=1.0, moments="packed16", **_ADAMW),
        _ADAMW_RATES,
    ),
    "optax.contrib.muon": (lambda x: _clipped(optax.contrib.muon(x, **MUON)), _MUON_RATES),
    "optax_fused.muon": (lambda x: of.muon(x, clip_norm=1.0, **MUON), _MUON_RATES),
}
_POINTS = 20


def prepare(name: str, size: Size, steps: int, tokens: jax.Array, first: Any) -> Any:
    """Compiles an optimizer's training, and returns the function that runs it at one rate."""

    def optimizer(peak: Any) -> optax.GradientTransformation:
        warmup, decay = steps // 10, steps // 3
        rate = of.schedules.warmup_stable_decay(0.0, peak, warmup, steps - warmup - decay, decay)
        return RUNNERS[name][0](rate)

    def train(carry: Any, tokens: jax.Array, peak: jax.Array, point: jax.Array) -> Any:
        def step(carry: Any, key: jax.Array) -> Any:
            params, state = carry
            loss, grads = jax.value_and_grad(gpt.loss)(params, size.draw(tokens, key))
            return of.step(optimizer(peak), grads, state, params), loss

        keys = jax.random.split(jax.random.key(point), steps // _POINTS)
        carry, losses = jax.lax.scan(step, carry, keys)
        return carry, losses.mean()

    start = jax.jit(lambda params: (params, optimizer(1.0).init(params))).lower(first).compile()
    program = jax.jit(train, donate_argnums=0).lower(start.out_info, tokens, 0.0, 0).compile()

    def run(peak: float) -> dict[str, Any]:
        # Once untimed, as a program's first run loads its kernels.
        if peak == RUNNERS[name][1][0]:
            jax.block_until_ready(program(start(first), tokens, peak, 0))
        carry, losses, seconds = jax.block_until_ready(start(first)), [], []
        began = time.perf_counter()
        for point in range(_POINTS):
            carry, loss = program(carry, tokens, peak, point)
            losses.append(float(loss))
            seconds.append(time.perf_counter() - began)
        row = {"optimizer": name, "rate": peak, "loss": losses[-1], "s": seconds[-1]}
        timing.print_table([row])
        return row | {"losses": losses, "seconds": seconds}

    return run


def race(runs: dict[str, Any]) -> list[dict[str, Any]]:
    return [run(peak) for name, run in runs.items() for peak in RUNNERS[name][1]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help=f"a multiple of {_POINTS}")
    parser.add_argument("--small", action="store_true", help="a toy model, to try the script")
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()

    size = SMALL if args.small else Size()
    tokens = jnp.asarray(corpus.load(size.vocabulary, size.files))
    first = gpt.init(jax.random.key(0), *size[:4])
    with ThreadPoolExecutor() as pool:
        runs = [*pool.map(lambda name: prepare(name, size, args.steps, tokens, first), RUNNERS)]
    rows = race(dict(zip(RUNNERS, runs, strict=True)))
    if args.json:
        results = {"machine": jax.devices()[0].device_kind, "rows": rows}
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
