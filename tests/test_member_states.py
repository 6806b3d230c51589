"""In `of.chain`, each array of a member's state stays with its own parameter and its own member."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import assert_close, assert_same_bits, draw, gradients, stepper, train

import optax_fused as of

PARAMS = draw(0, {"bias": (5,), "kernel": (32, 160)})
GRADS = gradients(PARAMS, 4)
DECAYING = optax.add_decayed_weights(optax.constant_schedule(0.0))
RATE = optax.linear_schedule(0.1, 0.0, 10)
#: From two leaves to a tree whose paths also name parts of a member's state.
TREES = {
    "list": lambda a, b: [a, b],
    "tuple": lambda a, b: (a, b),
    "mu": lambda a, b: {"mu": {"w": a}, "w": b},
    "fields": lambda a, b: {"mu": a, "nu": b},
}
MEMBERS = {
    "adam": [optax.adam(RATE)],
    "sm3": [optax.sm3(0.1)],
    "schedules": [DECAYING, optax.sgd(RATE)],
    "adafactor": [DECAYING, optax.adafactor(0.1, min_dim_size_to_factor=16)],
}


@pytest.mark.parametrize("name", MEMBERS)
@pytest.mark.parametrize("tree", TREES)
def test_an_inactive_leaf_holds_back_its_own_arrays_and_no_others(tree, name):
    def run(make):
        tx = of.chain(*MEMBERS[name])
        step, params = stepper(tx), make(PARAMS["kernel"], PARAMS["kernel"].T)
        state = tx.init(params)
        for grads, active in zip(GRADS, (True, False, False, True), strict=True):
            grads = make(grads["kernel"], grads["kernel"].T)
            params, state = step(grads, state, params, active=make(active, True))
        return jax.tree.leaves(params), state

    found, state = run(TREES[tree])
    assert_same_bits(found, run(lambda a, b: {"first": a, "second": b})[0])
    assert all(x == 4 for x in jax.tree.leaves(state.members) if x.dtype == jnp.int32)


@pytest.mark.parametrize(
    "make",
    [lambda w, b: [w, b], lambda w, b: [(w, b), (w.T,)]],
)
def test_sm3_takes_an_inactive_leaf_as_optax_takes_a_zero_gradient(make):
    params, *grads = (make(x["kernel"], x["bias"]) for x in (PARAMS, *GRADS))
    active = make(np.ones((1, 1), bool), np.zeros(1, bool))
    active = jax.tree.map(lambda x: bool(x.all()), active)
    zeroed = [jax.tree.map(jnp.multiply, x, active) for x in grads]
    found, _ = train(of.chain(optax.sm3(0.1)), params, grads, active=active)
    assert_close(found, train(optax.sm3(0.1), params, zeroed)[0])


def test_a_record_for_each_leaf_stays_with_it_beside_a_scalar_parameter():
    member = optax.GradientTransformation(
        lambda params: jax.tree.map(lambda p: (jnp.zeros_like(p), jnp.zeros(())), params),
        lambda grads, state, _: (grads, jax.tree.map(lambda x: x + 1, state)),
    )
    params = {"w": PARAMS["kernel"], "scale": jnp.ones(())}
    _, state = train(of.chain(member), params, [params], active={"w": False, "scale": True})
    assert [x.max() for x in jax.tree.leaves(state.members)] == [1, 1, 0, 0]


def test_all_moments_are_narrowed_whatever_the_parameters_are_called():
    params = TREES["mu"](PARAMS["kernel"], PARAMS["bias"])
    adam = of.chain(optax.adam(0.1), moments="bfloat16").init(params).members[0][0]
    assert {x.dtype.name for x in jax.tree.leaves((adam.mu, adam.nu))} == {"bfloat16"}


ANCHORED = {
    "dog": optax.contrib.dog(),
    "prodigy": optax.contrib.prodigy(),
    "mechanic": optax.contrib.mechanize(optax.sgd(1.0)),
    "madgrad": optax.contrib.madgrad(1e-4),
    "cocob": optax.contrib.cocob(alpha=1e4),
    "sam": optax.contrib.sam(optax.sgd(1e-3), optax.sgd(1e-3)),
    "lbfgs": optax.lbfgs(1e-4, linesearch=None),
}


@pytest.mark.parametrize("name", ANCHORED)
def test_a_members_copy_of_the_parameters_is_not_rounded(name):
    found, expected = (
        optax.tree.sub(train(tx, PARAMS, GRADS)[0], PARAMS)
        for tx in (of.chain(ANCHORED[name], moments="bfloat16"), ANCHORED[name])
    )
    assert optax.tree.norm(optax.tree.sub(found, expected)) < 0.05 * optax.tree.norm(expected)


@pytest.mark.parametrize("field, dtype", [("x0", jnp.bfloat16), ("s", jnp.float32)])
def test_an_array_that_was_saved_in_the_other_dtype_keeps_it_until_converted(field, dtype):
    tx = of.chain(ANCHORED["madgrad"], moments="bfloat16", accumulate=2)
    fresh = tx.init(PARAMS)
    saved = optax.tree.set(fresh, **{field: optax.tree.cast(optax.tree.get(fresh, field), dtype)})
    _, state = train(tx, PARAMS, GRADS, state=saved)
    chex.assert_trees_all_equal_dtypes(state, saved)
    chex.assert_trees_all_equal_dtypes(of.convert_state(state, tx, PARAMS), fresh)


@pytest.mark.parametrize("option", [{"skip_nonfinite": True}, {"accumulate": 2}])
def test_a_state_that_grows_in_a_step_cannot_be_held_back(option):
    lazy = optax.GradientTransformation(lambda _: None, lambda grads, *_: (grads, grads))
    with pytest.raises(ValueError, match="adds or drops 0/bias"):
        train(of.chain(lazy, **option), PARAMS, GRADS)


def test_members_that_take_other_trees_are_sent_outside():
    tx = of.chain(optax.lookahead(optax.sgd(0.1), 2, 0.5))
    with pytest.raises(ValueError, match="goes outside"):
        train(tx, optax.LookaheadParams.init_synced(PARAMS), GRADS)
    examples = jax.tree.map(lambda *x: jnp.stack(x), *GRADS)
    with pytest.raises(ValueError, match="goes outside"):
        train(of.chain(optax.contrib.dpsgd(0.1, 1.0, 0.1, 0)), PARAMS, [examples])


@pytest.mark.parametrize("front", [DECAYING, optax.add_noise(0.0, 0.55, key=0)])
@pytest.mark.parametrize("make", [optax.adabelief, optax.adafactor, optax.contrib.ademamix])
def test_a_new_member_takes_no_others_count(make, front):
    old, new = make(RATE), of.chain(front, make(RATE))
    params, state = train(old, PARAMS, GRADS[:3])
    found, _ = train(new, params, GRADS[3:], state=of.convert_state(state, new, params))
    assert_close(found, train(old, params, GRADS[3:], state=state)[0])


@pytest.mark.parametrize("make", [optax.adabelief, optax.amsgrad])
def test_another_optimizers_moments_are_not_taken_for_their_namesakes(make):
    _, state = train(optax.lion(0.1), PARAMS, GRADS)
    with pytest.raises(ValueError, match="no place for 0/count, 0/mu/bias"):
        of.convert_state(state, of.chain(make(0.1)), PARAMS)


@pytest.mark.parametrize(
    "old, new, is_kept",
    [
        ((300, 256), (310, 256), True),
        ((200, 300), (210, 310), True),
        ((2, 130, 140), (4, 130, 140), True),
        ((250, 256), (260, 256), False),
        ((256, 256), (260, 256), False),
        ((120, 256), (130, 256), False),
        ((64, 128, 256), (256, 128, 256), False),
    ],
)
def test_adafactors_rows_never_become_its_columns(old, new, is_kept):
    tx, before, after = of.chain(optax.adafactor(0.1)), draw(0, {"w": old}), draw(0, {"w": new})
    _, state = train(tx, before, gradients(before, 1))
    found = of.convert_state(state, tx, after, partial=True).members[0][0]
    assert found.count == 1
    for field in "v_row", "v_col":
        a, b = (getattr(x, field)["w"] for x in (found, state.members[0][0]))
        part = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape, strict=True))
        np.testing.assert_array_equal(a[part], b[part] * is_kept)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize(
    "member, name", [(optax.contrib.schedule_free_adamw(0.1), "b1"), (ANCHORED["mechanic"], "v")]
)
def test_a_parameter_may_have_the_name_of_a_field(member, name, partial):
    params = draw(0, {"q": (4,), name: (4,)})
    params, state = train(member, params, gradients(params))
    converted = of.convert_state(state, of.chain(member), params, partial=partial)
    assert_same_bits(converted.members[0], state)


def test_sm3s_axes_stay_with_their_layer_when_another_is_unfrozen():
    params, labels = [{"w": PARAMS["kernel"]}] * 2, ["first", "default"]
    old, new = (
        of.chain(optax.sm3(0.1), groups={"first": {"frozen": flag}}, labels=labels)
        for flag in (True, False)
    )
    _, state = train(old, params, [params])
    first, second = of.convert_state(state, new, params, partial=True).members[0][0].mu
    assert_same_bits(second, state.members[0][0].mu[1])
    assert not optax.tree.norm(first)


def test_a_part_that_gains_its_first_leaf_keeps_its_count():
    parts = {"a": optax.adabelief(0.1), "b": optax.sgd(0.1)}
    old, new = (of.chain(optax.partition(parts, {"bias": x, "kernel": "b"})) for x in "ba")
    converted = of.convert_state(train(old, PARAMS, GRADS)[1], new, PARAMS, partial=True)
    assert optax.tree.get(converted.members, "count") == 4


def test_a_live_state_is_not_taken_for_another_type_with_the_same_fields():
    params = draw(0, {"w": (1024, 1024)})
    with pytest.raises(ValueError, match="no place for 0/count, 0/mu/w, 0/nu/w"):
        of.convert_state(optax.adam(0.1).init(params), of.chain(optax.adabelief(0.1)), params)


def test_a_change_of_rank_is_not_told_to_pass_partial_again():
    tx = of.chain(optax.adabelief(0.1))
    with pytest.raises(ValueError, match="cannot change its rank"):
        of.convert_state(tx.init(PARAMS), tx, PARAMS | {"bias": jnp.ones((5, 1))}, partial=True)


def test_multi_steps_goes_on_from_the_step_that_was_reached():
    _, state = train(of.adamw(0.1, accumulate=2), PARAMS, GRADS)
    assert of.convert_state(state, optax.MultiSteps(optax.adamw(0.1), 2), PARAMS).gradient_step == 2


@pytest.mark.parametrize("params", [jnp.ones(3), jnp.ones(()), [jnp.ones(3)]])
def test_injected_hyperparameters_carry_over_beside_a_single_array(params):
    old, new = (optax.inject_hyperparams(x.adamw)(0.1) for x in (optax, of))
    state = optax.tree.set(old.init(params), learning_rate=jnp.float32(0.5))
    assert of.convert_state(state, new, params).hyperparams["learning_rate"] == 0.5


@pytest.mark.parametrize(
    "front, old",
    [(optax.ema(0.0), optax.adafactor(0.1, momentum=0.9)), (optax.trace(0.0), optax.sgd(0.1, 0.9))],
)
def test_a_new_member_takes_no_momentum_of_its_own_kind(front, old):
    params, new = draw(0, {"w": (1024, 1024)}), of.chain(front, old)
    grads = gradients(params, 2)
    params, state = train(old, params, grads[:1])
    with pytest.raises(ValueError, match="state has 1 and tx has 2 of"):
        of.convert_state(state, new, params, partial=True)
    with pytest.raises(ValueError, match=r"state has 2 and tx has 1 of|no place for"):
        of.convert_state(new.init(params), old, params, partial=True)
    converted = of.convert_state((front.init(params), state), new, params)
    found, _ = train(new, params, grads[1:], state=converted)
    assert_close(found, train(old, params, grads[1:], state=state)[0])


@pytest.mark.parametrize("member", [optax.lion(0.1), optax.sm3(0.1)])
def test_a_gradient_of_none_is_an_inactive_leaf_whatever_its_arrays_are_called(member):
    tx, w = of.chain(member), PARAMS["kernel"]
    params = {"mu": {"w": w}, "w": w, "x": w}
    found = train(tx, params, [{"mu": {"w": None}, "w": None, "x": w}])
    assert_same_bits(
        found, train(tx, params, [params], active={"mu": False, "w": False, "x": True})
    )


def two_injected(library):
    sgd = optax.inject_hyperparams(library.sgd)(0.1, momentum=0.9)
    adamw = optax.inject_hyperparams(library.adamw)(1e-3, b2=0.9, weight_decay=0.5)
    return optax.partition({0: sgd, 1: adamw}, {"bias": 0, "kernel": 1})


@pytest.mark.parametrize("old, new", [(optax, of), (of, optax)])
def test_injected_hyperparameters_stay_with_their_optimizer(old, new):
    old, new = two_injected(old), two_injected(new)
    params, state = train(old, PARAMS, GRADS[:3])
    found, _ = train(new, params, GRADS[3:], state=of.convert_state(state, new, params))
    assert_close(found, train(old, params, GRADS[3:], state=state)[0])


def test_a_new_member_takes_no_others_injected_rate():
    old = optax.inject_hyperparams(optax.adamw)(1e-3)
    new = optax.chain(optax.inject_hyperparams(optax.sgd)(0.1), old)
    with pytest.raises(ValueError, match="state has 1 and tx has 2 of inject_hyperparams"):
        of.convert_state(old.init(PARAMS), new, PARAMS)


@pytest.mark.parametrize("partial", [False, True])
@pytest.mark.parametrize("last", [optax.ema(0.9), optax.contrib.reduce_on_plateau()])
def test_a_new_member_takes_no_schedules_count(last, partial):
    _, state = train(optax.adamw(RATE), PARAMS, GRADS)
    converted = of.convert_state(state, optax.chain(of.adamw(RATE), last), PARAMS, partial=partial)
    assert_same_bits(converted[1], jax.tree.map(jnp.asarray, last.init(PARAMS)))


def test_a_state_that_is_not_recognized_is_not_dropped():
    member, params = optax.flatten(optax.adabelief(RATE)), [PARAMS["kernel"]]
    with pytest.raises(ValueError, match="no place for"):
        of.convert_state(member.init(params), of.chain(member), params, partial=True)


@pytest.mark.parametrize(
    "member, shapes, message",
    [
        (optax.flatten(optax.adam(0.1)), {"bias": (9,), "kernel": (32, 160)}, "no parameter's"),
        (optax.flatten(optax.adabelief(0.1)), {"kernel": (32, 160), "z": (5,)}, "which of its"),
        (optax.flatten(of.adamw(0.1)), {"kernel": (32, 160), "z": (5,)}, "which of its"),
        (optax.contrib.galore(0.1, rank=4), {"bias": (5,), "kernel": (200, 160)}, "kernel cannot"),
        (optax.contrib.galore(0.1), {"bias": (5,), "kernel": (128, 128)}, "projected side"),
    ],
)
def test_elements_that_would_change_their_meaning_raise_and_can_start_afresh(
    member, shapes, message
):
    tx, params = optax.chain(member, optax.ema(0.5)), draw(0, shapes)
    _, state = train(tx, PARAMS, GRADS[:1])
    with pytest.raises(ValueError, match=message):
        of.convert_state(state, tx, params, partial=True)
    converted = of.convert_state((member.init(params), state[1]), tx, params, partial=True)
    assert_same_bits(converted[0], jax.tree.map(jnp.asarray, member.init(params)))
    assert_same_bits(*(x[1].ema["kernel"][:32, :128] for x in (converted, state)))


def test_the_memory_of_lbfgs_follows_a_leaf_but_keeps_its_length():
    tx, wider = optax.scale_by_lbfgs(3), draw(0, {"bias": (9,), "kernel": (32, 160)})
    _, state = train(tx, PARAMS, GRADS)
    memory = of.convert_state(state, tx, wider, partial=True).diff_params_memory
    assert_same_bits(memory["bias"][:, :5], state.diff_params_memory["bias"])
    with pytest.raises(ValueError, match=r"from \(3, 5\) to \(5, 5\)"):
        of.convert_state(state, optax.scale_by_lbfgs(5), PARAMS, partial=True)
    large = {"kernel": PARAMS["kernel"]}
    with pytest.raises(ValueError, match=r"to \(32, 32, 160\)"):
        of.convert_state(tx.init(large), optax.scale_by_lbfgs(32), large, partial=True)


def test_a_flattened_state_is_known_whatever_the_parameters_are_called():
    tx, params = optax.flatten(optax.sgd(0.1, 0.9)), draw(0, {"a": (2,), "trace": (4096,)})
    _, state = train(tx, params, [params])
    with pytest.raises(ValueError, match="which of its"):
        of.convert_state(state, tx, draw(0, {"trace": (4096,), "z": (2,)}), partial=True)


@pytest.mark.parametrize("member", [optax.sm3(0.1), optax.adafactor(0.1), optax.adam(0.1)])
def test_vectors_under_lookahead_are_not_taken_for_flattened_ones(member):
    tx, params = optax.lookahead(member, 2, 0.5), optax.LookaheadParams.init_synced(PARAMS)
    state = jax.jit(tx.update)(GRADS[0], tx.init(params), params)[1]
    assert_same_bits(of.convert_state(state, tx, params, partial=True), state)


POOLED = optax.masked(optax.flatten(optax.rmsprop(0.1)), {"a": True, "b": True, "c": False})
SUMMING = optax.chain(optax.sgd(0.1), optax.apply_every(2))


@pytest.mark.parametrize(
    "member, options, active, message",
    [
        (POOLED, {"moments": "bfloat16"}, None, "without optax.flatten"),
        (POOLED, {"offload": True}, None, "without optax.flatten"),
        (POOLED, {}, {"a": True, "b": False, "c": True}, "without optax.flatten"),
        (SUMMING, {}, {"a": True, "b": False, "c": True}, "Pass accumulate="),
        (optax.MultiSteps(optax.sgd(0.1), 2), {}, {"a": True, "b": False, "c": True}, "acc_grads"),
    ],
)
def test_a_member_that_cannot_treat_its_leaves_apart_raises(member, options, active, message):
    params = draw(0, dict.fromkeys("abc", (1024, 1024)))
    with pytest.raises(ValueError, match=message):
        train(of.chain(member, **options), params, [params], active=active)


@pytest.mark.parametrize("member", [optax.flatten(optax.rmsprop(0.1)), SUMMING])
def test_such_a_member_lets_the_leaves_of_others_sit_out(member):
    tx = optax.partition({"a": member, "b": optax.sgd(0.1)}, {"bias": "b", "kernel": "a"})
    found, _ = train(of.chain(tx), PARAMS, [x | {"bias": None} for x in GRADS])
    assert_close(found, train(tx, PARAMS, [x | {"bias": 0 * x["bias"]} for x in GRADS])[0])


def test_a_member_may_be_made_for_its_shapes_alone():
    def labels(params):
        return jax.tree.map(lambda x: {(5,): "b", (32, 160): "a"}[x.shape], params)

    member = optax.partition({"a": optax.contrib.muon(0.1), "b": optax.sgd(0.1)}, labels)
    state = of.chain(member, moments="bfloat16").init(PARAMS)
    assert jnp.bfloat16 in [x.dtype for x in jax.tree.leaves(state.members)]


def test_a_number_that_labels_a_part_is_no_position():
    def make(rates, labels):
        parts = {n: optax.inject_hyperparams(optax.sgd)(rate) for n, rate in rates.items()}
        return optax.partition(parts, dict(zip(PARAMS, labels, strict=True)))

    old, new = make({0: 0.1, 1: 0.2}, (0, 1)), make({1: 0.2, 2: 0.1}, (2, 1))
    with pytest.raises(ValueError, match="no place for inner_states/0"):
        of.convert_state(old.init(PARAMS), new, PARAMS)


def test_a_line_search_keeps_its_gradient_as_it_is():
    def loss(params):
        return optax.tree.norm(params)

    state = of.chain(optax.lbfgs(), moments="bfloat16").init(PARAMS)
    found = optax.value_and_grad_from_state(loss)(PARAMS, state=state)
    assert_close(found, jax.value_and_grad(loss)(PARAMS))
