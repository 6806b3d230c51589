"""Whatever pytree, dtypes and JAX flags `optax.adamw` takes, we take."""

import collections
import contextlib
import dataclasses
import enum
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    SMALLEST,
    assert_close,
    assert_same_bits,
    draw,
    each_optimizer,
    gradients,
    ours,
    python,
    stepper,
    theirs,
    train,
)

import optax_fused as of

X, Y = jnp.arange(1.0, 4.0), -jnp.ones((2, 2))
Side = enum.IntEnum("Side", "LEFT RIGHT")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Attention:
    value: jax.Array
    key: jax.Array


@jax.tree_util.register_pytree_with_keys_class
class OwnKeys(list):
    def tree_flatten_with_keys(self):
        return [(f"#{number}", x) for number, x in enumerate(self)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(children)


TREES = {
    "keys of any type": [{1: X, 2: Y}, {Side.LEFT: X}, {("a", 1): Y}, {"": X}],
    "slashes": {"a/b": X, "a": {"b": Y}},
    "a field named value": [Attention(X, Y), Attention({"w": X}, Y), {"value": X, "key": Y}],
    "names of our own": {"count": X, "mu": {"nu": Y}, "moments": X, "members": Y},
    "keys of its own": OwnKeys([X, Y]),
    "holes and numbers": {"none": None, "empty": (), "number": 2.0, "numpy": np.ones(2)},
}


@pytest.mark.parametrize("name", TREES)
def test_any_pytree(name):
    tree = TREES[name]
    ours, theirs = (train(m.adamw(0.1, b2=0.9), tree, [tree] * 2) for m in (of, optax))
    assert_close((ours[0], of.get_moments(ours[1])[0]), (theirs[0], theirs[1][0].mu))


def test_keys_that_read_alike_train_but_do_not_convert():
    tree = collections.OrderedDict([(1, X), ("1", Y)])
    (ours, state), (theirs, _) = (train(m.adamw(0.1, b2=0.9), tree, [tree]) for m in (of, optax))
    assert_close(ours, theirs)
    with pytest.raises(ValueError, match=r"Two leaves have the path .*1"):
        of.get_moments(state)


@pytest.mark.parametrize(
    "param, grad",
    [
        ("float32", "bfloat16"),
        ("bfloat16", "float32"),
        ("float16", "bfloat16"),
        ("complex64", "float32"),
    ],
)
def test_any_mix_of_dtypes(param, grad):
    params, grads = jnp.ones(4096, param), [jnp.ones(4096, grad)] * 2
    for interface in "step", "update":
        result, _ = train(of.adamw(0.125, weight_decay=0.0), params, grads, interface)
        assert result.dtype == param
        assert np.asarray(result).astype(complex).mean() == pytest.approx(0.75, abs=1e-4)


FLAGS = {
    "strict": lambda: (jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")),
    "values": lambda: (jax.debug_nans(True), jax.debug_infs(True)),
    "values without jit": lambda: (jax.debug_nans(True), jax.debug_infs(True), jax.disable_jit()),
    "checks": lambda: (jax.checking_leaks(), jax.enable_checks(True), jax.debug_key_reuse(True)),
}


@contextlib.contextmanager
def flags_on(name):
    with contextlib.ExitStack() as stack:
        for flag in FLAGS[name]():
            stack.enter_context(flag)
        yield


MIXED = draw(0, dtype={"bias": "float32", "kernel": "bfloat16"})


def use_every_function(params=MIXED):
    grads = gradients(params, 2)
    rate = of.schedules.warmup_cosine(0.1, 0.2, 1, 9)
    own = of.adamw(rate, moments="float8", clip_norm=np.inf, accumulate=2, ema=0.5, stats=True)
    results = []
    for tx in optax.chain(own, optax.scale(0.5)), optax.chain(optax.identity(), of.lion(0.1)):
        state = of.set_hyperparams(tx.init(params), b1=0.5)
        result, state = train(tx, params, grads, state=state, skip=False)
        state = of.convert_state(state, tx, params)
        found = of.get_stats(state), of.get_hyperparams(state), of.get_moments(state)[0]["bias"]
        results.append((result["bias"], found[0]["count"], *found[1:]))
    return results


without_flags = functools.cache(use_every_function)


@pytest.mark.parametrize("name", FLAGS)
def test_debugging_flags(name):
    expected = without_flags()
    with flags_on(name):
        actual = use_every_function()
    assert_close(actual, expected, 1e-5 if name != "values without jit" else 0.07)


@each_optimizer
@pytest.mark.parametrize("flags", ["strict", "checks"])
def test_every_optimizer_traces_under_the_flags(name, flags):
    tx = ours(name, moments=SMALLEST[name], clip_norm=1.0)
    with flags_on(flags):
        new, _ = stepper(tx).eval_shape(MIXED, jax.eval_shape(tx.init, MIXED), MIXED)
    assert jax.tree.map(lambda x: x.dtype, new) == jax.tree.map(lambda x: x.dtype, MIXED)


@pytest.mark.parametrize("scale", [0.0, 1.0])
def test_muon_and_the_norms_meet_no_nan_or_infinity_on_the_way(scale):
    params, grads = draw(0), gradients(draw(0), 1, scale)
    with flags_on("values without jit"):
        found = train(ours("muon", stats=True), params, grads)[0]
    assert_close(found, train(theirs("muon"), params, grads, "update")[0], 1e-5)


def test_a_jitted_step_transfers_nothing():
    tx, params = optax.chain(of.adamw(of.schedules.linear(0.1, 0.0, 9), moments="float8")), draw(0)
    state, expected = tx.init(params), train(tx, params, [params])
    with jax.transfer_guard("disallow"):
        actual = train(tx, params, [params], state=state)
    assert_same_bits(actual, expected)


@pytest.mark.kernel
@pytest.mark.skipif(not importlib.util.find_spec("flax"), reason="needs Flax")
def test_train_state_does_not_need_nnx():
    """It has the mark `kernel` so that it runs on the newest JAX, where NNX may not import."""
    program = (
        "from optax_fused.flax import TrainState; import sys; print('flax.nnx' in sys.modules)"
    )
    assert python("-c", program).strip() == "False"
