"""Flax's wrappers, ours and Equinox's trees work with every format, and compile once."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from support import FORMATS, assert_close, compilations, draw, each_format, train

import optax_fused as of

pytest.importorskip("flax")
import equinox as eqx
import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training import train_state

import optax_fused.flax as fused

WIDTH = 2 * jax.device_count()
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(4, 3)
SPLIT = (None, "x")


def adamw(moments, **options):
    return of.adamw(0.01, moments=moments, clip_norm=1.0, weight_decay=0.1, **options)


def mesh(kind=AxisType.Auto):
    return jax.make_mesh((jax.device_count(),), ("x",), (kind,))


def run(step, carry, set_rate, params_of):
    """Trains, then stops the training by a rate of zero. Returns the last carry."""

    def snapshot():
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(params_of(carry))])

    history = [snapshot()]
    with compilations() as seen:
        for rate in 0.1, 0.05, 0.0:
            carry = step(set_rate(carry, rate))
            history.append(snapshot())
    assert sum("train_step" in name for name in seen) == 1
    assert [np.array_equal(*history[t : t + 2]) for t in range(3)] == [False, False, True]
    return carry


def set_rate(tree, rate):
    return of.set_hyperparams(tree, learning_rate=rate)


@each_format
def test_linen_train_states(moments):
    init = linen.with_partitioning(linen.initializers.lecun_normal(), SPLIT)
    model, results = linen.Dense(WIDTH, use_bias=False, kernel_init=init), []

    @jax.jit(donate_argnums=0)
    def train_step(state):
        grads = jax.grad(lambda p: jnp.sum(state.apply_fn({"params": p}, X) ** 2))(state.params)
        return state.apply_gradients(grads=grads)

    for kind in train_state.TrainState, fused.TrainState:

        def create(kind=kind, tx=adamw(moments)):  # noqa: B008
            params = model.init(jax.random.key(0), X)["params"]
            return kind.create(apply_fn=model.apply, params=params, tx=tx)

        shardings = linen.get_sharding(jax.eval_shape(create), mesh())
        state = run(
            train_step, jax.jit(create, out_shardings=shardings)(), set_rate, lambda s: s.params
        )
        assert state.step == 3
        for tree in state.opt_state.moments.values():
            assert tree["kernel"].value.addressable_data(0).shape == (3, 2)
        results.append(state.params)
    assert_close(*results)


@pytest.mark.parametrize(
    "moments, kind", [*((f, AxisType.Explicit) for f in FORMATS), ("packed16", AxisType.Auto)]
)
def test_nnx_optimizers(moments, kind):
    results = []

    @nnx.jit(donate_argnums=0)
    def train_step(pair):
        model, optimizer = pair
        optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

    def step(pair):
        train_step(pair)
        return pair

    for wrapper in nnx.Optimizer, fused.Optimizer:
        with jax.set_mesh(mesh(kind)):
            init = nnx.with_partitioning(nnx.initializers.lecun_normal(), SPLIT)
            model = nnx.Linear(3, WIDTH, kernel_init=init, use_bias=False, rngs=nnx.Rngs(0))
            optimizer = wrapper(model, adamw(moments), wrt=nnx.Param)
            run(step, (model, optimizer), lambda p, r: (p[0], set_rate(p[1], r)), lambda p: p[0])
        assert of.get_hyperparams(optimizer)["learning_rate"] == 0
        assert of.get_stats(optimizer)["count"] == optimizer.step[...] == 3
        assert of.get_moments(optimizer)[0]["kernel"].addressable_data(0).shape == (3, 2)
        results.append(model.kernel[...])
    assert_close(*results)


@pytest.mark.parametrize("moments", [*FORMATS, "chain", "sgd"])
def test_equinox_filtered_trees(moments):
    # Besides arrays, it holds functions, Python numbers and a key.
    layers = [eqx.nn.MLP(3, 1, 8, 1, key=jax.random.key(0)), eqx.nn.Dropout(0.1, inference=True)]
    model = eqx.nn.Sequential(layers), jax.random.key(1)
    options = {"mask": lambda params: jax.tree.map(lambda x: x.ndim > 1, params)}
    others = {"chain": of.chain(optax.trace(0.5), of.sgd(0.1)), "sgd": of.sgd(0.1, **options)}
    tx = others.get(moments) or adamw(moments, **options)

    @eqx.filter_jit(donate="all")
    def train_step(carry):
        model, state = carry
        grads = eqx.filter_grad(lambda model: jnp.sum(jax.vmap(model[0])(X) ** 2))(model)
        updates, state = tx.update(grads, state, model)
        return of.step(tx, grads, state, eqx.apply_updates(model, updates))

    carry = model, tx.init(eqx.filter(model, eqx.is_inexact_array))
    run(train_step, carry, set_rate, lambda carry: eqx.filter(carry[0], eqx.is_inexact_array))


def test_our_wrappers_pass_extra_arguments_on():
    params, tx = draw(0), adamw("float32")
    state = fused.TrainState.create(apply_fn=None, params=params, tx=tx)
    state = state.apply_gradients(grads=params, extra_args={"skip": True})
    assert of.get_stats(state)["skipped"] == 1

    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = fused.Optimizer(model, tx, wrt=nnx.Param)
    optimizer.update(model, nnx.state(model), skip=True)
    assert of.get_stats(optimizer)["skipped"] == 1


def test_our_train_state_overwrites_fp8_scales_like_the_stock_one():
    tx, owg = adamw("float32"), linen.fp8_ops.OVERWRITE_WITH_GRADIENT
    state = fused.TrainState.create(apply_fn=None, params={"params": draw(0), owg: 1.0}, tx=tx)
    state = state.apply_gradients(grads={"params": draw(1), owg: 2.0})
    assert_close(state.params, {"params": train(tx, draw(0), [draw(1)])[0], owg: 2.0})


def test_an_nnx_optimizer_changes_its_format():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    old, new = (fused.Optimizer(model, adamw(m), wrt=nnx.Param) for m in ("float32", "bfloat16"))
    old.update(model, nnx.state(model))
    state = of.convert_state(old.opt_state, new.tx, nnx.state(model, nnx.Param))
    nnx.update(new.opt_state, nnx.state(state))
    assert_close(of.get_moments(new), of.get_moments(old), 2**-7)
    new.update(model, nnx.state(model))
    assert of.get_stats(new)["count"] == 2


def test_a_module_that_holds_an_optimizer_is_changed_in_place():
    optimizer = fused.Optimizer(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), adamw("float32"), wrt=nnx.Param)
    of.set_hyperparams(nnx.Dict(optimizer=optimizer), learning_rate=0.5)
    assert of.get_hyperparams(optimizer)["learning_rate"] == 0.5


def test_importing_the_package_does_not_import_flax():
    program = "import sys, optax_fused; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


@pytest.mark.parametrize("wrapper", [nnx.Optimizer, fused.Optimizer])
def test_nnx_with_the_options_of_a_loop(wrapper):
    labels = {"bias": "ice", "kernel": "default"}
    options = {"accumulate": 2, "ema": 0.5, "stats": True, "groups": {"ice": {"frozen": True}}}
    tx = of.chain(optax.sgd(1.0, 0.9), labels=labels, **options)
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer, start = wrapper(model, tx, wrt=nnx.Param), model.kernel[...]
    for _ in range(2):
        nnx.jit(lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, nnx.state(m))))(
            model, optimizer
        )
    assert_close((model.kernel[...], model.bias[...]), (start - 1, np.zeros(2)))
    assert_close(of.get_ema(optimizer)["kernel"][...], start - 0.5)
    assert_close(of.get_stats(optimizer)["update_norms"]["kernel"][...], 6**0.5)


def test_our_wrappers_round_last():
    tx = optax.chain(of.adam(2e-3), optax.scale(0.5))
    model = nnx.Dict(w=nnx.Param(jnp.full(2**15, 1.5, jnp.bfloat16)))
    state = fused.TrainState.create(apply_fn=None, params={"w": model["w"][...]}, tx=tx)
    fused.Optimizer(model, tx, wrt=nnx.Param).update(model, nnx.state(model))
    for result in model["w"][...], state.apply_gradients(grads=state.params).params["w"]:
        assert 1.5 - np.asarray(result, float).mean() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.skipif(not hasattr(nnx, "var_defaults"), reason="needs hijax Variables")
@pytest.mark.parametrize("wrapper", [nnx.Optimizer, fused.Optimizer])
def test_hijax_variables(wrapper):
    results = []
    for library, kind in (optax, nnx.Optimizer), (of, wrapper):
        with nnx.var_defaults(hijax=True):
            model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
            optimizer = kind(model, library.adamw(0.1, b2=0.9), wrt=nnx.Param)
            for _ in range(2):
                optimizer.update(model, nnx.state(model))
        results.append(model.kernel[...])
    assert_close(*results)
    of.set_hyperparams(optimizer, learning_rate=0.5)
    assert (of.get_stats(optimizer)["count"], of.get_hyperparams(optimizer)["learning_rate"]) == (
        2,
        0.5,
    )


def test_a_checkpoint_of_nnx_converts_without_a_target(tmp_path):
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    old = fused.Optimizer(model, adamw("float8"), wrt=nnx.Param)
    old.update(model, nnx.state(model))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", nnx.state(old))
    saved = ocp.StandardCheckpointer().restore(tmp_path / "saved")["opt_state"]
    state = of.convert_state(saved, adamw("float32"), nnx.state(model, nnx.Param))
    assert_close(*(jax.tree.leaves(of.get_moments(x)) for x in (state, old)))
