"""`step` is `update` and `apply_updates`, whatever surrounds our optimizer."""

import jax
import jax.numpy as jnp
import optax
import pytest
from support import assert_close, assert_same_bits, draw, gradients, through_update, train

import optax_fused as of

PARAMS = draw(0)
GRADS = gradients(PARAMS)


def edit_updates(updates, params):
    updates["kernel"] = updates["kernel"].at[0].set(0)
    return updates


def edit_params(updates, params):
    params["bias"] = 2 * params["bias"]
    return updates


def swap(updates, params):
    return {"bias": updates["kernel"][0, :5], "kernel": updates["kernel"]}


def remember_norm():
    return optax.GradientTransformation(
        lambda _: jnp.zeros(()), lambda u, s, p: (u, optax.tree.norm(u))
    )


def jitted(tx):
    return optax.GradientTransformationExtraArgs(jax.jit(tx.init), jax.jit(tx.update))


def on_other_params(tx):
    def update(updates, state, params):
        return tx.update(updates, state, jax.tree.map(jnp.negative, params))

    return optax.GradientTransformation(tx.init, update)


def strict(tx):
    return optax.GradientTransformationExtraArgs(tx.init, lambda u, s, p: tx.update(u, s, p))


SURROUNDINGS = {
    **{
        f.__name__: lambda tx, f=f: optax.chain(tx, optax.stateless(f))
        for f in (edit_updates, edit_params, swap)
    },
    "reader": lambda tx: optax.chain(tx, remember_norm()),
    "flatten": optax.flatten,
    "complex": optax.contrib.split_real_and_imaginary,
    **{f.__name__: f for f in (jitted, on_other_params, strict)},
}


@pytest.mark.parametrize("name", SURROUNDINGS)
def test_whatever_other_transformations_do(name):
    tx = SURROUNDINGS[name](of.adamw(0.1, weight_decay=0.5))
    expected = train(tx, PARAMS, GRADS, "update")
    assert_close(train(tx, PARAMS, GRADS), expected)
    eager = train(tx, PARAMS, GRADS, step=lambda *arguments: of.step(tx, *arguments))
    assert_close(eager, expected)


def test_a_wrapper_that_resets_our_state():
    params = optax.LookaheadParams.init_synced(PARAMS)
    results = [
        train(optax.lookahead(m.adamw(0.1, b2=0.9), 2, 0.5, reset_state=True), params, GRADS)[0]
        for m in (of, optax)
    ]
    assert_close(*results)


@pytest.mark.parametrize("use_jit", [True, False])
def test_a_chain_that_ends_in_ours_gives_the_bits_of_update(use_jit):
    tx, params = optax.chain(optax.scale(2.0), of.adamw(0.01)), draw(0, dtype=jnp.bfloat16)
    call = jax.jit if use_jit else lambda f, **_: f
    results = [
        call(f, static_argnums=0)(tx, params, tx.init(params), params)
        for f in (of.step, through_update)
    ]
    assert_same_bits(*results)


def test_without_jit_a_transformation_may_look_at_its_values():
    def halve_large(updates, params):
        return updates / 2 if float(jnp.abs(updates).max()) > 0.3 else updates

    tx, params = optax.chain(of.sgd(1.0), optax.stateless(halve_large)), jnp.ones(4, jnp.bfloat16)
    assert of.step(tx, params, tx.init(params), params)[0].tolist() == [0.5] * 4


def test_nothing_depends_on_what_jit_has_cached():
    params = jnp.full(2**15, 1.5, jnp.bfloat16)
    tx = optax.chain(jitted(of.adam(2e-3)), optax.scale(0.5))
    first = train(tx, params, [params])
    train(tx, params, [params], "update")
    assert_same_bits(train(tx, params, [params]), first)
    assert 1.5 - first[0].astype(jnp.float32).mean() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.ema(0.5), of.adamw(0.1)),
        optax.chain(of.scale_by_adam(), optax.add_decayed_weights(0.5), optax.scale(-0.1)),
        optax.partition(
            {"a": of.adamw(0.1), "b": optax.sgd(0.1, 0.9)}, {"bias": "b", "kernel": "a"}
        ),
        optax.MultiSteps(of.adamw(0.1), 1),
    ],
)
def test_skip_and_active_hold_for_the_other_transformations(tx):
    params, state = train(tx, PARAMS, GRADS[:1])
    result, after = train(tx, params, GRADS[1:2], state=state, skip=True)
    assert_same_bits(result, params)
    assert of.get_stats(after)["skipped"] == 1
    assert_close(*(train(tx, params, GRADS[2:], state=s, skip=False)[0] for s in (after, state)))

    result, _ = train(tx, params, GRADS[1:2], state=state, active={"bias": False, "kernel": True})
    expected, _ = train(tx, params, GRADS[1:2], state=state)
    assert_close(result, expected | {"bias": params["bias"]})


@pytest.mark.parametrize("name", ["skip", "active", "grad_scale", "batch_weight"])
@pytest.mark.parametrize(
    "tx", [optax.adamw(0.1), optax.chain(optax.contrib.split_real_and_imaginary(of.adamw(0.1)))]
)
def test_an_extra_argument_that_would_be_dropped_raises(tx, name):
    with pytest.raises(ValueError, match=f"{name}= would have no effect.*optax_fused.chain"):
        of.step(tx, PARAMS, tx.init(PARAMS), PARAMS, **{name: 1})


def test_a_skipped_last_micro_batch_stays_out_of_the_other_states():
    tx = optax.chain(optax.trace(0.5), of.sgd(1.0, accumulate=2))
    params, state = train(tx, jnp.zeros(2), [jnp.ones(2)], skip=False)
    params, state = train(tx, params, [jnp.full(2, jnp.nan)], state=state, skip=True)
    assert (params.tolist(), state[0].trace.tolist()) == ([-1, -1], [1, 1])


def test_a_weight_under_multi_steps_raises():
    with pytest.raises(ValueError, match=r"batch_weight=.*accumulate="):
        train(optax.MultiSteps(of.sgd(1.0), 2), PARAMS, GRADS, batch_weight=3.0)
