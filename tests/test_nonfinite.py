"""Every promise about NaN and infinity, at sizes where compilers vectorise and call libraries."""

import jax.numpy as jnp
import optax
import pytest
from support import (
    SMALLEST,
    assert_close,
    assert_only_skipped,
    assert_same_bits,
    draw,
    each_format,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of

pytestmark = pytest.mark.optimized

SHAPES = {"small": (7,), "vector": (4096,), "matrix": (257, 515)}
each_dtype = pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])


def poisoned(grads, name, position, value):
    leaf = grads[name]
    return grads | {name: leaf.ravel().at[position].set(value).reshape(leaf.shape)}


@each_format
@each_dtype
def test_a_bad_gradient_anywhere_is_skipped(moments, dtype):
    tx, params = of.adamw(0.1, moments=moments, skip_nonfinite=True), draw(0, SHAPES, dtype)
    step, good = stepper(tx), gradients(params, 1)[0]
    params, state = step(good, tx.init(params), params)
    for name in SHAPES:
        for position in 0, -1, slice(None):
            for value in jnp.nan, jnp.inf, -jnp.inf:
                result, after = step(poisoned(good, name, position, value), state, params)
                assert of.get_stats(after)["skipped"] == 1, (name, position, value)
                assert_same_bits((result, after.moments), (params, state.moments))


@each_format
@each_dtype
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.1, "amsgrad": True}])
def test_a_nan_harms_its_own_parameter_alone(moments, dtype, options):
    tx, params = of.adamw(0.1, moments=moments, **options), draw(0, SHAPES, dtype)
    step, results = stepper(tx), []
    for value in 0.0, jnp.nan:
        grads = gradients(params)
        for name in SHAPES:
            grads[1] = poisoned(grads[1], name, 5, value)
        results.append(train(tx, params, grads, step=step)[0])
    clean, hit = results
    for name in SHAPES:
        assert jnp.isnan(hit[name].ravel()[5])
        hit = poisoned(hit, name, 5, clean[name].ravel()[5])
    assert_same_bits(hit, clean)


@pytest.mark.parametrize("name", ["lion", "sgd", "chain"])
def test_every_rule_skips_a_nan_and_otherwise_shows_it(name):
    params = draw(0, SHAPES, jnp.bfloat16)
    grads = gradients(params, 1)[0]
    guarded, plain = (ours(name, moments=SMALLEST[name], skip_nonfinite=x) for x in (True, False))
    steps = [stepper(tx) for tx in (guarded, plain)]
    for leaf in SHAPES:
        bad, state = poisoned(grads, leaf, 5, jnp.nan), guarded.init(params)
        result, after = steps[0](bad, state, params)
        assert_same_bits(result, params)
        assert_only_skipped(after, state)
        result, _ = steps[1](bad, state, params)
        assert jnp.isnan(result[leaf].ravel()[5])
        assert sum(jnp.isnan(x).sum() for x in result.values()) == 1


def test_multi_steps_recovers_from_a_nan():
    tx, params = optax.MultiSteps(of.adamw(0.1, skip_nonfinite=True), 2), draw(0, SHAPES)
    grads = gradients(params, 6)
    result, state = train(tx, params, [poisoned(grads[0], "vector", 9, jnp.nan), *grads[1:]])
    assert (of.get_stats(state)["count"], of.get_stats(state)["skipped"]) == (2, 1)
    assert_close(result, train(tx, params, grads[2:])[0])
