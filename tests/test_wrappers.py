"""Optax's combinators work around every format, and `step` sees through them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    FORMATS,
    assert_close,
    assert_same_bits,
    compilations,
    draw,
    each_format,
    gradients,
    stepper,
    train,
)

import optax_fused as of

SHAPES = {"narrow": (32, 32), "wide": (32, 32)}
MIXED = draw(0, SHAPES, {"narrow": jnp.bfloat16, "wide": jnp.float32}, scale=0.1)
#: Each takes a constructor of AdamW from a rate.
WRAPPERS = {
    "chain": lambda adamw: optax.chain(optax.clip_by_global_norm(1.0), adamw(0.1)),
    "named_chain": lambda adamw: optax.named_chain(("clip", optax.clip(1.0)), ("adam", adamw(0.1))),
    "partition": lambda adamw: optax.partition(
        {"a": adamw(0.1), "b": adamw(0.2)}, {"narrow": "a", "wide": "b"}
    ),
    "masked": lambda adamw: optax.masked(adamw(0.1), {"narrow": True, "wide": False}),
    "MultiSteps": lambda adamw: optax.MultiSteps(adamw(0.1), 2),
    "apply_if_finite": lambda adamw: optax.apply_if_finite(adamw(0.1), 3),
    "inject_hyperparams": lambda adamw: optax.inject_hyperparams(
        lambda rate: adamw(rate), hyperparam_dtype=jnp.float32
    )(rate=optax.linear_schedule(0.1, 0.0, 4)),
    "reduce_on_plateau": lambda adamw: optax.chain(
        adamw(0.1), optax.contrib.reduce_on_plateau(0.5, patience=1)
    ),
}


@each_format
@pytest.mark.parametrize("name", WRAPPERS)
def test_wrapped_training_follows_optax(moments, name):
    grads, wide = gradients(MIXED, 4), lambda tree: optax.tree.cast(tree, jnp.float32)
    extra = {"value": 1.0} if name == "reduce_on_plateau" else {}
    tx = WRAPPERS[name](lambda rate: of.adamw(rate, b2=0.9, moments=moments))
    with compilations() as seen:
        result, _ = train(tx, MIXED, grads, **extra)
    assert seen.count("jit(step)") == 1
    chex.assert_trees_all_equal_dtypes(result, MIXED)

    reference = WRAPPERS[name](lambda rate: optax.adamw(rate, b2=0.9))
    expected, _ = train(reference, wide(MIXED), wide(grads), "update", **extra)
    for leaf, start in wide(MIXED).items():
        error = np.linalg.norm(wide(result)[leaf] - expected[leaf])
        share = 0.01 if moments in ("float32", "bfloat16") else 0.06
        assert error < share * np.linalg.norm(expected[leaf] - start)


@each_format
def test_tree_map_params_finds_the_moments(moments):
    tx = of.adamw(0.1, moments=moments, param_rounding="compensated")
    state = tx.init(MIXED)
    marked = optax.tree_map_params(tx, lambda _: "p", state, transform_non_params=lambda _: "s")
    assert set(jax.tree.leaves(marked.moments)) == {"p"}
    assert set(jax.tree.leaves(marked._replace(moments={}))) == {"s"}


@each_format
def test_tree_map_params_takes_a_tree_like_the_parameters(moments):
    tx = of.adamw(0.1, moments=moments)
    named = optax.tree_map_params(tx, lambda _, name: name, tx.init(MIXED), {n: n for n in MIXED})
    assert all(tree == {n: n for n in MIXED} for tree in named.moments.values())


def test_inject_hyperparams_takes_the_constructor_itself():
    params, results = draw(0), []
    for module in of, optax:
        tx = optax.inject_hyperparams(module.adamw)(0.1, b2=0.9, weight_decay=0.5)
        state = tx.init(params)
        state.hyperparams["learning_rate"] = jnp.asarray(0.2)
        results.append(train(tx, params, gradients(params), state=state)[0])
    assert_close(*results)


@pytest.mark.parametrize(
    "tx",
    [
        optax.sgd(0.1, momentum=0.9),
        optax.chain(of.adamw(0.1), optax.scale(0.5)),
        optax.chain(of.scale_by_adam(), optax.scale(-0.1)),
        optax.chain(optax.scale(2.0), of.scale_by_adam()),
        optax.chain(of.adamw(0.1), of.adam(0.2)),
        optax.chain(of.adamw(0.1), optax.ema(0.5)),
        optax.chain(of.adamw(0.1), optax.keep_params_nonnegative()),
        optax.contrib.schedule_free(of.adamw(0.1, b1=0.0), 0.1),
    ],
)
def test_step_is_update_and_apply_for_any_transformation(tx):
    params = draw(0)
    assert_close(*(train(tx, params, gradients(params), way) for way in ("step", "update")))


@pytest.mark.optimized
@pytest.mark.parametrize(
    "moments, rounding",
    [*((f, "stochastic") for f in FORMATS), ("float32", "nearest"), ("packed16", "compensated")],
)
def test_both_interfaces_give_the_same_bits(moments, rounding):
    tx = of.adamw(0.1, moments=moments, param_rounding=rounding, implementation="lax")
    params = draw(0, SHAPES, {"narrow": jnp.bfloat16, "wide": jnp.float16})
    assert_same_bits(*(train(tx, params, gradients(params), way) for way in ("step", "update")))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "name", ["chain", "named_chain", "partition", "masked", "inject_hyperparams"]
)
def test_a_wrapped_kernel_writes_the_parameters_in_place(name):
    tx = WRAPPERS[name](lambda rate: of.adamw(rate, implementation="pallas"))
    traced = stepper(tx).trace(MIXED, tx.init(MIXED), MIXED)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert calls
    assert all(line.count("stablehlo.output_operand_alias") == 3 for line in calls)


@pytest.mark.parametrize("tx", [of.sgd(0.1), of.chain(optax.adam(0.1)), of.lion(0.1, stats=True)])
def test_tree_map_params_takes_a_second_tree_for_every_optimizer(tx):
    named = optax.tree_map_params(tx, lambda _, name: name, tx.init(MIXED), {n: n for n in MIXED})
    assert not any(np.shape(x) == (32, 32) for x in jax.tree.leaves(named))
