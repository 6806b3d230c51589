"""The state survives what tools do to it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    SMALLEST,
    assert_close,
    assert_same_bits,
    clocks,
    draw,
    each_format,
    each_optimizer,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of
from optax_fused._state import scales

PARAMS = draw(0, {"bias": (5,), "kernel": (64, 64)})
GRADS = gradients(PARAMS, 8)


def through_bfloat16(state):
    def cast(x):
        return (
            x.astype(jnp.bfloat16).astype(x.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x
        )

    return jax.tree.map(cast, state)


def merge(old, fresh):
    """Takes from `old` each array that has the same path and shape."""
    known = dict(jax.tree.leaves_with_path(old))
    return jax.tree.map_with_path(
        lambda path, x: known[path] if path in known and known[path].shape == x.shape else x, fresh
    )


@each_optimizer
def test_a_zeroed_state_is_a_fresh_one(name):
    options = {"moments": SMALLEST[name], "accumulate": 2, "ema": 0.5, "seed": 5, "clip_norm": 1.0}
    tx, params = ours(name, **options), optax.tree.cast(PARAMS, jnp.bfloat16)
    step = stepper(tx)
    state = of.set_hyperparams(train(tx, params, GRADS[:3], step=step)[1], clip_norm=0.01)
    zeroed, fresh = (
        train(tx, params, GRADS[:4], state=s, step=step)
        for s in (optax.tree.zeros_like(state), None)
    )
    assert_same_bits((zeroed[0], zeroed[1].moments), (fresh[0], fresh[1].moments))


@pytest.mark.parametrize("names", [("count", "mu", "nu"), ("count",), ("nu",)])
def test_tree_set_does_what_it_does_in_optax(names):
    results = []
    for library in of, optax:
        tx, zeros = library.adamw(0.1, b2=0.9), optax.tree.zeros_like(PARAMS)
        values = {name: jnp.int32(0) if name == "count" else zeros for name in names}
        state = optax.tree.set(train(tx, PARAMS, GRADS)[1], **values)
        results.append(train(tx, PARAMS, GRADS[:3], state=state)[0])
    assert_close(*results)


def test_a_reset_count_resets_the_clock_of_a_leaf_that_sat_out():
    tx = of.adamw(0.1)
    _, state = train(tx, PARAMS, [grads | {"bias": None} for grads in GRADS[:3]])
    _, state = train(tx, PARAMS, GRADS[:5], state=optax.tree.set(state, count=jnp.int32(0)))
    assert clocks(state) == [5, 5]


def test_moments_that_a_tool_left_in_bfloat16_are_taken():
    tx = of.adamw(0.1)
    _, state = train(tx, PARAMS, GRADS)
    narrow = state._replace(moments=optax.tree.cast(state.moments, jnp.bfloat16))
    assert_close(
        *(train(tx, PARAMS, GRADS[:1], state=s) for s in (narrow, through_bfloat16(state)))
    )


@each_format
def test_floats_survive_a_round_trip_through_bfloat16(moments):
    tx, rate = of.adamw(1.0, moments=moments), of.schedules.warmup_cosine(0.0, 0.0123, 3, 1001)
    step, grads = stepper(tx), [jax.tree.map(jnp.ones_like, PARAMS)] * 8
    state = of.set_hyperparams(tx.init(PARAMS), learning_rate=rate, b2=0.9995)
    _, state = train(tx, PARAMS, grads, state=state, step=step)
    assert_same_bits(*map(of.get_hyperparams, (through_bfloat16(state), state)))
    cast, kept = (
        step(grads[0], s, optax.tree.zeros_like(PARAMS))[0]
        for s in (through_bfloat16(state), state)
    )
    assert_close(cast, kept, 2**-7)


@each_format
@pytest.mark.parametrize("added", [("a head",), ("a head", "tail")])
def test_a_merge_into_another_tree_keeps_each_leaf(moments, added):
    """With one leaf added and one dropped, even the vectors over the leaves keep their shape."""
    tx = of.adamw(0.1, moments=moments)
    _, state = train(tx, PARAMS, [{"bias": None, "kernel": GRADS[0]["kernel"] * 1e3}, *GRADS])
    large = {"kernel": PARAMS["kernel"]} | dict.fromkeys(added, jnp.ones(3))
    merged, _ = train(tx, large, [large] * 2, state=merge(state, tx.init(large)))
    assert_close(merged["kernel"], train(tx, PARAMS, [PARAMS] * 2, state=state)[0]["kernel"])

    theirs = optax.adamw(0.1)
    state = merge(train(theirs, PARAMS, [PARAMS, *GRADS])[1], theirs.init(large))
    expected, _ = train(theirs, large, [large] * 2, state=state)
    assert_close(merged["a head"], expected["a head"], 1e-5 if moments == "float32" else 0.03)


def test_scales_are_found_after_a_merge_past_their_first_page():
    rng = np.random.default_rng(0)
    ids = rng.choice(2**31 - 1, 3000, replace=False).astype(np.int32) + 1
    state, known = scales.blank(["unit"], 900), 0
    for size in 900, 2000, 3000:
        state, own = merge(state, scales.blank(["unit"], size)), rng.permutation(ids[:size])
        expected = np.where(np.isin(own, ids[:known]), own % 251, 0)
        np.testing.assert_array_equal(scales.read(state, own)["unit"], expected)
        state, known = scales.write(state, own, {"unit": own % 251}), size


def test_tree_get_and_set_under_inject_hyperparams():
    results = []
    for library in of, optax:
        tx = optax.inject_hyperparams(library.adamw)(0.5, b2=0.9)
        state = tx.init(PARAMS)
        assert [optax.tree.get(state, n) for n in ("learning_rate", "b2")] == [0.5, np.float32(0.9)]
        assert "eps" in optax.tree.get(state, "hyperparams")
        state = optax.tree.set(state, learning_rate=jnp.float32(0.25), b1=jnp.float32(0.5))
        results.append(train(tx, PARAMS, GRADS[:2], state=state)[0])
    assert_close(*results)


def test_two_optimizers_under_partition_draw_their_own_bits():
    tx = optax.partition(
        {n: of.adamw(2**-8, moments="bfloat16") for n in "ab"}, {n: n for n in "ab"}
    )
    params = dict.fromkeys("ab", jnp.full(4096, 1.5, jnp.bfloat16))
    result, state = train(tx, params, [params])
    for tree in result, of.get_moments(state)[1]:
        assert abs(np.corrcoef(*(np.asarray(x, float) for x in tree.values()))[0, 1]) < 0.1
