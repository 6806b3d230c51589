"""A running job can change its format, and come from or go back to Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, clocks, draw, each_format, gradients, train

import optax_fused as of

PARAMS = draw(0)
GRADS = gradients(PARAMS, 6)
RATE = optax.linear_schedule(0.1, 0.0, 10)


def guarded(tx):
    return optax.apply_if_finite(optax.chain(optax.clip(1.0), tx), 3)


@pytest.mark.parametrize("wrap", [lambda tx: tx, guarded, lambda tx: optax.MultiSteps(tx, 2)])
@pytest.mark.parametrize("modules", [(optax, of), (of, optax)])
def test_a_switch_in_mid_run_changes_nothing(wrap, modules):
    first, second = (wrap(module.adamw(RATE, b2=0.9)) for module in modules)
    params, state = train(first, PARAMS, GRADS[:3])
    switched, _ = train(second, params, GRADS[3:], state=of.convert_state(state, second, params))
    assert_close(switched, train(first, params, GRADS[3:], state=state)[0])


@each_format
@pytest.mark.parametrize("amsgrad", [False, True])
def test_moments_survive_the_way_into_a_format_and_back(moments, amsgrad):
    _, state = train(optax.adamw(0.1), PARAMS, GRADS)
    tx = of.adamw(0.1, moments=moments, amsgrad=amsgrad)
    converted = of.convert_state(state, tx, PARAMS)
    chex.assert_trees_all_equal_shapes_and_dtypes(converted, tx.init(PARAMS))
    assert clocks(converted) == [6, 6]

    mu, nu = of.get_moments(converted)
    for name in PARAMS:
        np.testing.assert_allclose(nu[name], state[0].nu[name], rtol=0.25)
        error = np.abs(mu[name] - state[0].mu[name])
        assert np.all(error <= np.abs(mu[name]) / 7 + np.sqrt(nu[name]) / 100)
    back = of.convert_state(converted, optax.adamw(0.1), PARAMS)[0]
    assert_same_bits((back.count, back.mu, back.nu), (state[0].count, mu, nu))


def test_clocks_residuals_and_set_values_carry_over():
    params = draw(0, dtype=jnp.bfloat16)
    source = of.adamw(0.1, param_rounding="compensated")
    _, state = train(source, params, [params, params | {"bias": None}])
    state = of.set_hyperparams(state, b1=0.5)
    target = of.adamw(0.25, moments="packed16", param_rounding="compensated")
    converted = of.convert_state(state, target, params)
    assert_same_bits(*((s.count, s.per_leaf, s.moments["residual"]) for s in (converted, state)))
    values = of.get_hyperparams(converted)
    assert (values["learning_rate"], values["b1"]) == (0.25, 0.5)


def test_a_partition_becomes_groups():
    labels = {"bias": "a", "kernel": "b"}
    source = optax.partition({"a": optax.adamw(0.1, b2=0.9), "b": optax.adamw(0.2, b2=0.9)}, labels)
    target = of.adamw(0.1, b2=0.9, groups={"a": {}, "b": {"learning_rate": 0.2}}, labels=labels)
    params, state = train(source, PARAMS, GRADS[:3])
    result, _ = train(target, params, GRADS[3:], state=of.convert_state(state, target, params))
    assert_close(result, train(source, PARAMS, GRADS)[0])


def test_the_source_outlives_a_donated_result():
    tx = of.adamw(0.1)
    state = tx.init(PARAMS)
    jax.jit(lambda s: tx.update(PARAMS, s, PARAMS), donate_argnums=0)(
        of.convert_state(state, tx, PARAMS)
    )
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(
    "source, params, message",
    [
        (optax.sgd(0.1), PARAMS, "no moments of adamw"),
        (optax.adamw(0.1), PARAMS | {"bias": jnp.ones(6)}, r"At bias.*\(5,\).*\(6,\)"),
        (optax.adamw(0.1), PARAMS | {"gain": jnp.ones(6)}, "At gain"),
        (optax.MultiSteps(optax.adamw(0.1), 2), PARAMS, "no place for .*acc_grads"),
    ],
)
def test_what_does_not_fit_raises(source, params, message):
    with pytest.raises(ValueError, match=message):
        of.convert_state(source.init(PARAMS), of.adamw(0.1), params)


def test_a_set_value_reaches_the_groups_that_follow_the_default():
    labels = {"bias": "own", "kernel": "default"}
    state = of.adamw(0.1, groups={"own": {}, "chosen": {}}, labels=labels).init(PARAMS)
    state = of.set_hyperparams(state, learning_rate=0.5)
    state = of.set_hyperparams(state, "chosen", learning_rate=2.0)
    groups = {"own": {"learning_rate": 0.0}, "chosen": {}, "new": {}}
    state = of.convert_state(state, of.adamw(0.1, groups=groups, labels=labels), PARAMS)
    assert [of.get_hyperparams(state, name)["learning_rate"] for name in groups] == [0, 2, 0.5]


def test_a_schedule_function_is_read_at_the_count_that_carries_over():
    _, state = train(optax.adamw(RATE), PARAMS, GRADS)
    converted = of.convert_state(state, guarded(of.adamw(RATE)), PARAMS)
    assert_close(of.get_hyperparams(converted)["learning_rate"], 0.04)


@each_format
def test_moments_of_a_batch_of_states(moments):
    tx, params = of.adamw(0.1, moments=moments), jnp.ones(3)
    sizes = jnp.array([1.0, 10, 100])
    states = jax.vmap(lambda size: tx.update(size * params, tx.init(params), params)[1])(sizes)
    np.testing.assert_allclose(of.get_moments(states)[0], np.outer(sizes, params) / 10, rtol=0.13)
    with pytest.raises(ValueError, match=r"batch of \(3,\)"):
        of.convert_state(states, tx, params)
