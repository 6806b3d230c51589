"""Low-precision moments take the steps that float32 takes, and fail safely."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import (
    FORMATS,
    assert_close,
    assert_same_bits,
    draw,
    each_backend,
    each_format,
    each_narrow_format,
    gradients,
    ours,
    train,
)

import optax_fused as of

pytestmark = pytest.mark.optimized

WIDTH, STEPS = 512, 6000
IN_RANGE, OUT_OF_RANGE = (1e-9, 1e-3, 1e7), (1e-20, 1e-12, 1e8, 1e9, 1e15)


def streams(t):
    """Four kinds of gradient, whose largest typical size is 1."""
    keys = jax.random.split(jax.random.key(t))
    first = jnp.arange(WIDTH) % 32 == 0
    sizes = {
        "steady": 1.0,
        "drop": jnp.where(first | (t < STEPS // 4), 1, 0.1),
        "outliers": jnp.where(first, 1, 1e-3),
        "sparse": jax.random.uniform(keys[0], (WIDTH,)) < 0.01,
    }
    return {name: size * jax.random.normal(keys[1], (WIDTH,)) for name, size in sizes.items()}


@functools.cache
def all_streams():
    return jax.jit(jax.vmap(lambda t: jnp.stack([*streams(t).values()])))(jnp.arange(STEPS))


@functools.cache
def compare_updates(moments, amsgrad):
    """From `(b2, scales)` to each stream's updates over the last 500 steps, beside float32's.

    That is the ratio of their lengths, and the cosine of the angle between them.
    """

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, None), out_axes=1)
    def run(b2, scale, streams):
        both = [of.scale_by_adam(b2=b2, moments=m, amsgrad=amsgrad) for m in (moments, "float32")]

        def body(states, grads):
            grads = grads * scale
            pairs = [tx.update([*grads], state) for tx, state in zip(both, states, strict=True)]
            narrow, exact = (jnp.stack(updates) for updates, _ in pairs)
            return [state for _, state in pairs], jnp.stack(
                [narrow**2, exact**2, narrow * exact]
            ).sum(-1)

        start = [tx.init([*streams[0]]) for tx in both]
        return jax.lax.scan(body, start, streams)[1][-500:].sum(0)

    def compare(b2, scales):
        narrow, exact, product = np.asarray(run(b2, jnp.array(scales), all_streams()), np.float64)
        return np.sqrt(narrow / exact), product / np.sqrt(narrow * exact + 1e-300)

    return compare


@each_narrow_format
@pytest.mark.parametrize("amsgrad, b2", [(False, 0.95), (False, 0.999), (True, 0.999)])
def test_steps_keep_their_length_and_direction(moments, amsgrad, b2):
    scales = IN_RANGE + OUT_OF_RANGE
    lengths, cosines = compare_updates(moments, amsgrad)(b2, scales)
    for scale, length, cosine in zip(scales, lengths, cosines, strict=True):
        assert np.all(length <= 1.15), (scale, length)
        if scale in IN_RANGE:
            assert np.all(length >= 0.9) and np.all(cosine > 0.95), (scale, length, cosine)
        else:
            assert np.all(cosine >= 0), (scale, cosine)


@pytest.mark.parametrize(
    "name, moments", [*(("adamw", f) for f in [*FORMATS][1:]), ("lion", "float8")]
)
def test_a_momentum_is_unbiased_on_skewed_gradients(name, moments):
    """One gradient in 16 is large. Noise that repeats over 16 steps would meet it in phase."""
    rng = np.random.default_rng(0)
    grads = (np.where(rng.random((4000, 4096)) < 1 / 16, 15.0, -1.0) + 0.02) * rng.uniform(
        1, 2, 4096
    )

    def mean(moments):
        slow = {"adamw": {"b1": 0.99, "b2": 0.999}, "lion": {}}[name]
        tx, params = ours(name, moments=moments, **slow), jnp.zeros(4096)

        def body(state, grad):
            state = tx.update(grad, state, params)[1]
            return state, of.get_moments(state)[0].mean()

        return float(jax.lax.scan(body, tx.init(params), grads.astype(np.float32))[1].mean())

    assert mean(moments) == pytest.approx(mean("float32"), abs=1.5e-3)


def test_float8_takes_full_steps_on_gradients_a_millionth_of_the_largest():
    sizes = jnp.repeat(10.0 ** -jnp.arange(7.0), 1024)
    grads = [sizes * (1 + draw(t, {"g": sizes.shape})["g"]) for t in range(60)]
    narrow, exact = (
        train(of.adam(1.0, eps=1e-12, moments=m), jnp.zeros_like(sizes), grads)[0].reshape(7, -1)
        for m in ("float8", "float32")
    )
    np.testing.assert_allclose(narrow.mean(1), exact.mean(1), rtol=0.02)


@pytest.mark.parametrize(
    "moments, size", [("float32", 8), ("bfloat16", 4), ("float8", 3), ("packed16", 2)]
)
def test_bytes_for_each_parameter(moments, size):
    arrays = jax.tree.leaves(of.adamw(0.1, moments=moments).init(jnp.ones((3, 5))).moments)
    assert {x.shape for x in arrays} == {(3, 5)}
    assert sum(x.dtype.itemsize for x in arrays) == size


@each_format
def test_the_second_moment_rises_and_decays(moments):
    tx, params = of.adamw(1e-3, moments=moments), jnp.ones(4096, jnp.bfloat16)

    @jax.jit
    def hold(grad, state):
        grads = jnp.full_like(params, grad)
        return jax.lax.fori_loop(0, 3000, lambda _, s: tx.update(grads, s, params)[1], state)

    risen = hold(1.0, tx.init(params))
    assert of.get_moments(risen)[1].mean() == pytest.approx(0.950, rel=0.02)
    assert of.get_moments(hold(0.0, risen))[1].mean() == pytest.approx(0.047, rel=0.04)


@each_narrow_format
@pytest.mark.parametrize("b1, b2", [(0.9, 0.999), (0.5, 0.999), (0.9, 0.9999), (0.0, 0.0)])
def test_a_constant_gradient_takes_full_steps_from_the_start(moments, b1, b2):
    """That is when mu is largest beside nu."""
    tx = of.adam(1.0, b1, b2, moments=moments)
    result, _ = train(tx, jnp.zeros(1024), [jnp.ones(1024)] * 60)
    assert result.mean() == pytest.approx(-60, rel=0.03)


@each_narrow_format
@pytest.mark.parametrize("amsgrad", [False, True])
def test_float64_parameters(moments, amsgrad):
    tx, params = of.adamw(0.1, moments=moments, amsgrad=amsgrad), draw(0)
    grads = gradients(params)
    with jax.enable_x64():
        wide, _ = train(tx, draw(0, dtype=jnp.float64), grads)
    assert wide["bias"].dtype == jnp.float64
    assert_close(wide, train(tx, params, grads)[0])


@each_format
def test_a_gradient_of_zero_moves_only_the_decay(moments):
    params = draw(0)
    zeros = [jax.tree.map(jnp.zeros_like, params)] * 40
    result, state = train(of.adamw(0.1, b2=0.9, weight_decay=0.1, moments=moments), params, zeros)
    assert_close(result, jax.tree.map(lambda p: p * 0.99**40, params))
    assert not any(mu.any() for mu in of.get_moments(state)[0].values())
    assert all(nu.max() < 1e-30 for nu in of.get_moments(state)[1].values())


@each_narrow_format
def test_the_update_uses_the_moments_before_rounding(moments):
    params = draw(0)
    first = [
        train(of.adamw(0.1, moments=m), params, gradients(params, 1))[0]
        for m in (moments, "float32")
    ]
    assert_close(*first)


@each_backend
def test_a_spike_does_not_saturate_float8(implementation):
    tx, small = of.adamw(0.1, moments="float8", implementation=implementation), jnp.full(128, 1e-3)
    result, state = train(tx, jnp.zeros(128), [small, small.at[0].set(1e6), small, small])
    mu, nu = of.get_moments(state)
    assert (mu[0], nu[0]) == pytest.approx((0.1 * 0.81e6, 1e9 * 0.998), rel=0.1)
    # Its neighbours' second moments fall below the leaf's range, and their steps stay short.
    assert jnp.abs(result).max() <= 4 * 0.1 * 1.01


@each_narrow_format
def test_the_seed_fixes_the_bits(moments):
    params = draw(0)
    step = jax.jit(
        lambda s: train(of.adamw(0.1, moments=moments, seed=s), params, [params])[1].moments
    )
    assert_same_bits(step(1), step(1))
    first, second = (jax.tree.leaves(step(seed))[-1] for seed in (1, 2))
    assert np.mean(first != second) > 0.2


@functools.cache
def one_byte_errors(name):
    """A momentum's noise and bias, as shares of its size, on each kind of gradient."""
    rng, shape = np.random.default_rng(0), (600, 16, 256)
    steps = np.arange(shape[0])[:, None, None]
    kinds = {
        "normal": rng.normal(size=shape),
        "skewed": np.where(rng.random(shape) < 1 / 16, 15.0, -1.0),
        "oscillating": (-1.0) ** steps + 0.02,
        "steady": np.ones(shape),
        # One element keeps the leaf's scale up while the others decay.
        "stopped": np.where((steps < 300) | (np.arange(256) == 0), 1.0, 0.0),
    }
    sizes = rng.uniform(1, 2, shape[1:])
    grads = {kind: jnp.asarray(x * sizes, jnp.float32) for kind, x in kinds.items()}
    params = {kind: x[0] for kind, x in grads.items()}

    def momenta(moments):
        tx = ours(name, moments=moments, **{"muon": {"ns_steps": 1}, "lion": {"b2": 0.95}}[name])

        def body(state, grad):
            state = tx.update(grad, state, params)[1]
            return state, of.get_moments(state)[0]

        found = jax.lax.scan(body, tx.init(params), grads)[1]
        return {kind: np.asarray(x[100:, :, 1:], np.float64) for kind, x in found.items()}

    narrow, errors = momenta("float8"), {}
    for kind, exact in momenta("float32").items():
        error = (narrow[kind] - exact) / np.sqrt(np.mean(exact**2))
        errors[kind] = {"noise": error.std(), "bias": error.mean(), "last": np.abs(error[-1]).max()}
    return errors


def test_one_byte_of_muon_has_less_noise_than_stochastic_rounding_alone():
    muon, lion = (one_byte_errors(name)["normal"]["noise"] for name in ("muon", "lion"))
    assert muon**2 < 0.65 * lion**2


@pytest.mark.parametrize("name", ["muon", "lion"])
def test_one_byte_is_unbiased_and_decays(name):
    """Rounding to nearest fails both."""
    errors = one_byte_errors(name)
    assert max(abs(own["bias"]) for own in errors.values()) < 3e-3, errors
    assert errors["stopped"]["last"] < 1e-3
