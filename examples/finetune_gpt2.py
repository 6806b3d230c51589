"""Fine-tunes GPT-2 on a text file, with a linen `TrainState` and parameter groups.

python -m examples.finetune_gpt2 my_text.txt --save tuned.msgpack
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import serialization
from flax.traverse_util import path_aware_map
from tqdm import trange

import optax_fused as of
from examples import gpt2, text
from optax_fused.flax import TrainState


def group_of(path: tuple[str, ...], _: Any) -> str:
    return {"kernel": "default", "embedding": "embeddings"}.get(path[-1], "vectors")


def megabytes(tree: Any) -> float:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--moments", default="packed16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="where to write the tuned parameters")
    args = parser.parse_args()

    source = args.text.read_text(encoding="utf-8")
    model, params, tokenizer = gpt2.load(args.model)
    tokens = np.array(tokenizer.encode(source).ids)
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    if len(held_out) <= args.context:
        parser.error(f"{args.text} has only {len(tokens)} tokens. Use more text or less --context.")

    def schedule(peak: float) -> of.schedules.Schedule:
        return of.schedules.warmup_cosine(peak / 10, peak, args.steps // 10, args.steps)

    tx = of.adamw(
        schedule(args.rate),
        weight_decay=0.1,
        clip_norm=1.0,
        moments=args.moments,
        groups={
            "embeddings": {"learning_rate": schedule(args.rate / 10)},
            "vectors": {"weight_decay": 0.0, "moments": "float32"},
        },
        labels=lambda params: path_aware_map(group_of, params),
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    ours, theirs = map(megabytes, (state.opt_state, jax.eval_shape(optax.adamw(0.1).init, params)))
    print(f"optimizer state: {ours:.0f} MB, not optax's {theirs:.0f}: {theirs - ours:.0f} MB saved")

    @jax.jit
    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply({"params": params}, batch[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

    @jax.jit(donate_argnums=0)
    def train_step(state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state.params, batch)
        return state.apply_gradients(grads=grads), value

    def held_out_loss(params: Any) -> float:
        batches = (text.batch(held_out, i, args.batch, args.context) for i in range(8))
        return float(np.mean([loss(params, batch) for batch in batches]))

    before = held_out_loss(state.params)
    for step in (progress := trange(args.steps)):
        state, value = train_step(state, text.batch(training, step, args.batch, args.context))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    print(f"held-out loss {before:.3f} -> {held_out_loss(state.params):.3f}")
    if args.save:
        args.save.write_bytes(serialization.to_bytes(state.params))


if __name__ == "__main__":
    main()
