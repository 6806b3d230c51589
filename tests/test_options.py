"""Skips, clipping, groups and the other options do what they say, in every format."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from support import (
    assert_close,
    assert_only_skipped,
    assert_same_bits,
    clocks,
    draw,
    each_backend,
    each_format,
    each_interface,
    gradients,
    stepper,
    train,
)

import optax_fused as of

MIXED = {"bias": jnp.float32, "kernel": jnp.bfloat16}


def test_amsgrad_follows_pytorch():
    tx, grads = of.adamw(1.0, weight_decay=0.0, amsgrad=True), [1.0] + [0.01] * 99
    before, state = train(tx, jnp.zeros(()), grads[:-1])
    assert tx.update(grads[-1], state, before)[0] == pytest.approx(-0.0976, abs=1e-4)


def test_cautious_decay_needs_strictly_the_same_sign():
    tx = of.adamw(0.1, weight_decay=0.5, cautious_weight_decay=True)
    result, _ = train(tx, jnp.array([2.0, 2, 2, -2]), [jnp.array([1.0, -1, 0, -1])])
    assert_close(result, np.array([1.8, 2.1, 2, -1.8]))


@each_backend
@pytest.mark.parametrize("how", ["none", "active"])
def test_a_skipped_leaf_has_its_own_clock(implementation, how):
    params, tx = draw(0), of.adamw(0.1, weight_decay=0.5, implementation=implementation)
    grads, step = gradients(params, 4), stepper(tx)
    result, state = params, tx.init(params)
    for t, one in enumerate(grads):
        extra = {"active": {"bias": t % 2 == 1, "kernel": True}} if how == "active" else {}
        one = one | {"bias": None} if how == "none" and t % 2 == 0 else one
        result, state = step(one, state, result, **extra)
    assert clocks(state) == [2, 4]
    expected = oracle.adamw_tree(params, grads, 0.1, weight_decay=0.5)
    odd = [one["bias"] for one in grads[1::2]]
    assert_close(
        result, expected | {"bias": oracle.adamw(params["bias"], odd, 0.1, weight_decay=0.5)}
    )


@each_format
@each_interface
def test_skips_keep_every_bit(moments, interface):
    rate = of.schedules.linear(0.1, 0.0, 10)
    tx = of.adamw(
        rate, moments=moments, amsgrad=True, param_rounding="compensated", skip_nonfinite=True
    )
    params, step = draw(0, dtype=MIXED), stepper(tx, interface)
    good, on = gradients(params)[0], {"bias": True, "kernel": True}
    params, state = step(good, tx.init(params), params, skip=False, active=on)
    params["bias"] = params["bias"].at[0].set(-0.0)

    for bad, skip in (jnp.nan, False), (jnp.inf, False), (0.0, True):
        grads = good | {"bias": good["bias"].at[2].set(bad)}
        result, after = step(grads, state, params, skip=skip, active=on)
        assert_same_bits(result, params)
        assert_only_skipped(after, state)

    # An inactive leaf's gradient is not even looked at.
    grads = good | {"kernel": good["kernel"] * jnp.nan}
    result, after = step(grads, state, params, skip=False, active=on | {"kernel": False})
    assert clocks(after) == [2, 1]
    assert not np.array_equal(result["bias"], params["bias"])
    kept = [
        (p["kernel"], [t["kernel"] for t in s.moments.values()], of.get_moments(s)[0]["kernel"])
        for p, s in ((result, after), (params, state))
    ]
    assert_same_bits(*kept)


@each_backend
@pytest.mark.parametrize("scale", [1e-3, 10.0])
def test_clipping_and_loss_scaling_match_optax(implementation, scale):
    params = draw(0)
    grads = gradients(params, scale=scale)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, b2=0.9, eps=0.01))
    ours = of.adamw(0.1, b2=0.9, eps=0.01, clip_norm=1.0, implementation=implementation)
    result, state = train(ours, params, jax.tree.map(lambda g: g * 512, grads), grad_scale=512.0)
    assert_close(result, train(theirs, params, grads)[0])
    assert_close(of.get_stats(state)["grad_norm"], optax.tree.norm(grads[-1]))


@each_backend
def test_a_huge_gradient_is_clipped_and_not_skipped(implementation):
    tx = of.adamw(0.1, clip_norm=1.0, skip_nonfinite=True, implementation=implementation)
    _, state = train(tx, jnp.zeros(400), [jnp.full(400, 3e38)])
    assert of.get_stats(state)["skipped"] == 0
    assert_close(of.get_moments(state)[0], np.full(400, 0.1 / 20))


def test_groups_match_optax_partition_under_one_norm():
    params, labels = draw(0), {"bias": "slow", "kernel": "default"}
    own = {"learning_rate": 0.01, "b1": 0.5, "weight_decay": 0.0, "nesterov": True}
    shared = {"learning_rate": 0.1, "b2": 0.9, "eps": 0.01, "weight_decay": 0.5}
    ours = of.adamw(**shared, clip_norm=0.5, groups={"slow": own}, labels=lambda _: labels)
    parts = {"default": optax.adamw(**shared), "slow": optax.adamw(**shared | own)}
    theirs = optax.chain(optax.clip_by_global_norm(0.5), optax.partition(parts, labels))
    assert_close(*(train(tx, params, gradients(params))[0] for tx in (ours, theirs)))


@each_format
def test_a_group_has_its_own_format(moments):
    params, labels = draw(0), {"bias": "default", "kernel": "own"}
    own = {"moments": moments, "amsgrad": True}
    mixed, _ = train(of.adamw(0.1, groups={"own": own}, labels=labels), params, gradients(params))
    alone, _ = train(of.adamw(0.1, **own), params, gradients(params))
    assert_close(mixed["kernel"], alone["kernel"])
    assert_close(mixed["bias"], oracle.adamw_tree(params, gradients(params), 0.1)["bias"])


def test_counters_saturate():
    tx, params, top = of.adamw(0.1, moments="packed16"), draw(0), np.iinfo(np.int32).max
    state = tx.init(params)
    counters = {key: x.at[0].set(top) for key, x in state.counters.items()}
    state = state._replace(count=state.count + top, counters=counters)
    for skip in False, True:
        params, state = train(tx, params, gradients(params, 1), state=state, skip=skip)
    assert {int(state.count), int(of.get_stats(state)["skipped"]), *clocks(state)} == {top}
    assert np.isfinite(params["kernel"]).all()


@each_interface
def test_integer_parameters_without_gradients_pass_through(interface):
    params = {"w": jnp.ones(3), "n": jnp.arange(3)}
    grads = jax.grad(lambda p: p["w"].sum(), allow_int=True)(params)
    for one in grads, grads | {"n": None}:
        result, _ = train(of.adamw(0.1, weight_decay=0.0), params, [one], interface)
        assert_same_bits(result["n"], params["n"])
        assert_close(result["w"], np.full(3, 0.9))
