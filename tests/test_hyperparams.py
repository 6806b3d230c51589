"""Hyperparameters are state: changing one takes effect, and compiles nothing."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    compilations,
    draw,
    each_backend,
    each_format,
    each_interface,
    gradients,
    stepper,
    through_update,
    train,
)

import optax_fused as of
from optax_fused import schedules
from optax_fused._state.hyperparams import two_floats


def rate_taken(step, state):
    """With a constant gradient and no decay, a step's length is the rate."""
    result, state = step(jnp.ones(()), state, jnp.zeros(()))
    return -float(result), state


@each_backend
def test_one_compile_across_changes(implementation):
    tx = optax.chain(optax.clip(9.0), of.adamw(0.1, clip_norm=1.0, implementation=implementation))
    step, state = stepper(tx), tx.init(jnp.zeros(()))
    changes = [
        ({}, 0.1),
        ({"learning_rate": 2}, 2.0),
        ({"learning_rate": schedules.linear(1.0, 0.0, 4)}, 0.5),
        ({"learning_rate": schedules.warmup_cosine(0.0, 1.0, 4, 9)}, 0.75),
        ({"learning_rate": jnp.float32(0.3), "weight_decay": 0.1, "clip_norm": 5}, 0.3),
        ({"eps": schedules.constant(1.0), "eps_root": np.float64(3.0)}, 0.1),
    ]
    with compilations() as seen:
        for values, expected in changes:
            taken, state = rate_taken(step, of.set_hyperparams(state, **values))
            assert taken == pytest.approx(expected, rel=1e-5)
    assert seen.count("jit(step)") == 1


@each_format
@each_interface
def test_one_compile_with_narrow_and_weakly_typed_parameters(moments, interface):
    tx = of.adamw(1, weight_decay=0, moments=moments)
    params = {"narrow": jnp.ones(4096, jnp.bfloat16), "wide": jnp.ones(3)}
    if interface == "step":
        params["weak"] = jnp.asarray(1.0)
    grads = jax.tree.map(lambda p: jnp.zeros(p.shape), params)
    step = stepper(tx, interface)
    with compilations() as seen:
        params, state = step(grads, tx.init(params), params)
        params, _ = step(grads, of.set_hyperparams(state, weight_decay=0.1), params)
    assert sum("step" in name or "through_update" in name for name in seen) == 1
    for param in params.values():
        assert param.astype(jnp.float32).mean() == pytest.approx(0.9, abs=2e-4)


def test_betas_stay_float32_beside_bfloat16_parameters():
    params = draw(0, dtype=jnp.bfloat16)
    result, state = train(of.adamw(1e-3), params, gradients(params, 1))
    assert of.get_hyperparams(state)["b2"] == np.float32(0.999)
    assert all(jnp.isfinite(x).all() for x in result.values())


@pytest.mark.parametrize(
    "rate", [schedules.linear(1.0, 0.0, 4), optax.linear_schedule(1.0, 0.0, 4)]
)
def test_get_gives_the_next_value_and_set_overrides_it(rate):
    tx = of.adamw(rate)
    step, state = stepper(tx), tx.init(jnp.zeros(()))
    for t, expected in enumerate([1.0, 0.75, 0.125, 0.125]):
        if t == 2:
            state = of.set_hyperparams(state, learning_rate=0.125)
        assert of.get_hyperparams(state)["learning_rate"] == expected
        taken, state = rate_taken(step, state)
        assert taken == pytest.approx(expected, rel=1e-5)


def test_functions_work_for_every_hyperparameter():
    params = draw(0)
    values = {"learning_rate": 0.1, "b1": 0.5, "b2": 0.9, "eps": 0.1, "eps_root": 0.01}
    functions = {name: (lambda t, x=x: x / (1 + t)) for name, x in values.items()}
    ours, theirs = of.adamw(**functions), optax.inject_hyperparams(optax.adamw)(**functions)
    assert_close(*(train(tx, params, gradients(params))[0] for tx in (ours, theirs)))


def test_get_and_set_work_inside_jit_and_wrappers():
    tx = optax.MultiSteps(optax.apply_if_finite(optax.chain(of.adamw(0.5)), 3), 2)

    @jax.jit
    def decay(state):
        rate = of.get_hyperparams(state)["learning_rate"]
        return of.set_hyperparams(state, learning_rate=schedules.linear(rate / 2, 0, 9), b1=rate)

    values = of.get_hyperparams(decay(tx.init(draw(0))))
    assert (values["learning_rate"], values["b1"]) == (0.25, 0.5)


def test_groups_follow_the_default_unless_they_have_a_value():
    groups = {"own": {"learning_rate": 1.0}, "heir": {"b1": 0.5}}
    state = of.adamw(2.0, groups=groups, labels={"bias": "own", "kernel": "heir"}).init(draw(0))

    def rates():
        return [of.get_hyperparams(state, g)["learning_rate"] for g in (None, "own", "heir")]

    state = of.set_hyperparams(state, learning_rate=3.0)
    assert rates() == [3, 1, 3]
    state = of.set_hyperparams(state, "heir", learning_rate=4.0)
    state = of.set_hyperparams(state, learning_rate=5.0)
    assert rates() == [5, 1, 4]


