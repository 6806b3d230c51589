"""Bad input raises an error that names it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import draw

import optax_fused as of
from optax_fused import schedules

PARAMS = draw(0)
REFUSED = (TypeError, ValueError)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"learning_rate": -1.0}, "learning_rate is -1.0"),
        ({"learning_rate": np.nan}, "learning_rate is nan"),
        ({"learning_rate": "fast"}, "learning_rate.*'fast'"),
        ({"learning_rate": np.ones(2)}, r"learning_rate.*\(2,\)"),
        ({"learning_rate": schedules.linear(1.0, -1.0, 5)}, "schedule for learning_rate is -1"),
        ({"learning_rate": lambda t: t - 1.0}, "learning_rate is -1"),
        ({"weight_decay": np.inf}, "weight_decay is inf"),
        ({"b1": 1.0}, r"b1 is 1.0.*\[0, 1\)"),
        ({"b2": -0.1}, "b2 is -0.1"),
        ({"b2": jnp.asarray(0.9, jnp.bfloat16)}, "b2.*bfloat16"),
        ({"eps": -1e-8}, "eps is -1e-08"),
        ({"eps": 0.0}, "eps=0.0 and eps_root=0.0"),
        ({"eps": schedules.constant(0.0)}, "both zero"),
        ({"clip_norm": 0}, "clip_norm is 0"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"amsgrad": "yes"}, "amsgrad.*'yes'"),
        ({"moments": "int8"}, "moments: 'int8'.*packed16"),
        ({"moments": "float8", "mu_dtype": jnp.bfloat16}, "mu_dtype.*conflicts"),
        ({"param_rounding": "up"}, "param_rounding: 'up'"),
        ({"implementation": "triton"}, "implementation: 'triton'"),
        ({"momentum": 0.9}, "momentum"),
        ({"groups": {"a": {}}}, "labels is None"),
        ({"groups": {"a": {"rate": 1}}, "labels": "a"}, r"groups\['a'\]: 'rate'"),
        ({"groups": {"a": {"b1": 2}}, "labels": "a"}, r"groups\['a'\]: b1 is 2"),
        ({"labels": {"bias": "b", "kernel": "default"}}, "at bias: 'b'"),
        ({"mask": {"bias": True}}, "mask has no entry for the parameter kernel"),
        ({"mask": {"bias": True, "kernel": True, "gain": True}}, "mask has the entry gain"),
        ({"accumulate": 1.5}, "accumulate is 1.5.*whole number"),
        ({"accumulate_dtype": jnp.bfloat16}, "accumulate_dtype is bfloat16.*accumulate="),
        ({"ema": 0.9, "ema_dtype": jnp.float16}, "ema_dtype: 'float16'"),
        ({"ema": 1.5}, "ema is 1.5"),
        ({"learning_rate_scale": -1}, "learning_rate_scale is -1"),
        ({"rate_multipliers": {"bias": 1.0}}, "rate_multipliers has no entry for .* kernel"),
        ({"offload": "host"}, "offload.*'host'"),
        ({"groups": {"a": {"rule": "lamb"}}, "labels": "a"}, "rule: 'lamb'.*'lion'"),
        ({"groups": {"a": {"rule": "lion", "eps": 1}}, "labels": "a"}, "'eps'"),
        (
            {"moments": "packed16", "groups": {"a": {"rule": "lion"}}, "labels": "a"},
            "lion.*'float8'",
        ),
        ({"shardings": "x"}, "shardings is 'x'"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(REFUSED, match=message):
        of.adamw(**{"learning_rate": 0.1} | options).init(PARAMS)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"params": None}, "params is None"),
        ({"grads": {"bias": PARAMS["bias"]}}, "grads lacks the leaf kernel"),
        ({"grads": PARAMS | {"gain": 1.0}}, "grads has the leaf gain"),
        ({"params": {"bias": PARAMS["bias"]}}, "params lacks the leaf kernel"),
        ({"grads": PARAMS | {"bias": jnp.ones(1)}}, r"shapes at bias.*\(1,\).*\(5,\)"),
        ({"grads": PARAMS | {"bias": jnp.arange(5)}}, "gradient of bias is int32"),
        ({"state": optax.adamw(0.1).init(PARAMS)}, "convert_state"),
        ({"state": of.adamw(0.1, moments="packed16").init(PARAMS)}, "packed16.*convert_state"),
        ({"state": of.adamw(0.1, clip_norm=1.0).init(PARAMS)}, "clip_norm.*convert_state"),
        ({"active": {"bias": True}}, "active has no entry for the parameter kernel"),
        ({"active": jax.tree.map(lambda x: x > 0, PARAMS)}, r"active at bias.*\(5,\)"),
        ({"skip": np.ones(2, bool)}, r"skip.*\(2,\)"),
        ({"batch_weight": -1}, "batch_weight is -1"),
        ({"grad_scale": 0.0}, "grad_scale is 0.0"),
    ],
)
def test_bad_arguments_of_a_step(changes, message):
    tx = of.adamw(0.1)
    arguments = {"grads": PARAMS, "state": tx.init(PARAMS), "params": PARAMS} | changes
    with pytest.raises(REFUSED, match=message):
        of.step(tx, **arguments)
    with pytest.raises(REFUSED, match=message):
        tx.update(arguments.pop("grads"), **arguments)


def test_an_integer_parameter_with_a_gradient():
    tx, params = of.adamw(0.1), {"layer": {"n": jnp.arange(3)}}
    with pytest.raises(TypeError, match=r"layer/n is int32.*pass None"):
        of.step(tx, {"layer": {"n": jnp.ones(3)}}, tx.init(params), params)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"rate": 1.0}, "'rate'.*learning_rate"),
        ({"clip_norm": 1.0}, "clip_norm=math.inf"),
        ({"group": "head", "b1": 0.5}, "group: 'head'"),
        ({"b1": 1.5}, "b1 is 1.5"),
        ({"eps": 0.0}, "both zero"),
        ({"learning_rate": optax.constant_schedule(1.0)}, "optax_fused.schedules"),
    ],
)
def test_bad_changes_of_hyperparameters(arguments, message):
    with pytest.raises(REFUSED, match=message):
        of.set_hyperparams(of.adamw(0.1).init(PARAMS), **arguments)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: schedules.warmup_cosine(0, 1, 10, 10), "decay_steps above warmup_steps"),
        (lambda: schedules.linear(0, 1, -5), "transition_steps is -5"),
        (lambda: schedules.piecewise(0, [("spline", 1, 1)]), "'spline'"),
        (lambda: schedules.piecewise(0, [("exponential", 1, 1)]), "exponential.* is 0"),
        (lambda: schedules.piecewise(0, [("linear", 1, 1)] * 16), "16 entries"),
        (lambda: of.get_hyperparams(optax.sgd(0.1).init(PARAMS)), "no state of optax_fused"),
        (lambda: of.get_ema(of.sgd(0.1).init(PARAMS)), "no average.*ema="),
        (lambda: of.chain(optax.adam), "Member 0"),
        (lambda: of.chain(optax.adam(0.1), moments="float8"), "moments of a chain: 'float8'"),
        (lambda: of.get_stats([of.adam(0.1).init(PARAMS)] * 2), "2 states"),
        (lambda: of.describe(optax.sgd(0.1), PARAMS), "no optimizer of optax_fused"),
        (lambda: of.adamw(0.1, moments="packed16").init(jnp.ones(2) * 1j), "complex64"),
        (lambda: of.adamw(0.1).init(jnp.ones(2, jnp.float8_e4m3fn)), "too narrow"),
    ],
)
def test_other_bad_calls(call, message):
    with pytest.raises(REFUSED, match=message):
        call()


def test_a_kernel_that_cannot_run_raises():
    tx, params = of.adamw(0.1, implementation="pallas"), {"z": jnp.ones(2) * 1j}
    with pytest.raises(ValueError, match=r"'pallas' cannot update z.*complex64"):
        of.step(tx, params, tx.init(params), params)


def test_rounding_that_needs_the_parameters_raises_without_them():
    tx, params = of.adam(0.1, param_rounding="stochastic"), jnp.ones(2, jnp.bfloat16)
    with pytest.raises(ValueError, match=r"param_rounding='stochastic'.*params is None"):
        tx.update(params, tx.init(params))
