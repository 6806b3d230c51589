"""Fine-tunes GPT-2 on a text file, with a linen `TrainState`.

    python -m examples.finetune_gpt2 my_text.txt --save tuned.msgpack
    python -m examples.finetune_gpt2 my_text.txt --lora 8

Each step takes several micro-batches, weighted by the tokens that count in their loss. Lower
layers learn more slowly, and what is evaluated and saved is the average of the weights.
"""

import argparse
import re
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import serialization
from flax.traverse_util import flatten_dict, path_aware_map, unflatten_dict
from tqdm import trange

import optax_fused as of
from examples import gpt2, text
from optax_fused.flax import TrainState

Names = tuple[str, ...]


def with_adapters(params: Any, rank: int) -> Any:
    """Adds two thin matrices beside each kernel. Their product starts at zero."""
    flat, rng = flatten_dict(params), np.random.default_rng(0)
    for (*module, name), kernel in list(flat.items()):
        if name == "kernel":
            inputs, outputs = kernel.shape
            flat[*module, "down"] = jnp.asarray(rng.normal(0, inputs**-0.5, (inputs, rank)), "f4")
            flat[*module, "up"] = jnp.zeros((rank, outputs))
    return unflatten_dict(flat)


def merged(params: Any) -> Any:
    """The model's own parameters, with any adapters added into their kernels."""
    flat = flatten_dict(params)
    for *module, name in list(flat):
        if name == "down":
            flat[*module, "kernel"] += flat.pop((*module, "down")) @ flat.pop((*module, "up"))
    return unflatten_dict(flat)


def group_of(path: Names, lora: bool) -> str:
    if lora:
        return "default" if path[-1] in ("down", "up") else "base"
    return "default" if path[-1] in ("kernel", "embedding") else "vectors"


def layers_above(path: Names, layers: int) -> int:
    """How many blocks lie between a parameter and the output."""
    if block := re.search(r"\d+", path[0]):
        return layers - 1 - int(block[0])
    return layers if path[-1] == "embedding" else 0


def megabytes(tree: Any) -> float:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree)) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; its last tenth is held out")
    parser.add_argument("--model", default="openai-community/gpt2", help="a hub name or a folder")
    parser.add_argument("--moments", default="packed16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--accumulate", type=int, default=2, help="micro-batches a step")
    parser.add_argument("--batch", type=int, default=2, help="rows of a micro-batch")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rate", type=float, default=1e-4)
    parser.add_argument("--layer-decay", type=float, default=0.9, help="of the rate, a block")
    parser.add_argument("--ema", type=float, default=0.9, help="the average's decay")
    parser.add_argument("--lora", type=int, metavar="RANK", help="freeze all but adapters")
    parser.add_argument("--save", type=Path, help="where to write the tuned parameters")
    args = parser.parse_args()

    source = args.text.read_text(encoding="utf-8")
    model, params, tokenizer = gpt2.load(args.model)
    tokens = np.array(tokenizer.encode(source).ids)
    training, held_out = np.split(tokens, [len(tokens) * 9 // 10])
    if len(held_out) <= args.context:
        parser.error(f"{args.text} has only {len(tokens)} tokens. Use more text or less --context.")

    params = with_adapters(params, args.lora) if args.lora else params
    # The loss leaves out bare white space, so micro-batches differ in how many tokens count.
    blanks = [tokenizer.encode(blank).ids[0] for blank in (" ", "\t", "\n", "\n\n")]
    counts = jnp.ones(model.config["vocab_size"], bool).at[np.array(blanks)].set(False)

    tx = of.adamw(
        of.schedules.warmup_cosine(args.rate / 10, args.rate, args.steps // 10, args.steps),
        weight_decay=0.1,
        clip_norm=1.0,
        moments=args.moments,
        accumulate=args.accumulate,
        ema=args.ema,
        rate_multipliers=path_aware_map(
            lambda path, _: args.layer_decay ** layers_above(path, model.config["n_layer"]), params
        ),
        groups={"vectors": {"weight_decay": 0.0, "moments": "float32"}, "base": {"frozen": True}},
        labels=path_aware_map(lambda path, _: group_of(path, bool(args.lora)), params),
    )
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
    print(f"optimizer state, with the sum and the average: {megabytes(state.opt_state):.0f} MB")

    @jax.jit
    def loss(params: Any, batch: jax.Array) -> jax.Array:
        logits = model.apply({"params": merged(params)}, batch[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:])
        return losses.mean(where=counts[batch[:, 1:]])

    @jax.jit(donate_argnums=0)
    def train_step(state: TrainState, batch: jax.Array) -> tuple[TrainState, jax.Array]:
        value, grads = jax.value_and_grad(loss)(state.params, batch)
        weight = {"batch_weight": counts[batch[:, 1:]].sum()}
        return state.apply_gradients(grads=grads, extra_args=weight), value

    def held_out_loss(params: Any) -> float:
        batches = (text.batch(held_out, i, args.batch, args.context) for i in range(8))
        return float(np.nanmean([loss(params, batch) for batch in batches]))

    before = held_out_loss(state.params)
    for call in (progress := trange(args.steps * args.accumulate)):
        state, value = train_step(state, text.batch(training, call, args.batch, args.context))
        progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    averaged = of.get_ema(state, state.params)
    print(f"held-out loss {before:.3f} -> {held_out_loss(averaged):.3f}")
    if args.save:
        args.save.write_bytes(serialization.to_bytes(merged(averaged)))


if __name__ == "__main__":
    main()
