"""Trains with the parameters, the optimizer state and the batch sharded over all devices.

    python -m examples.fsdp                   # this host's GPUs or TPU chips
    python -m examples.fsdp --cpu-devices 8   # virtual devices
    python -m examples.fsdp --distributed     # on each host of a TPU slice or a cluster

With `--float16` the model computes in float16, under a dynamic loss scale.
"""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import trange

import optax_fused as of
from examples import text
from examples.transformer import Transformer

#: The loss scale halves at an overflow, and otherwise doubles over this many steps.
DOUBLING_STEPS = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-devices", type=int, help="use this many virtual CPU devices")
    parser.add_argument("--distributed", action="store_true", help="join the other hosts")
    parser.add_argument("--float16", action="store_true")
    parser.add_argument("--moments", default="packed16")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=2, help="rows for each device")
    parser.add_argument("--context", type=int, default=64)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()

    if args.cpu_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.cpu_devices)
    if args.distributed:
        jax.distributed.initialize()
    mesh = jax.make_mesh((jax.device_count(),), ("fsdp",), (AxisType.Auto,))

    def shard(leaf: Any) -> NamedSharding:
        """Splits the first axis that the devices divide."""
        axes = [axis for axis, size in enumerate(leaf.shape) if size % mesh.size == 0]
        return NamedSharding(mesh, P(*[None] * axes[0], "fsdp") if axes else P())

    def build() -> Transformer:
        dtype = jnp.float16 if args.float16 else None
        return Transformer(args.width, args.layers, args.context, dtype=dtype)

    # Both are created in shards: no device ever holds the whole model or the whole state.
    shardings = jax.tree.map(shard, jax.eval_shape(build))
    model = jax.jit(build, out_shardings=shardings)()
    tx = of.adamw(
        of.schedules.warmup_cosine(0.0, 3e-3, args.steps // 10, args.steps),
        weight_decay=0.1,
        moments=args.moments,
        clip_norm=1.0,
        skip_nonfinite=True,
        shardings=shardings,  # Lets the kernel run on each shard.
    )
    state_shardings = of.state_shardings(tx, model)
    state = jax.jit(tx.init, out_shardings=state_shardings)(model)

    @jax.jit(donate_argnums=(0, 1), out_shardings=(shardings, state_shardings, None, None))
    def train_step(model: Transformer, state: Any, scale: jax.Array, batch: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(lambda model: scale * model.loss(batch))(model)
        model, new_state = of.step(tx, grads, state, model, grad_scale=scale)
        overflowed = of.get_stats(new_state)["skipped"] > of.get_stats(state)["skipped"]
        change = jnp.where(overflowed, 0.5, 2 ** (1 / DOUBLING_STEPS)) if args.float16 else 1
        return model, new_state, scale * change, loss / scale

    scale = jax.device_put(jnp.float32(2**20 if args.float16 else 1), NamedSharding(mesh, P()))
    tokens, losses = text.python_sources(), []
    for step in trange(args.steps, disable=jax.process_index() > 0):
        batch = text.batch(tokens, step, args.batch * mesh.size, args.context)
        batch = jax.make_array_from_callback(batch.shape, shard(batch), batch.__getitem__)
        model, state, scale, loss = train_step(model, state, scale, batch)
        losses.append(float(loss))

    whole = sum(x.nbytes for x in jax.tree.leaves(state.moments))
    local = sum(x.addressable_data(0).nbytes for x in jax.tree.leaves(state.moments))
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} on {mesh.size} devices")
    print(f"moments: {local / 1e3:.0f} kB of {whole / 1e3:.0f} kB on each")
    print(f"skipped {of.get_stats(state)['skipped']} steps, loss scale {scale:.0f}")


if __name__ == "__main__":
    main()
