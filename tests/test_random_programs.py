"""Random programs give the same result with `optax.adamw` and with ours, in float32."""

import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, draw, draw_like, stepper

import optax_fused as of

pytest.importorskip("flax")
from flax import serialization

SHAPES = {"bias": (5,), "kernel": (64, 80)}
MEMBERS = {
    "nothing": optax.identity(),
    "clip": optax.clip_by_global_norm(1.0),
    "scale": optax.scale(0.6),
    "ema": optax.ema(0.5),
    "decay": optax.add_decayed_weights(0.01),
}
WRAPPERS = {
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 3),
    "masked": lambda tx: optax.masked(tx, lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
    "jit": lambda tx: optax.GradientTransformation(tx.init, jax.jit(tx.update)),
}
ARGUMENTS = st.fixed_dictionaries(
    {
        "learning_rate": st.sampled_from([0.01, 0.1]),
        "b1": st.sampled_from([0.5, 0.9]),
        "b2": st.sampled_from([0.9, 0.95]),
        "weight_decay": st.sampled_from([0.0, 0.5]),
    }
)
EDITS = ["none", "zero", "tree.set", "restore", "convert", "new arguments", "grow"]


def build(library, shape, arguments):
    if shape["inject"]:
        adamw = optax.inject_hyperparams(library.adamw)(**arguments, eps=1e-3)
    else:
        linear = of.schedules.linear if library is of else optax.linear_schedule
        rate = linear(arguments["learning_rate"], 0.0, 20)
        adamw = library.adamw(**arguments | {"learning_rate": rate}, eps=1e-3)
    tx = optax.chain(MEMBERS[shape["before"]], adamw, MEMBERS[shape["after"]])
    for name in shape["wrappers"]:
        tx = WRAPPERS[name](tx)
    return tx


def edited(edit, shape, state, tx, params):
    if edit == "zero":
        return optax.tree.zeros_like(state)
    if edit == "tree.set":
        zeros = optax.tree.zeros_like(optax.tree.get(state, "mu"))
        # Apart: once Optax has found a count, it looks no further into a chain within.
        state = optax.tree.set(state, mu=zeros, nu=zeros)
        return state if shape["inject"] else optax.tree.set(state, count=jnp.int32(0))
    if edit == "restore":
        return serialization.from_bytes(tx.init(params), serialization.to_bytes(state))
    if edit == "convert":
        return of.convert_state(
            serialization.msgpack_restore(serialization.to_bytes(state)), tx, params
        )
    if edit == "grow":
        old = dict(jax.tree.leaves_with_path(state))
        return jax.tree.map_with_path(
            lambda k, x: old[k] if k in old and old[k].shape == x.shape else x, tx.init(params)
        )
    return state


@settings(max_examples=14)
@given(
    shape=st.fixed_dictionaries(
        {
            "before": st.sampled_from(list(MEMBERS)),
            "after": st.sampled_from(list(MEMBERS)),
            "wrappers": st.lists(st.sampled_from(list(WRAPPERS)), max_size=2, unique=True),
            "inject": st.booleans(),
        }
    ),
    arguments=st.tuples(ARGUMENTS, ARGUMENTS),
    edits=st.lists(st.sampled_from(EDITS), min_size=3, max_size=3, unique=True),
    interface=st.sampled_from(["step", "update"]),
)
def test_a_random_program(shape, arguments, edits, interface):
    histories = []
    for library, way in (of, interface), (optax, "update"):
        tx, params = build(library, shape, arguments[0]), draw(0, SHAPES)
        step, state, history = stepper(tx, way), tx.init(params), []
        for number, edit in enumerate(["none", *edits]):
            if edit == "new arguments":
                tx = build(library, shape, arguments[1])
                step = stepper(tx, way)
            if edit == "grow":
                params = params | draw(1, {"head": (3, 4)})
            if not (edit == "convert" and library is optax):
                state = edited(edit, shape, state, tx, params)
            for t in range(3):
                params, state = step(draw_like(10 * number + t, params, 0.1), state, params)
            history.append(params)
        histories.append(history)
    assert_close(*histories, 5e-6)
