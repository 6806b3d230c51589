"""`of.chain` gives any transformation our guards, our rounding and a smaller state."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_only_skipped,
    assert_same_bits,
    draw,
    each_interface,
    gradients,
    stepper,
    train,
)

import optax_fused as of

PARAMS = draw(0, {"bias": (5,), "kernel": (32, 160)})
GRADS = gradients(PARAMS, 4)
MEMBERS = {
    "adafactor": optax.adafactor(0.01, min_dim_size_to_factor=16, momentum=0.9),
    "adabelief": optax.adabelief(0.01),
    "lamb": optax.lamb(0.01),
    "ademamix": optax.contrib.ademamix(0.01),
    "schedule_free": optax.contrib.schedule_free_adamw(0.1),
    "muon": optax.contrib.muon(0.1),
    "partition": optax.partition(
        {"a": optax.sgd(0.1, 0.9), "b": optax.adam(0.01, mu_dtype=jnp.bfloat16)},
        {"bias": "b", "kernel": "a"},
    ),
}
each_member = pytest.mark.parametrize("name", MEMBERS)


@each_member
def test_is_optaxs_chain_with_our_guards(name):
    tx = of.chain(MEMBERS[name], clip_norm=1.0, skip_nonfinite=True)
    step, grads = stepper(tx), jax.tree.map(lambda g: 8 * g, GRADS)
    params, state = train(tx, PARAMS, grads, step=step, grad_scale=8.0)
    theirs = optax.chain(optax.clip_by_global_norm(1.0), MEMBERS[name])
    assert_close(params, train(theirs, PARAMS, GRADS, "update")[0])
    assert_close(of.get_stats(state)["grad_norm"], optax.tree.norm(GRADS[-1]))

    result, after = step(
        grads[0] | {"bias": grads[0]["bias"] * jnp.nan}, state, params, grad_scale=8.0
    )
    assert_same_bits(result, params)
    assert_only_skipped(after, state)


@each_member
def test_bfloat16_state_and_parameters_follow_float32(name):
    tx, start = of.chain(MEMBERS[name], moments="bfloat16"), optax.tree.cast(PARAMS, jnp.bfloat16)
    wide = optax.tree.cast(start, jnp.float32)
    params, state = train(tx, start, GRADS, "update")
    chex.assert_trees_all_equal_shapes_and_dtypes((params, state), (start, tx.init(start)))
    mirrors = [x for x in jax.tree.leaves(state.members) if x.shape == (32, 160)]
    assert mirrors and all(x.dtype == jnp.bfloat16 for x in mirrors)

    moved, expected = (
        np.ravel(x["kernel"].astype(jnp.float32) - wide["kernel"])
        for x in (params, train(MEMBERS[name], wide, GRADS)[0])
    )
    assert moved @ expected / (expected @ expected) == pytest.approx(1, abs=0.05)


@each_interface
def test_small_updates_and_a_slow_decay_add_up(interface):
    tx, params = of.chain(optax.adam(1e-4), moments="bfloat16"), jnp.full(8192, 1.5, jnp.bfloat16)
    step, grads = stepper(tx, interface), jnp.ones_like(params)
    params, state = jax.lax.fori_loop(
        0, 1000, lambda _, c: step(grads, c[1], c[0]), (params, tx.init(params))
    )
    assert np.asarray(params, float).mean() == pytest.approx(1.4, abs=2e-3)
    assert np.asarray(state.members[0][0].nu, float).mean() == pytest.approx(
        1 - 0.999**1000, rel=0.01
    )


def test_members_get_float32_and_the_extra_arguments_that_are_not_ours():
    def update(updates, state, params, *, value):
        assert updates.dtype == params.dtype == jnp.float32
        return value * updates, state

    tx = of.chain(optax.GradientTransformationExtraArgs(optax.identity().init, update))
    params = jnp.ones(4, jnp.bfloat16)
    assert train(tx, params, [params], value=2.0, skip=False)[0].tolist() == [3] * 4


@pytest.mark.parametrize("moments", ["float32", "bfloat16"])
def test_an_inactive_leaf_keeps_its_part_of_the_members_state(moments):
    tx = of.chain(MEMBERS["adafactor"], moments=moments)
    params, state = train(tx, PARAMS, GRADS[:1])
    result, after = train(tx, params, [GRADS[1] | {"kernel": None}], state=state)
    kept = [
        [p["kernel"], *(x for k, x in jax.tree.leaves_with_path(s.members) if "kernel" in str(k))]
        for p, s in ((result, after), (params, state))
    ]
    assert_same_bits(*kept)
    assert not np.array_equal(result["bias"], params["bias"])


def test_hyperparameters_reach_ours_among_the_members_and_a_scale_applies_once():
    tx, params = of.chain(of.sgd(1.0), clip_norm=9.0), jnp.zeros(())
    state = of.set_hyperparams(
        tx.init(params), learning_rate=0.5, learning_rate_scale=0.5, clip_norm=2.0
    )
    values = of.get_hyperparams(state)
    assert [values[n] for n in ("learning_rate", "learning_rate_scale", "clip_norm")] == [
        0.5,
        0.5,
        2,
    ]
    assert train(tx, params, [4.0], state=state)[0] == -0.5


def test_works_without_the_parameters():
    tx = of.chain(optax.sgd(0.5, 0.9), clip_norm=1.0)
    assert tx.update(jnp.full(4, 3.0), tx.init(jnp.ones(4)))[0].tolist() == [-0.25] * 4


@pytest.mark.parametrize(
    "option", [{"ema": 0.5}, {"accumulate": 2}, {"offload": True}, {"param_rounding": "nearest"}]
)
def test_an_option_that_cannot_work_from_within_raises(option):
    with pytest.raises(ValueError, match=f"Pass {next(iter(option))}= to optax_fused.chain"):
        of.chain(optax.clip(1.0), of.adamw(0.1, **option)).init(PARAMS)


def test_ours_among_the_members_keeps_its_own_clocks_and_scales():
    alone = of.adamw(0.1, moments="float8")
    grads = [GRADS[0], *[GRADS[1] | {"kernel": None}] * 20, GRADS[2]]
    assert_close(*(train(tx, PARAMS, grads)[0] for tx in (of.chain(alone), alone)))


def test_a_gradient_of_none_needs_the_parameters():
    for tx in of.chain(optax.adam(0.1)), of.sgd(0.1, accumulate=2):
        with pytest.raises(ValueError, match=r"gradient of bias is None.*state, params"):
            tx.update(PARAMS | {"bias": None}, tx.init(PARAMS))
