"""A small byte-level transformer in Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

BYTES, HEADS = 256, 4


class Block(nnx.Module):
    def __init__(self, width: int, **common: Any) -> None:
        self.attention_norm = nnx.RMSNorm(width, **common)
        self.qkv = nnx.LinearGeneral(width, (3, HEADS, width // HEADS), **common)
        self.out = nnx.Linear(width, width, **common)
        self.mlp_norm = nnx.RMSNorm(width, **common)
        self.up = nnx.Linear(width, 4 * width, **common)
        self.down = nnx.Linear(4 * width, width, **common)

    def __call__(self, x: jax.Array) -> jax.Array:
        qkv = jnp.unstack(self.qkv(self.attention_norm(x)).astype(jnp.float32), axis=2)
        x += self.out(jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, context: int, **dtypes: Any) -> None:
        """`dtypes` are Flax's `dtype` and `param_dtype`."""
        common = {"rngs": nnx.Rngs(0), **dtypes}
        self.tokens = nnx.Embed(BYTES, width, **common)
        self.positions = nnx.Embed(context, width, **common)
        self.blocks = nnx.List([Block(width, **common) for _ in range(layers)])
        self.norm = nnx.RMSNorm(width, **common)
        self.head = nnx.Linear(width, BYTES, **common)

    def loss(self, batch: jax.Array) -> jax.Array:
        """The cross entropy of each byte given those before it."""
        inputs, targets = batch[:, :-1], batch[:, 1:]
        x = self.tokens(inputs) + self.positions(jnp.arange(inputs.shape[1]))
        for block in self.blocks:
            x = block(x)
        logits = self.head(self.norm(x)).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean()
