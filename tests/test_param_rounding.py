"""16-bit parameters follow float32 ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, draw, each_interface, gradients, stepper, train

import optax_fused as of

each_dtype = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def after_200_steps(tx, interface, params, grad):
    step, grads = stepper(tx, interface), jnp.full_like(params, grad)
    carry = params, tx.init(params)
    carry = jax.lax.fori_loop(0, 200, lambda _, c: step(grads, c[1], c[0]), carry)
    return np.asarray(carry[0], np.float64)


@each_dtype
@each_interface
@pytest.mark.parametrize("rounding", [{}, {"param_rounding": "compensated"}])
@pytest.mark.parametrize("grad, decay", [(1.0, 0.0), (0.0, 0.1)])
def test_small_updates_and_decay_add_up(dtype, interface, rounding, grad, decay):
    tx = of.adamw(1e-3, weight_decay=decay, **rounding)
    result = after_200_steps(tx, interface, jnp.ones(4096, dtype), grad)
    expected = 1 - 0.2 * grad if grad else (1 - 1e-4) ** 200
    # Compensated parameters are all equal, and within half a spacing of their master.
    assert result.mean() == pytest.approx(
        expected, abs=float(jnp.finfo(dtype).eps) / 4 if rounding else 5e-4
    )


def test_nearest_loses_small_updates():
    tx = of.adamw(1e-3, param_rounding="nearest")
    assert np.all(after_200_steps(tx, "step", jnp.ones(8, jnp.bfloat16), 1.0) == 1)


@each_dtype
@each_interface
def test_compensated_is_the_rounded_master_weight(dtype, interface):
    params = draw(0, {"w": (4096,)}, dtype, scale=0.02)
    grads = gradients(draw(0, {"w": (4096,)}), 30)
    tx = of.adamw(1e-3, param_rounding="compensated")
    result = np.asarray(train(tx, params, grads, interface)[0]["w"], np.float64)
    master = train(tx, {"w": params["w"].astype(jnp.float32)}, grads)[0]["w"]
    half_spacing = np.abs(master) * float(jnp.finfo(dtype).eps) / 2
    assert np.all(np.abs(result - master) <= half_spacing + 1e-7)


@each_dtype
def test_stochastic_rounding_is_unbiased_down_to_subnormals(dtype):
    params = {"large": jnp.full(2**15, -300, dtype), "small": jnp.zeros(2**15, dtype)}
    rates = {"large": {"learning_rate": 0.1}, "small": {"learning_rate": 2e-8}}
    tx = of.adamw(1.0, weight_decay=0.0, groups=rates, labels={n: n for n in params})
    result, _ = train(tx, params, [jax.tree.map(jnp.ones_like, params)])
    for name, values in result.items():
        moved = np.asarray(values, np.float64) - float(params[name][0])
        assert len(np.unique(moved)) == 2
        assert_close(moved.mean(), -rates[name]["learning_rate"], 0.05)
