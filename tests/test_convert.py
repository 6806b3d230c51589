"""A running job can change its format, and come from or go back to Optax."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    assert_close,
    assert_same_bits,
    clocks,
    draw,
    each_format,
    gradients,
    ours,
    theirs,
    train,
)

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


@pytest.mark.parametrize("modules", [(optax, of), (of, optax)])
def test_a_switch_under_inject_hyperparams(modules):
    first, second = (optax.inject_hyperparams(module.adamw)(RATE, b2=0.9) for module in modules)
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


@pytest.mark.parametrize("name", ["lion", "sgd", "chain"])
@pytest.mark.parametrize("to_ours", [True, False])
def test_every_rule_switches_in_mid_run(name, to_ours):
    first, second = (theirs(name, RATE), ours(name, RATE))[:: 1 if to_ours else -1]
    params, state = train(first, PARAMS, GRADS[:3])
    converted = of.convert_state(state, second, params)
    assert_close(
        *(
            train(tx, params, GRADS[3:], state=s)[0]
            for tx, s in ((second, converted), (first, state))
        )
    )


LABELS = {"bias": "a", "kernel": "b"}


def two_paces(library):
    slow = optax.MultiSteps(library.adamw(RATE, b2=0.9), 3).gradient_transformation()
    return optax.partition({"a": slow, "b": library.adamw(RATE, b2=0.9)}, LABELS)


def test_each_optimizer_keeps_its_own_count():
    params, state = train(two_paces(optax), PARAMS, GRADS)
    converted = of.convert_state(state, two_paces(of), params)
    assert [of.get_stats(converted.inner_states[n])["count"] for n in "ab"] == [2, 6]
    assert_same_bits(of.convert_state(converted, two_paces(optax), params), state)
    with pytest.raises(ValueError, match="at the steps 2, 6"):
        of.convert_state(state, of.adamw(RATE), params)


def test_two_optimizers_of_one_leaf_keep_their_order():
    old, new = (optax.chain(m.scale_by_adam(b2=0.5), m.adam(0.1, b2=0.9)) for m in (optax, of))
    params, state = train(old, PARAMS, GRADS[:3])
    result, _ = train(new, params, GRADS[3:], state=of.convert_state(state, new, params))
    assert_close(result, train(old, PARAMS, GRADS)[0])


def test_a_set_value_stays_with_its_own_leaves():
    def rates(state, groups=(None, None)):
        parts = getattr(state, "inner_states", dict.fromkeys("ab", state)).values()
        return [
            of.get_hyperparams(*pair)["learning_rate"] for pair in zip(parts, groups, strict=True)
        ]

    state = optax.partition({"a": of.adamw(1.0), "b": of.adamw(2.0)}, LABELS).init(PARAMS)
    state.inner_states["a"] = of.set_hyperparams(state.inner_states["a"], learning_rate=0.5)
    apart = optax.partition({"a": guarded(of.adamw(1.0)), "b": guarded(of.adamw(2.0))}, LABELS)
    assert rates(of.convert_state(state, apart, PARAMS)) == [0.5, 2]
    joined = of.convert_state(
        state, of.adamw(2.0, groups={"a": {}, "b": {}}, labels=LABELS), PARAMS
    )
    assert rates(joined, "ab") == [0.5, 2]
    assert rates(of.convert_state(joined, apart, PARAMS)) == [0.5, 2]
    for tx in of.adamw(2.0), optax.adamw(2.0):
        with pytest.raises(ValueError, match=r"has set learning_rate.*learning_rate=None"):
            of.convert_state(state, tx, PARAMS)


def test_a_leaf_that_sat_out_keeps_its_step_under_optaxs_one_clock():
    tx = of.adam(
        0.01, groups={"a": {"b1": 0.5, "b2": 0.9}}, labels={"bias": "a", "kernel": "default"}
    )
    ones = jax.tree.map(jnp.ones_like, PARAMS)
    _, state = train(tx, PARAMS, [ones | {"bias": None}] * 20 + [ones] * 2)
    split = optax.partition({"a": optax.adam(0.01, 0.5, 0.9), "b": optax.adam(0.01)}, LABELS)
    for new in optax.adam(0.01), split:
        updates, _ = new.update(ones, of.convert_state(state, new, PARAMS))
        assert_close(updates, jax.tree.map(lambda x: -0.01 * x, ones), 1e-4)


@pytest.mark.parametrize(
    "old, new, message",
    [
        (of.adamw(0.1), of.lion(0.1), "At bias, state has no moments.*for lion"),
        (of.adamw(0.1, ema=0.9), of.adamw(0.1), "average of bias.*ema="),
        (of.adamw(0.1, accumulate=2), of.adamw(0.1), "1 micro-batches.*accumulate="),
        (optax.adabelief(0.1), of.adamw(0.1), "no moments of adamw"),
    ],
)
def test_what_would_be_lost_raises(old, new, message):
    with pytest.raises(ValueError, match=message):
        of.convert_state(train(old, PARAMS, GRADS[:1])[1], new, PARAMS)


@pytest.mark.parametrize(
    "old, new", [("float32", "float32"), ("float8", "float8"), ("packed16", "bfloat16")]
)
def test_a_run_continues_in_a_changed_tree(old, new):
    def adam(moments, frozen):
        labels = lambda tree: {n: "ice" if n in frozen else "default" for n in tree}  # noqa: E731
        options = {"groups": {"ice": {"frozen": True}}, "labels": labels, "ema": 0.5}
        return optax.chain(optax.ema(0.0), of.adam(0.1, moments=moments, **options))

    before = draw(0, {"dropped": (3,), "grown": (4, 6), "same": (5,), "thawed": (2,)})
    after = draw(1, {"grown": (6, 5), "new": (7,), "same": (5,), "thawed": (2,)})
    _, state = train(adam(old, {"thawed"}), before, gradients(before, 20))
    tx = adam(new, ())
    with pytest.raises(ValueError, match="partial=True"):
        of.convert_state(state, tx, after)
    converted = of.convert_state(state, tx, after, partial=True)
    assert clocks(converted[1]) == [20, 0, 20, 0]

    tolerance = 0 if old == new else 2**-7
    for was, now in zip(of.get_moments(state), of.get_moments(converted), strict=True):
        assert_close((now["same"], now["grown"][:4]), (was["same"], was["grown"][:, :5]), tolerance)
        assert jnp.abs(now["grown"][4:]).max() < 1e-12
    average = of.get_ema(converted)["grown"]
    assert_same_bits(average, after["grown"].at[:4].set(of.get_ema(state)["grown"][:, :5]))
    assert_same_bits(converted[0].ema["grown"][:4], state[0].ema["grown"][:, :5])
    result, _ = train(tx, after, [after], state=converted)
    for name in "new", "thawed":
        assert_close(after[name] - result[name], 0.1 * jnp.sign(after[name]), 1e-5)


def test_a_conversion_under_vmap():
    old, new = of.adamw(0.1), of.adamw(0.1, moments="packed16")

    @jax.vmap
    def moments(rate):
        state = of.set_hyperparams(train(old, PARAMS, GRADS[:1])[1], learning_rate=rate)
        return of.get_hyperparams(of.convert_state(state, new, PARAMS))["learning_rate"]

    assert jax.jit(moments)(jnp.array([1.0, 2.0])).tolist() == [1, 2]


@pytest.mark.parametrize("to_chain", [True, False])
def test_the_loops_state_moves_between_a_rule_and_a_chain(to_chain):
    options = {"ema": 0.5, "accumulate": 2, "clip_norm": 1.0}
    pair = of.adamw(0.1, b2=0.9, **options), of.chain(optax.adamw(0.1, b2=0.9), **options)
    old, new = pair if to_chain else pair[::-1]
    start = of.set_hyperparams(old.init(PARAMS), learning_rate_scale=0.5)
    params, state = train(old, PARAMS, GRADS[:3], state=start)
    runs = (new, of.convert_state(state, new, params)), (old, state)
    ends = [train(tx, params, GRADS[3:], state=own) for tx, own in runs]
    assert_close(*((result, of.get_ema(own)) for result, own in ends))


def test_a_set_scale_moves_between_a_rule_and_a_chain():
    rule, chain = of.adamw(0.1), of.chain(optax.adamw(0.1))
    state = of.set_hyperparams(rule.init(PARAMS), learning_rate_scale=0.5)
    for tx in chain, rule:
        state = of.convert_state(state, tx, PARAMS)
        assert of.get_hyperparams(state)["learning_rate_scale"] == 0.5


def test_the_members_of_a_chain_follow_a_changed_tree_only_if_asked():
    whole = of.chain(optax.adabelief(0.1), ema=0.5)
    frozen = of.chain(
        optax.adabelief(0.1), ema=0.5, groups={"a": {"frozen": True}, "b": {}}, labels=LABELS
    )
    for old, new in (whole, frozen), (frozen, whole):
        _, state = train(old, PARAMS, GRADS[:2])
        with pytest.raises(ValueError, match="partial=True"):
            of.convert_state(state, new, PARAMS)
        converted = of.convert_state(state, new, PARAMS, partial=True)
        assert_same_bits(*(s.members[0][0].mu["kernel"] for s in (converted, state)))
    plain = of.chain(optax.adabelief(0.1))
    with pytest.raises(ValueError, match=r"At new.*partial=True"):
        of.convert_state(plain.init(PARAMS), plain, PARAMS | {"new": jnp.ones(2)})


def test_a_leaf_that_changes_its_rule_keeps_its_average():
    _, state = train(of.adamw(0.1, ema=0.5), PARAMS, GRADS)
    tx = of.adamw(0.1, ema=0.5, groups={"a": {"rule": "lion"}, "b": {}}, labels=LABELS)
    converted = of.convert_state(state, tx, PARAMS, partial=True)
    assert_same_bits(of.get_ema(converted), of.get_ema(state))
    assert clocks(converted) == [0, 6]
