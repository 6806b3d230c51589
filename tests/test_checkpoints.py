"""A saved state restores whole, or not at all."""

import collections
import itertools

import jax
import jax.numpy as jnp
import optax
import pytest
from support import (
    FORMATS,
    SMALLEST,
    assert_close,
    assert_same_bits,
    assert_same_step,
    draw,
    each_format,
    each_optimizer,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of

pytest.importorskip("flax")
import orbax.checkpoint as ocp
from flax import serialization

SHAPES = {"bias": (8,), "kernel": (16, 24)}
PARAMS = draw(0, SHAPES, {"bias": jnp.float32, "kernel": jnp.bfloat16})
GRADS = gradients(PARAMS, 4)


def save_with_orbax(tree, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "saved", tree)
    return lambda target: ocp.StandardCheckpointer().restore(folder / "saved", target)


def save_with_flax(tree, _):
    data = serialization.to_bytes(tree)
    return lambda target: serialization.from_bytes(target, data)


each_library = pytest.mark.parametrize("save", [save_with_orbax, save_with_flax])


@each_format
@each_library
def test_a_resumed_run_is_bit_identical(moments, save, tmp_path):
    tx = of.adamw(0.1, moments=moments, param_rounding="compensated", clip_norm=1.0, seed=7)
    step, params = stepper(tx), PARAMS
    state = of.set_hyperparams(tx.init(params), learning_rate=of.schedules.linear(0.2, 0.0, 9))
    for grads in GRADS[:2]:
        params, state = step(grads, state, params)
    resumed = save((params, state), tmp_path)((PARAMS, tx.init(PARAMS)))
    for grads in GRADS[2:]:
        params, state = step(grads, state, params)
        resumed = step(grads, *resumed[::-1])
    assert_same_bits(resumed, (params, state))


@each_format
def test_restores_onto_another_number_of_devices(moments, tmp_path):
    def spread(tree, devices):
        mesh = jax.make_mesh((len(devices),), ("x",), devices=devices)
        return jax.device_put(tree, jax.NamedSharding(mesh, jax.P("x")))

    tx = of.adamw(0.1, moments=moments)
    many, few = spread(PARAMS, jax.devices()[:8]), spread(PARAMS, jax.devices()[:2])
    _, state = train(tx, many, [many])
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        jax.eval_shape(tx.init, few),
        of.state_shardings(tx, few),
    )
    restored = save_with_orbax(state, tmp_path)(target)
    assert_same_bits(restored, state)
    assert_same_step(train(tx, few, [few], state=restored), train(tx, many, [many], state=state))


@each_library
def test_another_format_or_other_leaves_raise(save, tmp_path):
    options = [{"moments": moments} for moments in FORMATS] + [
        {"amsgrad": True},
        {"moments": "packed16", "amsgrad": True},
        {"mu_dtype": jnp.bfloat16},
        {"param_rounding": "compensated"},
        {"clip_norm": 1.0},
        {"groups": {"slow": {"b1": 0.5}}, "labels": "slow"},
    ]
    states = [of.adamw(0.1, **own).init(PARAMS) for own in options]
    states += [
        of.adamw(0.1).init(params)
        for params in (
            {"kernel": PARAMS["kernel"]},
            {"gain": PARAMS["bias"], "kernel": PARAMS["kernel"]},
        )
    ]
    states.append(optax.adamw(0.1).init(PARAMS))
    restores = [save(state, tmp_path / str(i)) for i, state in enumerate(states)]
    for source, target in itertools.permutations(range(len(states)), 2):
        with pytest.raises((ValueError, KeyError)):
            restores[source](states[target])
            pytest.fail(f"state {source} was restored as state {target}")


def test_formats_that_swapped_leaves_raise_by_the_first_step_and_convert(tmp_path):
    old, new = (
        of.adamw(0.1, groups={"low": {"moments": "packed16"}}, labels=labels)
        for labels in ({"bias": "low", "kernel": "default"}, {"bias": "default", "kernel": "low"})
    )
    _, state = train(old, PARAMS, GRADS[:1])
    with pytest.raises(ValueError, match=r"other parameters or groups.*convert_state"):
        of.step(new, PARAMS, save_with_orbax(state, tmp_path)(new.init(PARAMS)), PARAMS)
    saved = serialization.msgpack_restore(serialization.to_bytes(state))
    assert_close(of.get_moments(of.convert_state(saved, new, PARAMS)), of.get_moments(state), 0.25)


@each_library
def test_an_optax_checkpoint_converts(save, tmp_path):
    old, new = optax.adamw(0.1, b2=0.9), of.adamw(0.1, b2=0.9)
    start = draw(0, SHAPES)
    grads = gradients(start, 4)
    params, state = save(train(old, start, grads[:2]), tmp_path)((start, old.init(start)))
    result, _ = train(new, params, grads[2:], state=of.convert_state(state, new, params))
    assert_close(result, train(old, start, grads)[0])


@each_format
@each_library
def test_a_restore_by_name_gives_each_leaf_its_own_clock_scales_and_bits(moments, save, tmp_path):
    Saved, Reordered = (collections.namedtuple("Model", names) for names in ("w b", "b w"))
    tx, params = of.adamw(0.1, moments=moments), draw(0, {"w": (256,), "b": (256,)}, jnp.bfloat16)
    grads = {"w": params["w"] * 100, "b": params["b"] / 100}
    _, state = train(tx, Saved(**params), [Saved(**grads), Saved(grads["w"], None)])
    restored = save(state, tmp_path)(tx.init(Reordered(**params)))
    first, second = (
        train(tx, kind(**params), [kind(**grads)] * 2, state=own)[0]._asdict()
        for kind, own in ((Saved, state), (Reordered, restored))
    )
    assert_same_bits(first, second)


@each_optimizer
@pytest.mark.parametrize("offload, save", [(False, save_with_orbax), (True, save_with_flax)])
def test_a_run_with_every_option_resumes_in_mid_cycle(name, offload, save, tmp_path):
    narrow = dict.fromkeys(("accumulate_dtype", "ema_dtype"), jnp.bfloat16)
    options = {"groups": {"ice": {"frozen": True}}, "labels": {"bias": "ice", "kernel": "default"}}
    options |= {"accumulate": 2, "ema": 0.5, "stats": True, "offload": offload, **narrow}
    tx = ours(name, moments=SMALLEST[name], **options)
    step = stepper(tx)
    params, state = train(tx, PARAMS, GRADS[:3], step=step)
    restored = save((params, state), tmp_path)((PARAMS, tx.init(PARAMS)))
    placed = jax.device_put(restored[1], of.state_shardings(tx, PARAMS))
    resumed = train(tx, restored[0], GRADS[:3], state=placed, step=step)
    assert_same_bits(resumed, train(tx, params, GRADS[:3], state=state, step=step))
