"""`vmap`, `scan` and `grad` work through a step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, draw, each_backend, each_narrow_format, gradients, ours, train

import optax_fused as of

PARAMS = draw(0, {"w": (3, 50)})
GRADS = gradients(PARAMS)


def scanned(tx, grads_of):
    def body(carry, t):
        params, state = carry
        return of.step(tx, grads_of(t, params), state, params), None

    return jax.lax.scan(body, (PARAMS, tx.init(PARAMS)), jnp.arange(len(GRADS)))[0]


@each_backend
def test_vmap_over_scan_sweeps_hyperparameters(implementation):
    stacked = jnp.stack([grads["w"] for grads in GRADS])

    def run(rate, b1):
        tx = of.adamw(rate, b1, clip_norm=1.0, implementation=implementation)
        return scanned(tx, lambda t, _: {"w": stacked[t]})

    rates, betas = jnp.array([0.1, 0.01]), jnp.array([0.5, 0.75])
    params, states = jax.jit(jax.vmap(run))(rates, betas)
    assert_close(of.get_hyperparams(states)["b1"], betas)
    for i in range(2):
        tx = of.adamw(float(rates[i]), float(betas[i]), clip_norm=1.0)
        assert_close(params["w"][i], train(tx, PARAMS, GRADS)[0]["w"])


def final_loss(tx):
    params, _ = scanned(tx, lambda _, params: jax.tree.map(jnp.sin, params))
    return jnp.sum(params["w"] ** 2)


@each_backend
def test_hypergradients_match_optax(implementation):
    def ours(rate, b1, norm):
        options = {"clip_norm": norm, "implementation": implementation}
        return final_loss(of.adamw(rate, b1, 0.9, eps_root=1e-4, **options))

    def theirs(rate, b1, norm):
        adamw = optax.adamw(rate, b1, 0.9, eps_root=1e-4)
        return final_loss(optax.chain(optax.clip_by_global_norm(norm), adamw))

    results = [jax.jit(jax.grad(f, (0, 1, 2)))(0.1, 0.8, 0.5) for f in (ours, theirs)]
    assert_close(*map(np.array, results), 1e-5)


def test_a_float64_hypergradient_keeps_its_digits():
    """The steps' shares of it are large, and nearly cancel. That costs Optax's some digits too."""

    def loss(b2):
        return jnp.sum(train(of.adam(0.1, 0.0, b2), params, grads)[0] ** 2)

    def exact(b2):
        moved, squares, weight = params, 0, 0
        for g in grads:
            squares, weight = b2 * squares + g**2, b2 * weight + 1
            moved -= 0.1 * g / (jnp.sqrt(squares / weight) + 1e-8)
        return jnp.sum(moved**2)

    with jax.enable_x64(True):
        params, *grads = draw(0, dict.fromkeys("abcd", (64, 80)), jnp.float64).values()
        np.testing.assert_allclose(jax.grad(loss)(0.99999), jax.grad(exact)(0.99999), 1e-7)


@pytest.mark.kernel
def test_a_derivative_through_muons_kernel(gpu):
    gpu("NVIDIA H100", 9.0)
    params = draw(0, {"w": (256, 128)})

    def loss(grads, implementation):
        tx = ours("muon", implementation=implementation)
        return jnp.sum(of.step(tx, grads, tx.init(params), params)[0]["w"])

    found, expected = (
        jax.jit(jax.grad(loss), static_argnums=1)(params, x) for x in ("auto", "lax")
    )
    assert_close(found, expected, 1e-5)


@pytest.mark.kernel
def test_vmap_of_a_kernel_over_nothing():
    tx, grads = of.adamw(0.1, implementation="pallas"), jnp.ones(256)
    update = jax.vmap(lambda params: tx.update(grads, tx.init(grads), params)[0])
    assert update(jnp.ones((0, 256))).shape == (0, 256)


@functools.cache
def slope(moments):
    return float(jax.jit(jax.grad(lambda rate: final_loss(of.adamw(rate, moments=moments))))(0.01))


@each_narrow_format
def test_the_rates_hypergradient_is_near_float32s(moments):
    assert slope(moments) == pytest.approx(slope("float32"), rel=0.05)
