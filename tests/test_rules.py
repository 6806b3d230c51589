"""Lion and SGD give Optax's numbers, and a group can choose its rule."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, draw, each_interface, gradients, ours, train

import optax_fused as of

PARAMS = draw(0, {"bias": (5,), "kernel": (64, 80)})
GRADS = gradients(PARAMS, 4)
MASK = {"bias": False, "kernel": True}


@each_interface
@pytest.mark.parametrize(
    "name, arguments",
    [
        ("lion", (0.1,)),
        ("lion", (optax.linear_schedule(0.1, 0.0, 5), 0.5, 0.5, jnp.bfloat16, 0.5, MASK)),
        ("sgd", (0.1,)),
        ("sgd", (0.1, 0.9, True)),
        ("sgd", (optax.linear_schedule(0.1, 0.0, 5), 0.5, False, jnp.bfloat16)),
    ],
)
def test_matches_optax(interface, name, arguments):
    results = [
        train(getattr(m, name)(*arguments), PARAMS, GRADS, interface)[0] for m in (of, optax)
    ]
    assert_close(*results)


@pytest.mark.parametrize("name", ["lion", "sgd"])
def test_complex_parameters_match_optax(name):
    params = jax.tree.map(lambda x: x * (1 + 2j), PARAMS)
    assert_close(*(train(getattr(m, name)(0.1, 0.5), params, [params] * 2)[0] for m in (of, optax)))


def test_sgds_decay_is_decoupled():
    theirs = optax.chain(optax.trace(0.9), optax.add_decayed_weights(0.5, MASK), optax.scale(-0.1))
    tx = of.sgd(0.1, 0.9, weight_decay=0.5, mask=MASK)
    assert_close(train(tx, PARAMS, GRADS)[0], train(theirs, PARAMS, GRADS)[0])


@pytest.mark.parametrize("use_jit", [False, True])
def test_sgd_needs_the_parameters_only_to_decay_them(use_jit):
    tx = of.sgd(0.5)
    update, state = jax.jit(tx.update) if use_jit else tx.update, tx.init(PARAMS)
    assert_close(update(PARAMS, state)[0], jax.tree.map(lambda g: -0.5 * g, PARAMS))
    with pytest.raises(
        (ValueError, jax.errors.JaxRuntimeError), match="weight decay needs the param"
    ):
        jax.block_until_ready(update(PARAMS, of.set_hyperparams(state, weight_decay=0.1)))


@pytest.mark.parametrize("name", ["lion", "sgd"])
@pytest.mark.parametrize("moments, size, error", [("bfloat16", 2, 0.01), ("float8", 1, 0.15)])
def test_narrow_momenta(name, moments, size, error):
    narrow, exact = (
        train(ours(name, moments=m), PARAMS, GRADS * 4)[1] for m in (moments, "float32")
    )
    assert sum(tree["kernel"].dtype.itemsize for tree in narrow.moments.values()) == size
    (mu, nu), expected = of.get_moments(narrow), of.get_moments(exact)[0]["kernel"]
    assert np.linalg.norm(mu["kernel"] - expected) < error * np.linalg.norm(expected)
    assert not jax.tree.leaves(nu)


def test_sgd_without_momentum_keeps_nothing_and_still_checks_its_tree():
    tx = of.sgd(0.1)
    assert not tx.init(PARAMS).moments
    with pytest.raises(ValueError, match="grads lacks the leaf kernel"):
        of.step(tx, {"bias": PARAMS["bias"]}, tx.init(PARAMS), PARAMS)


def test_groups_with_their_own_rules_share_one_norm_and_one_skip(capsys):
    params, labels = (
        draw(0, dict.fromkeys("abc", (64, 8))),
        {"a": "default", "b": "adam", "c": "sgd"},
    )
    groups = {"adam": {"rule": "adamw", "eps": 0.01}, "sgd": {"rule": "sgd", "momentum": 0.5}}
    tx = of.lion(
        1.0, 0.8, weight_decay=0.5, groups=groups, labels=labels, clip_norm=0.5, skip_nonfinite=True
    )
    parts = {
        "default": optax.lion(0.1, 0.7, weight_decay=0.5),
        "adam": optax.adamw(0.1, eps=0.01, weight_decay=0.5),
        "sgd": optax.chain(optax.trace(0.5), optax.add_decayed_weights(0.5), optax.scale(-0.1)),
    }
    theirs = optax.chain(optax.clip_by_global_norm(0.5), optax.partition(parts, labels))
    # The rate is every rule's, but Lion's b1 is not Adam's.
    state, grads = of.set_hyperparams(tx.init(params), learning_rate=0.1, b1=0.7), gradients(params)
    expected = train(theirs, params, grads)[0]
    grads.insert(1, grads[0] | {"c": grads[0]["c"] * jnp.nan})
    result, state = train(tx, params, grads, state=state)
    assert_close(result, expected, 5e-6)
    assert_same_bits(of.convert_state(state, tx, params), state)
    of.describe(tx, params)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:4]]
    assert [row[3] for row in rows] == ["lion", "adamw", "sgd"]


def test_every_optimizer_has_the_options_of_adamw():
    shared = set(inspect.signature(of.adamw).parameters) - set(
        inspect.signature(optax.adamw).parameters
    )
    shared -= {"amsgrad", "bias_correction", "cautious_weight_decay"}
    for constructor in of.adam, of.lion, of.sgd, of.muon, of.chain:
        assert shared <= set(inspect.signature(constructor).parameters)
