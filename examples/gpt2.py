"""GPT-2 in Flax linen, with pretrained weights from huggingface.co."""

import json
import re
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import CompiledTokenizer, Tokenizer


class GPT2(nn.Module):
    """Its parameters have the names of the published weights."""

    config: dict[str, Any]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, heads = self.config["n_embd"], self.config["n_head"]

        def normalize(name: str, x: jax.Array) -> jax.Array:
            return nn.LayerNorm(self.config["layer_norm_epsilon"], name=name)(x)

        words = nn.Embed(self.config["vocab_size"], width, name="wte")
        positions = nn.Embed(self.config["n_positions"], width, name="wpe")
        x = words(tokens) + positions(jnp.arange(tokens.shape[1]))
        for layer in (f"h.{i}" for i in range(self.config["n_layer"])):
            qkv = nn.Dense(3 * width, name=f"{layer}.attn.c_attn")(normalize(f"{layer}.ln_1", x))
            qkv = jnp.unstack(qkv.reshape(*tokens.shape, 3, heads, -1), axis=2)
            mixed = jax.nn.dot_product_attention(*qkv, is_causal=True).reshape(x.shape)
            x += nn.Dense(width, name=f"{layer}.attn.c_proj")(mixed)
            hidden = nn.Dense(4 * width, name=f"{layer}.mlp.c_fc")(normalize(f"{layer}.ln_2", x))
            x += nn.Dense(width, name=f"{layer}.mlp.c_proj")(nn.gelu(hidden))
        return words.attend(normalize("ln_f", x))


def load(name: str) -> tuple[GPT2, Any, CompiledTokenizer]:
    """The model, its parameters and its tokenizer, from the hub or from a folder."""
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=files))
    params = {}
    for key, array in load_file(folder / "model.safetensors").items():
        layer, _, kind = key.removeprefix("transformer.").rpartition(".")
        if kind == "weight":
            kind = (
                "embedding" if layer in ("wte", "wpe") else "scale" if "ln_" in layer else "kernel"
            )
        # The files also hold the causal masks, and some a copy of the embedding.
        if not re.fullmatch(r"h\.\d+\.attn|lm_head", layer):
            params[layer, kind] = jnp.asarray(array)
    model = GPT2(json.loads((folder / "config.json").read_text()))
    return model, unflatten_dict(params), Tokenizer.from_file(folder / "tokenizer.json").compile()
