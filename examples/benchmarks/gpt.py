"""A pre-norm GPT with bfloat16 compute, as plain functions of a dict of parameters."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

_HEAD = 64


def init(key: jax.Array, vocabulary: int, width: int, layers: int, context: int) -> Any:
    layer = {
        "attention_norm": (width,),
        "qkv": (width, 3 * width),
        "out": (width, width),
        "mlp_norm": (width,),
        "up": (width, 4 * width),
        "down": (4 * width, width),
    }
    shapes = {
        "tokens": (vocabulary, width),
        "positions": (context, width),
        "layers": [layer] * layers,
        "norm": (width,),
        "head": (width, vocabulary),
    }
    flat, tree = jax.tree.flatten(shapes, is_leaf=lambda x: isinstance(x, tuple))
    return tree.unflatten(
        0.02 * jax.random.normal(key, shape) if len(shape) > 1 else jnp.ones(shape)
        for shape, key in zip(flat, jax.random.split(key, len(flat)), strict=True)
    )


def matrices(params: Any) -> Any:
    return jax.tree.map(lambda p: p.ndim > 1, params)


def hidden_matrices(params: Any) -> Any:
    """Muon's dimension numbers: the layers' matrices, and not the embeddings or the head."""
    numbers = optax.contrib.MuonDimensionNumbers()
    layers = jax.tree.map(lambda p: numbers if p.ndim == 2 else None, params["layers"])
    return dict.fromkeys(params) | {"layers": layers}


def _normalize(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(
        x.dtype
    ) * gain


def loss(params: Any, tokens: jax.Array) -> jax.Array:
    """The cross entropy of each token given those before it."""
    params = optax.tree.cast(params, jnp.bfloat16)
    attention = "cudnn" if jax.default_backend() == "gpu" else None
    x = params["tokens"][tokens[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        qkv = jnp.split(_normalize(x, layer["attention_norm"]) @ layer["qkv"], 3, -1)
        heads = (part.reshape(*x.shape[:2], -1, _HEAD) for part in qkv)
        mixed = jax.nn.dot_product_attention(*heads, is_causal=True, implementation=attention)
        x += mixed.reshape(x.shape) @ layer["out"]
        x += jax.nn.gelu(_normalize(x, layer["mlp_norm"]) @ layer["up"]) @ layer["down"]
    logits = (_normalize(x, params["norm"]) @ params["head"]).astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
