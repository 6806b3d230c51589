"""With no options, the results are Optax's and the paper's."""

import inspect

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import (
    assert_close,
    draw,
    each_backend,
    each_interface,
    gradients,
    through_update,
    train,
)

import optax_fused as of

pytestmark = pytest.mark.optimized

shapes = st.lists(st.integers(1, 13), max_size=3).map(tuple)
numbers = st.fixed_dictionaries(
    {
        "learning_rate": st.sampled_from([1e-3, 0.1]),
        "b1": st.sampled_from([0.0, 0.9, 0.98]),
        "b2": st.sampled_from([0.5, 0.95, 0.999]),
        "eps": st.sampled_from([1e-8, 1e-3]),
        "eps_root": st.sampled_from([0.0, 1e-4]),
        "weight_decay": st.sampled_from([0.0, 0.5]),
        "nesterov": st.booleans(),
    }
)
flags = st.fixed_dictionaries(
    dict.fromkeys(["amsgrad", "cautious_weight_decay", "bias_correction"], st.booleans())
)
interfaces = st.sampled_from(["step", "update"])
LARGE_STEPS = {"learning_rate": 0.1, "weight_decay": 0.5}


@pytest.mark.parametrize("name", ["adamw", "adam", "scale_by_adam", "lion", "sgd"])
def test_signature_starts_with_optaxs(name):
    ours, theirs = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(m, name)).parameters.values()
        ]
        for m in (of, optax)
    )
    assert ours[: len(theirs)] == theirs


def test_is_a_transformation_with_extra_arguments():
    tx, params = of.adamw(0.1), draw(0)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert_close(*(tx.update(params, tx.init(params), params, **x)[0] for x in ({"loss": 1}, {})))


@each_backend
@given(shape=shapes, options=numbers, interface=interfaces)
@example(shape=(3, 50), options=LARGE_STEPS, interface="step")
def test_adamw_matches_optax(implementation, shape, options, interface):
    params = draw(0, {"w": shape})
    grads = gradients(params)
    tx = of.adamw(**options, implementation=implementation)
    ours, state = train(tx, params, grads, interface)
    theirs, (adam, *_) = train(optax.adamw(**options), params, grads, "update")
    # In float32, Optax's 1 - 0.999**t is itself off by up to 3e-5, and its step by half that.
    chex.assert_trees_all_close(ours, theirs, rtol=1e-6, atol=3 * 2e-5 * options["learning_rate"])
    assert_close(of.get_moments(state), (adam.mu, adam.nu))


@each_backend
@given(
    shape=shapes,
    options=numbers,
    more=flags,
    interface=interfaces,
    grad_dtype=st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16]),
)
@example(shape=(3, 50), options=LARGE_STEPS, more={}, interface="step", grad_dtype=jnp.float32)
def test_adamw_matches_the_oracle(implementation, shape, options, more, interface, grad_dtype):
    params = draw(0, {"w": shape})
    grads = [draw(t + 1, {"w": shape}, grad_dtype, 0.3**t) for t in range(4)]
    tx = of.adamw(**options, **more, implementation=implementation)
    ours, _ = train(tx, params, grads, interface)
    assert_close(ours, oracle.adamw_tree(params, grads, **options, **more))


@each_backend
@pytest.mark.parametrize("name, args", [("adam", (0.1, 0.8, 0.9)), ("scale_by_adam", (0.8, 0.9))])
def test_relatives_match_optax_without_params(implementation, name, args):
    params, results = draw(0), []
    for tx in getattr(of, name)(*args, implementation=implementation), getattr(optax, name)(*args):
        state, update = tx.init(params), jax.jit(tx.update)
        for grads in gradients(params):
            updates, state = update(grads, state)
        results.append(updates)
    assert_close(*results)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": {"bias": False, "kernel": True}},
        {"mask": lambda params: jax.tree.map(lambda p: p.ndim > 1, params)},
        {"mask": False},
        {"weight_decay": optax.linear_schedule(0.5, 0.0, 3)},
        {"learning_rate": optax.exponential_decay(0.1, 1, 0.5)},
    ],
)
def test_masks_and_schedule_functions_match_optax(options):
    params, options = draw(0), LARGE_STEPS | {"b2": 0.9} | options
    assert_close(*(train(m.adamw(**options), params, gradients(params))[0] for m in (of, optax)))


def test_mu_dtype_matches_optax():
    params = draw(0)
    # A power of two, since Optax multiplies b1 and mu in bfloat16.
    ours, theirs = (
        train(m.adamw(0.1, 0.5, 0.9, mu_dtype=jnp.bfloat16), params, gradients(params))
        for m in (of, optax)
    )
    assert ours[1].moments["mu_bfloat16"]["bias"].dtype == jnp.bfloat16
    assert_close(ours[0], theirs[0])


@each_interface
@pytest.mark.parametrize(
    "dtype, tolerance", [("float64", 1e-13), ("complex64", 2e-6), ("complex128", 1e-13)]
)
def test_wide_and_complex_parameters_match_optax(interface, dtype, tolerance):
    with jax.enable_x64(dtype != "complex64"):
        phase = 1 + 2j if "complex" in dtype else 1
        params = jax.tree.map(lambda x: x * phase, draw(0, dtype=dtype))
        grads = gradients(params)
        grads[1] = jax.tree.map(lambda x: x * phase, grads[1])
        ours, theirs = (
            train(m.adamw(b2=0.9, **LARGE_STEPS), params, grads, interface)[0] for m in (of, optax)
        )
        chex.assert_trees_all_equal_dtypes(ours, params)
        assert_close(ours, theirs, tolerance)


@each_backend
def test_float32_stays_float32_under_x64(implementation):
    params = draw(0)
    tx = of.adamw(0.1, moments="packed16", clip_norm=1.0, implementation=implementation)
    expected = train(tx, params, gradients(params, 1))
    with jax.enable_x64():
        actual = train(tx, params, gradients(params, 1))
    chex.assert_trees_all_equal_dtypes(actual, expected)
    assert_close(actual[0], expected[0])


@each_backend
@pytest.mark.parametrize("step", [of.step, through_update])
def test_known_answers_without_jit(implementation, step):
    tx = of.adamw(0.01, weight_decay=0.1, implementation=implementation)
    params = {"pair": jnp.array([1.0, -2.0]), "zero": jnp.ones(()), "none": jnp.ones(())}
    grads = {"pair": jnp.array([0.1, -0.2]), "zero": jnp.zeros(()), "none": None}
    params, state = step(tx, grads, tx.init(params), params)
    assert_close(params, {"pair": np.array([0.989, -1.988]), "zero": 0.999, "none": 1.0}, 1e-7)
    mu, nu = of.get_moments(state)
    assert_close((mu["pair"], nu["pair"]), (np.array([0.01, -0.02]), np.array([1e-5, 4e-5])))
    assert mu["zero"] == nu["zero"] == 0


@each_backend
@pytest.mark.parametrize("params", [{}, None, 2.0, {"empty": np.zeros((0, 3), np.float32)}])
def test_degenerate_trees(implementation, params):
    tx = of.adamw(0.5, weight_decay=0, moments="float8", clip_norm=9, implementation=implementation)
    (result,), state = train(tx, [params], [[params]])
    assert_close(result, jax.tree.map(lambda x: x - 0.5, params))
    assert state.count == 1


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_have_float32_moments(dtype):
    params = draw(0, dtype=dtype)
    result, state = train(of.adamw(0.1), params, gradients(params))
    chex.assert_trees_all_equal_dtypes(result, params)
    assert {x.dtype.name for x in jax.tree.leaves(state.moments)} == {"float32"}
