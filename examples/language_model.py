"""Trains a small language model with `packed16` and with `optax.adamw`, and plots both.

    python -m examples.language_model
    python -m examples.language_model --optimizer muon optax-muon optax

Halfway, a cooldown replaces the schedule, and nothing recompiles. Interrupt it and run it
again: it resumes from its last checkpoint.
"""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import optax_fused as of
import optax_fused.flax
from examples import text
from examples.transformer import Transformer

PEAK_RATE = 3e-3


def hidden_matrices(params: nnx.State) -> nnx.State:
    """Muon takes the blocks' kernels. That of `qkv` has three axes of outputs."""

    def numbers(path: tuple[Any, ...], leaf: Any) -> Any:
        if path[0] != "blocks" or path[-1] != "kernel":
            return None
        return optax.contrib.MuonDimensionNumbers(0, (1, 2, 3) if "qkv" in path else 1)

    return nnx.map_state(numbers, params)


def train(name: str, args: argparse.Namespace) -> list[float]:
    """Trains or resumes one run, and returns each step's loss."""
    warmup, halfway = args.steps // 10, args.steps // 2
    plateau = of.schedules.linear(0.0, PEAK_RATE, warmup)
    cooldown = of.schedules.warmup_stable_decay(
        0.0, PEAK_RATE, warmup, halfway - warmup, args.steps - halfway, decay="cosine"
    )

    model = Transformer(args.width, args.layers, args.context)
    is_ours, options = not name.startswith("optax"), {"weight_decay": 0.1}
    if is_muon := name.endswith("muon"):
        options |= {"muon_weight_dimension_numbers": hidden_matrices, "consistent_rms": 0.2}
    if is_ours:
        make, moments = (of.muon, "bfloat16") if is_muon else (of.adamw, name)
        tx = make(plateau, clip_norm=1.0, moments=moments, **options)
        optimizer = optax_fused.flax.Optimizer(model, tx, wrt=nnx.Param)
    else:
        # Optax compiles its schedule in, so it has to know of the cooldown from the start.
        make = optax.contrib.muon if is_muon else optax.adamw
        tx = optax.chain(optax.clip_by_global_norm(1.0), make(cooldown, **options))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

    @jax.jit(donate_argnums=(0, 1))
    def train_step(model: Transformer, optimizer: nnx.Optimizer, batch: jax.Array):
        nonlocal compiles
        compiles += 1
        loss, grads = nnx.value_and_grad(Transformer.loss)(model, batch)
        optimizer.update(model, grads)
        return model, optimizer, loss

    tokens, losses, compiles = text.python_sources(), [], 0
    keeping = ocp.CheckpointManagerOptions(max_to_keep=2, save_interval_steps=args.save_every)
    with ocp.CheckpointManager(args.out.absolute() / name, options=keeping) as checkpoints:
        if checkpoints.latest_step() is not None:
            wanted = ocp.args.Composite(
                state=ocp.args.StandardRestore(nnx.state((model, optimizer))),
                losses=ocp.args.JsonRestore(),
            )
            saved = checkpoints.restore(checkpoints.latest_step(), args=wanted)
            nnx.update((model, optimizer), saved.state)
            losses = saved.losses
            print(f"{name}: resumed at step {len(losses)} from {checkpoints.directory}")

        progress = trange(len(losses), args.steps, initial=len(losses), total=args.steps, desc=name)
        for step in progress:
            if step == halfway and is_ours:
                of.set_hyperparams(optimizer, learning_rate=cooldown)
                progress.write(f"{name}: swapped in the cooldown at step {step}")
            batch = text.batch(tokens, step, args.batch, args.context)
            model, optimizer, loss = train_step(model, optimizer, batch)
            losses.append(float(loss))
            progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
            if checkpoints.should_save(step + 1):
                saving = ocp.args.Composite(
                    state=ocp.args.StandardSave(nnx.state((model, optimizer))),
                    losses=ocp.args.JsonSave(losses.copy()),
                )
                checkpoints.save(step + 1, args=saving)

    held = sum(x.nbytes for x in jax.tree.leaves(optimizer))
    print(
        f"{name}: loss {losses[0]:.3f} -> {np.mean(losses[-20:]):.3f}, "
        f"optimizer state {held / 1e6:.2f} MB, compile count {compiles}"
    )
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--optimizer",
        "--optimizers",
        nargs="+",
        choices=["float32", "bfloat16", "float8", "packed16", "optax", "muon", "optax-muon"],
        default=["packed16", "optax"],
        help="our AdamW in a format, Optax's AdamW, our Muon or Optax's Muon",
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=96)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--out", type=Path, default=Path("runs/language_model"))
    args = parser.parse_args()

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "loss (nats a byte)"})
    for number, name in enumerate(args.optimizer):
        # Ever thinner, as the curves all but coincide.
        axes.plot(train(name, args), label=name, linewidth=2.5 / (1 + 2 * number))
    axes.legend()
    figure.savefig(args.out / "loss.png")
    print(f"The plot is in {args.out / 'loss.png'}")


if __name__ == "__main__":
    main()
