"""States that a release saved still restore, and continue to the same values.

The files in `states/` are never rewritten. `python tests/test_saved_states.py` adds the
missing ones, for a new format or a new version of the layout.
"""

from pathlib import Path

import jax.numpy as jnp
import pytest
from support import FORMATS, assert_close, assert_same_bits, assert_same_step, draw, train

import optax_fused as of

pytest.importorskip("flax")
import orbax.checkpoint as ocp
from flax import serialization

FOLDER = Path(__file__).parent / "states" / "v1"
EXTRAS = {"amsgrad": True, "param_rounding": "compensated"}
VARIANTS = {
    **{name: {"moments": name} for name in FORMATS},
    **{f"{name}_amsgrad_compensated": {"moments": name, **EXTRAS} for name in FORMATS},
    "mu_dtype": {"mu_dtype": jnp.bfloat16},
}


def optimizer(variant):
    labels = {"bias": "vectors", "kernel": "default"}
    groups = {"vectors": {"weight_decay": 0.0}}
    return of.adamw(0.1, clip_norm=1.0, seed=3, groups=groups, labels=labels, **VARIANTS[variant])


def tree(seed):
    return draw(seed, {"bias": (5,), "kernel": (4, 25)}, {"bias": "float32", "kernel": "bfloat16"})


def record(variant):
    """A state in mid-run, with its next gradients and what they lead to."""
    tx = optimizer(variant)
    rate = of.schedules.warmup_cosine(0.0, 0.2, 2, 20)
    state = of.set_hyperparams(tx.init(tree(0)), learning_rate=rate, b2=0.95)
    params, state = train(tx, tree(0), [tree(1), tree(2) | {"bias": None}, tree(3)], state=state)
    return {
        "params": params,
        "state": state,
        "moments": of.get_moments(state),
        "grads": tree(4),
        "next": train(tx, params, [tree(4)], state=state),
    }


def load(variant):
    params = tree(0)
    state = optimizer(variant).init(params)
    like = {"params": params, "state": state, "moments": (params, params), "grads": params}
    data = (FOLDER / f"{variant}.msgpack").read_bytes()
    return serialization.from_bytes(like | {"next": (params, state)}, data)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_state_continues(variant):
    saved = load(variant)
    assert_close(of.get_moments(saved["state"]), saved["moments"])
    stepped = train(optimizer(variant), saved["params"], [saved["grads"]], state=saved["state"])
    assert_same_step(stepped, saved["next"])


def test_orbax_reads_the_same_states():
    for folder in (saved := list(FOLDER.glob("*.orbax"))):
        like = optimizer(folder.stem).init(tree(0))
        restored = ocp.StandardCheckpointer().restore(folder, like)
        assert_same_bits(restored, load(folder.stem)["state"])
    assert saved


if __name__ == "__main__":
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name in VARIANTS:
        if not (file := FOLDER / f"{name}.msgpack").exists():
            file.write_bytes(serialization.to_bytes(record(name)))
    if not any(FOLDER.glob("*.orbax")):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(FOLDER.absolute() / "packed16.orbax", load("packed16")["state"])
