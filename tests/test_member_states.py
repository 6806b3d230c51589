"""In `of.chain`, each array of a member's state stays with its own parameter and its own member."""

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
    "fields": lambda a, b: {"count": a, "nu": b},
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


def test_sm3_takes_an_inactive_leaf_of_a_list_as_optax_takes_a_zero_gradient():
    params, grads = [PARAMS["kernel"], PARAMS["bias"]], [[x["kernel"], x["bias"]] for x in GRADS]
    found, _ = train(of.chain(optax.sm3(0.1)), params, [[None, b] for _, b in grads])
    assert_close(found, train(optax.sm3(0.1), params, [[0 * w, b] for w, b in grads])[0])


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


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}])
@pytest.mark.parametrize("field, dtype", [("x0", jnp.bfloat16), ("s", jnp.float32)])
def test_a_state_that_was_saved_in_the_other_dtype_goes_on(field, dtype, options):
    tx = of.chain(ANCHORED["madgrad"], moments="bfloat16", **options)
    params = optax.tree.cast(optax.tree.cast(PARAMS, jnp.bfloat16), jnp.float32)
    state = tx.init(params)
    cast = optax.tree.cast(optax.tree.get(state, field), dtype)
    restored = optax.tree.set(state, **{field: cast})
    assert_same_bits(*(train(tx, params, GRADS, state=s) for s in (restored, state)))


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
        train(of.chain(optax.contrib.dpsgd(0.1, 1.0, 0.1, key=0)), PARAMS, [examples])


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
    [(300, 310, True), (250, 240, True), (250, 260, False), (256, 260, False), (120, 130, False)],
)
def test_adafactors_rows_never_become_its_columns(old, new, is_kept):
    tx, (before, after) = (
        of.chain(optax.adafactor(0.1)),
        (draw(0, {"w": (n, 256)}) for n in (old, new)),
    )
    _, state = train(tx, before, gradients(before, 1))
    saved = state.members[0][0]
    found = of.convert_state(state, tx, after, partial=True).members[0][0]
    assert found.count == 1
    for field in "v_row", "v_col":
        a, b = (getattr(x, field)["w"] for x in (found, saved))
        size = min(a.size, b.size)
        np.testing.assert_array_equal(a[:size], b[:size] * is_kept)


def test_a_change_of_rank_is_not_told_to_pass_partial_again():
    tx = of.chain(optax.adabelief(0.1))
    with pytest.raises(ValueError, match="cannot change its rank"):
        of.convert_state(tx.init(PARAMS), tx, PARAMS | {"bias": jnp.ones((5, 1))}, partial=True)


def test_multi_steps_goes_on_from_the_step_that_was_reached():
    _, state = train(of.adamw(0.1, accumulate=2), PARAMS, GRADS)
    assert of.convert_state(state, optax.MultiSteps(optax.adamw(0.1), 2), PARAMS).gradient_step == 2
