"""`accumulate=k` steps on the mean of k micro-batches."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    clocks,
    compilations,
    draw,
    each_interface,
    each_optimizer,
    gradients,
    ours,
    stepper,
    theirs,
    train,
)

import optax_fused as of

PARAMS = draw(0, {"bias": (5,), "kernel": (64, 80)})
GRADS = gradients(PARAMS, 7)
RATE = optax.linear_schedule(0.1, 0.0, 4)


def mean(grads, weights):
    return jax.tree.map(lambda *own: np.average(own, 0, weights).astype(np.float32), *grads)


@each_optimizer
@each_interface
def test_matches_multi_steps(name, interface):
    reference = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), theirs(name, RATE)), 3)
    result, state = train(ours(name, RATE, accumulate=3, clip_norm=1.0), PARAMS, GRADS, interface)
    assert_close(result, train(reference, PARAMS, GRADS)[0], 5e-6)
    stats = of.get_stats(state)
    assert (stats["count"], stats["stepped"]) == (2, False)
    assert_close(stats["grad_norm"], optax.tree.norm(mean(GRADS[3:6], None)))


@pytest.fixture(scope="module")
def guarded():
    tx = of.sgd(1.0, accumulate=3, skip_nonfinite=True)
    return tx, stepper(tx)


def call(step, params, state, grads, weight=1.0, scale=1.0, skip=False):
    scaled = jax.tree.map(lambda g: g * scale, grads)
    return step(scaled, state, params, batch_weight=weight, grad_scale=scale, skip=skip)


def test_each_micro_batch_has_its_own_weight_and_scale(guarded):
    (tx, step), params = guarded, PARAMS
    state, weights, stepped = tx.init(params), [100.0, 7.0, 2000.0], []
    for grads, weight, scale in zip(GRADS, weights, (1.0, 512.0, 0.25), strict=False):
        assert_same_bits(params, PARAMS)
        params, state = call(step, params, state, grads, weight, scale)
        stepped.append(of.get_stats(state)["stepped"])
    assert stepped == [False, False, True]
    assert_close(params, optax.tree.sub(PARAMS, mean(GRADS[:3], weights)))


@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize("how", [{}, {"skip": True}, {"weight": 0.0}])
def test_a_dropped_micro_batch_counts_toward_k_but_not_in_the_mean(guarded, position, how):
    (tx, step), params = guarded, PARAMS
    state = tx.init(params)
    for number, grads in enumerate(GRADS[:6]):
        if number == position:
            grads = grads | {
                "kernel": grads["kernel"].at[9, 9].set(1e9 if "skip" in how else jnp.nan)
            }
        params, state = call(step, params, state, grads, **how if number == position else {})
    first = mean(GRADS[:3], np.arange(3) != position)
    assert_close(params, optax.tree.sub(PARAMS, optax.tree.add(first, mean(GRADS[3:6], None))))
    assert [of.get_stats(state)[n] for n in ("count", "skipped", "dropped")] == [2, 0, 1]


def test_a_step_with_no_micro_batch_left_is_skipped(guarded):
    (tx, step), params = guarded, PARAMS
    state = tx.init(params)
    for _ in range(3):
        params, state = call(step, params, state, GRADS[0], skip=True)
    assert_same_bits(params, PARAMS)
    assert [of.get_stats(state)[n] for n in ("count", "skipped", "stepped")] == [0, 1, False]


def test_k_changes_without_recompiling():
    tx = of.sgd(1.0, accumulate=of.schedules.linear(1, 3, 2))
    step, state, pattern = stepper(tx), tx.init(PARAMS), ""
    with compilations() as seen:
        for number in range(12):
            if number == 8:
                state = of.set_hyperparams(state, accumulate=2)
            state = step(GRADS[0], state, PARAMS)[1]
            pattern += ".S"[int(of.get_stats(state)["stepped"])]
    assert pattern == "S.S..S..S.S."
    assert seen.count("jit(step)") == 1


def test_a_leaf_steps_if_any_micro_batch_had_its_gradient():
    tx, grads = of.sgd(1.0, 0.0, accumulate=2), GRADS[0]
    absent = grads | {"bias": None}
    result, state = train(tx, PARAMS, [grads, absent, absent, absent, absent, grads])
    assert_close(result["bias"], PARAMS["bias"] - grads["bias"])
    assert clocks(state) == [2, 3]


def test_a_bfloat16_sum_keeps_small_micro_batches():
    tx, params = of.sgd(1.0, accumulate=101, accumulate_dtype=jnp.bfloat16), jnp.zeros(8192)
    result, state = train(tx, params, [params + 1, *[params + 1e-3] * 100])
    assert state.moments["grad_sum"].dtype == jnp.bfloat16
    assert result.mean() == pytest.approx(-1.1 / 101, rel=2e-3)


def test_under_vmap_each_run_has_its_own_cycle():
    def run(k):
        return train(of.sgd(1.0, accumulate=k), jnp.zeros(()), [1.0] * 6)[0]

    assert jax.jit(jax.vmap(run))(jnp.array([1, 2, 4])).tolist() == [-6, -3, -1]
