"""`vmap`, `scan` and `grad` work through a step."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, draw, each_backend, each_narrow_format, gradients, train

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


@functools.cache
def slope(moments):
    return float(jax.jit(jax.grad(lambda rate: final_loss(of.adamw(rate, moments=moments))))(0.01))


@each_narrow_format
def test_the_rates_hypergradient_is_near_float32s(moments):
    assert slope(moments) == pytest.approx(slope("float32"), rel=0.05)