KINDS = {
    "number": lambda x: x,
    "numpy": np.float64,
    "array": jnp.float32,
    "schedule": lambda x: schedules.linear(x, x, 5),
    "function": lambda x: optax.constant_schedule(x),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_optimizer_that_steps_decides_unless_a_value_is_set(kind):
    old, new = (of.adamw(KINDS[kind](rate)) for rate in (0.25, 2.0))
    step, state = stepper(new), old.init(jnp.zeros(()))
    assert of.get_hyperparams(state)["learning_rate"] == 0.25
    with compilations() as seen:
        for change, expected in (
            ({}, 2.0),
            ({"learning_rate": 0.5}, 0.5),
            ({"learning_rate": None}, 2.0),
        ):
            state = of.set_hyperparams(state, **change)
            assert not change or of.get_hyperparams(state)["learning_rate"] == expected
            taken, state = rate_taken(step, state)
            assert taken == pytest.approx(expected, rel=1e-5)
            assert of.get_hyperparams(state)["learning_rate"] == expected
    assert seen.count("jit(step)") == 1


def test_a_run_resumes_under_other_arguments_as_in_optax():
    params, results = draw(0), []
    for library, schedule in (
        (of, schedules.warmup_cosine),
        (optax, optax.warmup_cosine_decay_schedule),
    ):
        state = train(library.adamw(schedule(0.0, 0.1, 1, 3), b2=0.9), params, gradients(params))[1]
        longer = library.adamw(schedule(0.0, 0.1, 1, 30), 0.5, 0.8, weight_decay=1.0)
        results.append(train(longer, params, gradients(params), state=state)[0])
    assert_close(*results)


def test_a_group_that_hands_its_value_back_follows_the_default_again():
    state = of.adamw(2.0, groups={"heir": {}}, labels="heir").init(draw(0))
    state = of.set_hyperparams(
        of.set_hyperparams(state, "heir", learning_rate=4.0), learning_rate=3.0
    )
    state = of.set_hyperparams(state, "heir", learning_rate=None)
    assert of.get_hyperparams(state, "heir")["learning_rate"] == 3
    assert (
        of.get_hyperparams(of.set_hyperparams(state, learning_rate=None), "heir")["learning_rate"]
        == 2
    )


def test_a_set_value_has_a_derivative():
    tx = of.adamw(1.0)

    def moved(rate):
        state = of.set_hyperparams(tx.init(jnp.zeros(())), learning_rate=rate)
        return of.step(tx, 1.0, state, jnp.zeros(()))[0]

    assert jax.jit(jax.grad(moved))(0.3) == pytest.approx(-1, rel=1e-5)


def test_a_value_is_set_in_each_optimizer_that_has_it():
    tx = optax.partition({"a": of.adamw(0.1), "b": of.adam(0.1)}, {"bias": "a", "kernel": "b"})
    state = of.set_hyperparams(tx.init(draw(0)), weight_decay=0.25, b1=0.5)
    a, b = (of.get_hyperparams(state.inner_states[name]) for name in "ab")
    assert (a["weight_decay"], a["b1"], b["b1"]) == (0.25, 0.5, 0.5)


def test_a_function_needs_no_value_past_the_last_step():
    def run(library, rate):
        tx, params = library.sgd(rate), draw(0)
        return train(tx, params, gradients(params), step=functools.partial(through_update, tx))[0]

    def table(count):
        return [0.1, 0.2, 0.3][count]

    assert_close(run(of, table), run(optax, table))

    def size(length, library):
        tx, params = library.sgd(lambda count: 0.1 * jnp.sqrt(1 - count / length)), draw(0)

        def step(carry, _):
            return through_update(tx, params, carry[1], carry[0]), None

        result, state = jax.lax.scan(step, (params, tx.init(params)), length=3)[0]
        return optax.tree.norm(result), state

    (found, state), (expected, _) = (jax.grad(size, has_aux=True)(2.5, x) for x in (of, optax))
    assert_close(found, expected, 1e-5)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


@pytest.mark.parametrize("steady", [0, 2, 7])
def test_a_function_that_changes_with_each_call_raises(steady):
    rates, params = iter([0.1] * steady + [*np.arange(2, 20) / 10]), draw(0)
    tx = of.sgd(lambda _: next(rates))
    with pytest.raises(ValueError, match=r"learning_rate returns .* and then"):
        train(tx, params, gradients(params), step=functools.partial(through_update, tx))


def test_a_weakly_typed_float64_keeps_its_digits():
    def run(rate, b2, library):
        params = draw(0, {"w": (64, 80)}, jnp.float64)
        return train(library.adam(rate, b2=b2), params, gradients(params))[0]

    with jax.enable_x64(True):
        found, expected = (jax.jit(run, static_argnums=2)(0.1, 0.999, x) for x in (of, optax))
        assert_close(found, expected, 1e-12)
        tx = of.adam(0.1)
        state = tx.init(jnp.ones(4, jnp.float64))
        changed = jax.jit(lambda b2: of.set_hyperparams(state, b2=b2))(0.999)
        assert jax.tree.map(jnp.result_type, changed) == jax.tree.map(jnp.result_type, state)
        # On a GPU, XLA skips a cast to float32 if its result is widened again.
        assert "(tensor<f32>) -> tensor<f64>" not in jax.jit(two_floats).lower(0.1).as_text()
