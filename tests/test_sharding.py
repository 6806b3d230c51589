"""Results do not depend on the mesh, and a step moves no large array between devices."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from support import (
    HAS_GPU_KERNEL,
    KERNELS,
    SMALLEST,
    assert_close,
    assert_same_bits,
    assert_same_step,
    compilations,
    draw,
    each_backend,
    each_format,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of

DEVICES = jax.device_count()
GRID = (DEVICES // 2, 2) if DEVICES % 2 == 0 else (DEVICES, 1)
SPECS = {"both": P("x", "y"), "last": P(None, ("x", "y")), "none": P()}
SHAPES = {"both": (8 * GRID[0], 50), "last": (9, 16 * DEVICES), "none": (7,)}
PARAMS = draw(0, SHAPES, jnp.bfloat16)
GRADS = gradients(PARAMS, 2)
REPLICATED = dict.fromkeys(SPECS, P())

each_mesh = pytest.mark.parametrize("kind", ["Auto", "Explicit"])
several_devices = pytest.mark.skipif(DEVICES == 1, reason="needs several devices")


def make_mesh(kind):
    types = (AxisType.Explicit, AxisType.Auto) if kind == "mixed" else (AxisType[kind],) * 2
    return jax.make_mesh(GRID, ("x", "y"), types)


def named(mesh, specs=SPECS):
    return {name: NamedSharding(mesh, spec) for name, spec in specs.items()}


def adamw(moments, **options):
    return of.adamw(0.1, moments=moments, clip_norm=1.0, skip_nonfinite=True, **options)


@functools.cache
def unsharded(moments):
    """The parameters and the state after each of two steps on one device."""
    tx = adamw(moments, implementation="lax")
    first = train(tx, PARAMS, GRADS[:1])
    return first, train(tx, first[0], GRADS[1:], state=first[1])


def second_step(step, moments, param_shardings, state_shardings):
    """Checks a sharded step against the unsharded one, and returns its arguments."""
    (params, state), expected = unsharded(moments)
    placed = param_shardings, state_shardings, param_shardings
    arguments = jax.device_put((GRADS[1], state, params), placed)
    actual = step(*arguments)
    assert_same_step(actual, expected)
    for leaf, before in zip(*map(jax.tree.leaves, (actual, arguments[:0:-1])), strict=True):
        assert leaf.sharding.is_equivalent_to(before.sharding, leaf.ndim)
        copies = {}
        for shard in leaf.addressable_shards:
            assert_same_bits(shard.data, copies.setdefault(str(shard.index), shard.data))
    return arguments


def collectives(step, *arguments):
    """Each collective in the compiled program, with its largest array's size."""
    text = step.lower(*arguments).compile().as_text()
    found = re.findall(r"= (.*?) (all-\S+?|collective-permute|reduce-scatter)(?:-start)?\(", text)
    return [
        (
            name,
            max(
                np.prod([*map(int, re.findall(r"\d+", d))]) for d in re.findall(r"\[(.*?)\]", types)
            ),
        )
        for types, name in found
    ]


@each_mesh
@each_format
def test_lax_on_a_mesh(kind, moments):
    tx, shardings = adamw(moments), named(make_mesh(kind))
    step, state = stepper(tx), of.state_shardings(tx, jax.device_put(PARAMS, shardings))
    arguments = second_step(step, moments, shardings, state)
    for name, size in collectives(step, *arguments):
        assert name == "all-reduce" and size <= len(PARAMS)


@pytest.mark.kernel
@pytest.mark.parametrize(
    "kind, moments, kernel",
    [
        ("Auto", "float8", KERNELS[0]),
        ("mixed", "packed16", KERNELS[0]),
        ("Explicit", "packed16", KERNELS[0]),
        ("Explicit", "float8", KERNELS[-1]),
    ],
)
def test_kernels_on_a_mesh(kind, moments, kernel):
    shardings = named(make_mesh(kind))
    tx = adamw(moments, implementation=kernel, shardings=None if kind == "Explicit" else shardings)
    state = of.state_shardings(tx, jax.device_put(PARAMS, shardings))
    second_step(stepper(tx), moments, shardings, state)


@each_mesh
@each_backend
def test_state_sharded_over_replicated_parameters(kind, implementation):
    mesh = make_mesh(kind)
    tx = adamw("packed16", shardings=named(mesh), implementation=implementation)
    params = jax.device_put(PARAMS, named(mesh, REPLICATED))
    assert {n: x.sharding.spec for n, x in tx.init(params).moments["packed16"].items()} == SPECS
    shardings = named(mesh, REPLICATED), of.state_shardings(tx, params)
    # On an Auto mesh, the compiler would leave the new parameters sharded.
    step = stepper(tx, out_shardings=shardings) if kind == "Auto" else stepper(tx)
    second_step(step, "packed16", *shardings)


def mapped(tx, mesh, specs, **options):
    """A step under the user's own `shard_map`, and the state's shardings."""
    shardings = of.state_shardings(tx, jax.device_put(PARAMS, named(mesh, specs)))
    state = jax.tree.map(lambda sharding: sharding.spec, shardings)
    options |= {"mesh": mesh, "in_specs": (specs, state, specs), "out_specs": (specs, state)}
    return jax.jit(jax.shard_map(functools.partial(of.step, tx), **options)), shardings


@each_backend
@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_a_users_shard_map(implementation, check_vma):
    mesh, tx = make_mesh("Auto"), adamw("float8", shardings=SPECS, implementation=implementation)
    step, state = mapped(tx, mesh, SPECS, check_vma=check_vma)
    second_step(step, "float8", named(mesh), state)


def test_shard_map_needs_no_hint_for_rows():
    mesh, rows = make_mesh("Auto"), REPLICATED | {"both": P("x")}
    step, state = mapped(adamw("float8"), mesh, rows)
    second_step(step, "float8", named(mesh, rows), state)


@each_backend
def test_pmap_with_replicas(implementation):
    tx = adamw("packed16", implementation=implementation)
    (params, state), expected = unsharded("packed16")
    copies = jax.tree.map(lambda x: np.stack([x] * DEVICES), (GRADS[1], state, params))
    actual = jax.device_get(jax.pmap(functools.partial(of.step, tx), "i")(*copies))
    first, last = (jax.tree.map(lambda x, i=i: x[i], actual) for i in (0, -1))
    assert_same_step(first, expected)
    assert_same_bits(first, last)


@pytest.mark.optimized
def test_pmap_with_shards():
    params = draw(0, {"w": (4 * DEVICES, 30)}, jnp.bfloat16)
    grads = gradients(params, 1)
    expected, state = train(adamw("float8"), params, grads)
    tx = adamw("float8", shardings=P("i"))
    split = jax.tree.map(lambda x: x.reshape(DEVICES, 4, 30), (params, grads))
    actual, states = jax.pmap(functools.partial(train, tx), "i")(*split)
    assert_same_step({"w": np.asarray(actual["w"]).reshape(-1, 30)}, expected)
    np.testing.assert_allclose(states.grad_norm, np.full(DEVICES, state.grad_norm), rtol=1e-6)


@each_mesh
@pytest.mark.parametrize("how", ["eager", "jit", "abstract"])
def test_init_shards_the_state_and_the_step_compiles_once(kind, how):
    mesh = make_mesh(kind)
    tx = optax.chain(optax.ema(0.5), adamw("float8", param_rounding="compensated"))
    params = jax.device_put(PARAMS, named(mesh))
    abstract = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), params
    )
    wanted = of.state_shardings(tx, abstract)
    init = {
        "eager": tx.init,
        "jit": jax.jit(tx.init),
        "abstract": jax.jit(tx.init, out_shardings=wanted),
    }
    state = init[how](params)
    for tree in state[1].moments.values():
        assert all(x.sharding.is_equivalent_to(params[n].sharding, x.ndim) for n, x in tree.items())

    step, state, grads = stepper(tx), jax.device_put(state[:1], wanted[:1]) + state[1:], params
    with compilations() as seen:
        for rate in 0.1, 0.2, 0.3:
            params, state = step(grads, state, params)
            state = of.set_hyperparams(state, learning_rate=rate)
    assert seen.count("jit(step)") == 1


@several_devices
def test_an_auto_mesh_without_a_hint_gets_no_kernel(capsys):
    mesh = make_mesh("Auto")
    params = jax.device_put(PARAMS, named(mesh))
    of.describe(adamw("packed16"), params)
    assert "lax (an Auto mesh hides the layout; pass shardings=)" in capsys.readouterr().out
    with pytest.raises(ValueError, match="shardings="):
        train(adamw("packed16", implementation="pallas"), params, [params])


@several_devices
def test_a_hint_that_does_not_fit_raises():
    tx = adamw("float32", shardings=NamedSharding(make_mesh("Auto"), P(("x", "y"))))
    with pytest.raises(ValueError, match=r"at none.*\(7,\)"):
        tx.init({"none": PARAMS["none"]})


@pytest.mark.kernel
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "shard_map"])
@pytest.mark.parametrize("platform", ["tpu", "cuda"] if HAS_GPU_KERNEL else ["tpu"])
def test_programs_for_many_accelerators_lower_with_a_kernel_on_each_shard(kind, platform):
    mesh = make_mesh("Auto" if kind == "shard_map" else kind)
    tx = adamw("float8", shardings=named(mesh), implementation="pallas")
    params = jax.device_put(PARAMS, named(mesh))
    step = mapped(tx, mesh, SPECS)[0] if kind == "shard_map" else stepper(tx)
    traced = step.trace(params, tx.init(params), params)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert {"cuda": "@mosaic_gpu", "tpu": "@tpu_custom_call"}[platform] in text
    assert "manual_computation" in text or DEVICES == 1
    assert not re.search("all_gather|all_to_all", text)


@pytest.mark.parametrize(
    "kind, name", [*(("Explicit", name) for name in SMALLEST), ("Auto", "adamw"), ("Auto", "muon")]
)
def test_the_options_of_a_loop_on_a_mesh(kind, name):
    narrow = dict.fromkeys(("accumulate_dtype", "ema_dtype"), jnp.bfloat16)
    tx = ours(
        name, moments=SMALLEST[name], accumulate=2, ema=0.5, stats=True, clip_norm=1.0, **narrow
    )
    params, state = train(tx, PARAMS, GRADS[:1])
    expected = train(tx, params, GRADS[1:], state=state)
    sharded = jax.device_put(PARAMS, named(make_mesh(kind)))
    wanted = of.state_shardings(tx, sharded)
    for x, sharding in zip(*map(jax.tree.leaves, (tx.init(sharded), wanted)), strict=True):
        assert x.sharding.is_equivalent_to(sharding, x.ndim)
    step, grads = stepper(tx), jax.device_put(GRADS[1], named(make_mesh(kind)))
    arguments = grads, jax.device_put(state, wanted), sharded
    assert_same_step(step(*arguments), expected, move=0.125)
    # Muon exchanges its matrices.
    for kind, size in collectives(step, *arguments) if name != "muon" else ():
        assert kind == "all-reduce" and size <= len(PARAMS)


@each_mesh
def test_updates_that_a_gpu_adds_together_keep_their_shardings(kind, gpu):
    gpu("NVIDIA H100", 9.0)
    tx, shardings = of.sgd(0.1, 0.5, accumulate=2), named(make_mesh(kind))
    params, state = train(tx, [PARAMS] * 2, [GRADS], "update")
    expected = train(tx, params, [GRADS[::-1]], "update", state=state)
    grads, sharded = (jax.device_put(x, [shardings] * 2) for x in (GRADS[::-1], params))
    arguments = grads, jax.device_put(state, of.state_shardings(tx, sharded)), sharded
    step = stepper(tx, "update")
    assert_same_step(step(*arguments), expected, move=0.125)
    assert not collectives(step, *arguments)


@pytest.mark.kernel
@several_devices
def test_a_kernel_inside_a_shard_map_over_some_axes(gpu):
    gpu("NVIDIA H100", 9.0)
    tx, params = of.sgd(0.1, 0.5, accumulate=2, clip_norm=1.0), draw(0, {"w": (1024, 128)})
    grads = gradients(params, 2)

    def run(params, grads):
        return train(tx, params, grads)[0]

    expected = run(params, grads)
    with jax.set_mesh(make_mesh("Explicit")):
        on_shards = jax.shard_map(run, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
        found = jax.jit(on_shards)(*jax.device_put((params, grads), P("x")))
    assert_close(found, expected)


@pytest.mark.parametrize("name", ["lion", "chain"])
def test_accumulation_and_a_later_scale_inside_a_users_shard_map(name):
    own = ours(name, moments=SMALLEST[name], accumulate=2, ema=0.5, clip_norm=1.0, shardings=SPECS)
    tx, mesh = optax.chain(own, optax.scale(0.5)), make_mesh("Auto")
    params, state = train(tx, PARAMS, GRADS[:1])
    step, shardings = mapped(tx, mesh, SPECS)
    placed = jax.device_put((GRADS[1], state, params), (named(mesh), shardings, named(mesh)))
    assert_same_step(step(*placed), train(tx, params, GRADS[1:], state=state), move=0.125)


@each_mesh
def test_lax_for_a_gpu_lowers_on_a_mesh(kind):
    tx, params = (
        adamw("float8", implementation="lax"),
        jax.device_put(PARAMS, named(make_mesh(kind))),
    )
    traced = stepper(tx).trace(params, tx.init(params), params)
    assert "stablehlo.gather" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_state_shardings_does_not_depend_on_a_jit_cache():
    mesh = make_mesh("Auto")
    tx = adamw("float32", shardings=named(mesh))
    tx = optax.GradientTransformation(jax.jit(tx.init), tx.update)
    for _ in range(2):
        found = of.state_shardings(tx, jax.device_put(PARAMS, named(mesh, REPLICATED)))
        assert {name: x.spec for name, x in found.moments["mu"].items()} == SPECS


@pytest.mark.parametrize(
    "kind, options", [("Explicit", {"accumulate": 2}), ("Auto", {"offload": True})]
)
@pytest.mark.parametrize("member", [optax.sm3(0.1), optax.adafactor(0.1, min_dim_size_to_factor=2)])
def test_members_whose_arrays_are_smaller_than_the_parameters(member, kind, options):
    tx, shardings = of.chain(member, **options), named(make_mesh(kind))
    params, grads = jax.device_put(PARAMS, shardings), [jax.device_put(g, shardings) for g in GRADS]
    with jax.set_mesh(make_mesh(kind)) if kind == "Explicit" else contextlib.nullcontext():
        state = tx.init(params)
        if kind == "Explicit":
            state = jax.device_put(state, of.state_shardings(tx, params))
        found, _ = train(tx, params, grads, state=state)
    assert_close(found, train(tx, PARAMS, GRADS)[0])


@pytest.mark.parametrize(
    "kind, member",
    [
        ("Explicit", optax.apply_if_finite(optax.novograd(0.1), 3)),
        ("Auto", optax.chain(of.adamw(0.1), optax.scale_by_lbfgs(2))),
    ],
)
def test_members_work_on_their_share_of_replicated_parameters(kind, member):
    mesh, params = make_mesh(kind), draw(0, SHAPES)
    tx, grads = of.chain(member, shardings=named(mesh)), gradients(params, 2)
    placed, *placed_grads = (jax.device_put(x, named(mesh, REPLICATED)) for x in (params, *grads))
    with jax.set_mesh(mesh) if kind == "Explicit" else contextlib.nullcontext():
        state, wanted = tx.init(placed), of.state_shardings(tx, placed)
        found, _ = train(tx, placed, placed_grads, state=state)
    pairs = zip(jax.tree.leaves_with_path(state), jax.tree.leaves(wanted), strict=True)
    for (keys, x), sharding in pairs:
        assert x.sharding.is_equivalent_to(sharding, x.ndim), keys
        assert x.shape[-2:] != SHAPES["last"] or sharding.shard_shape(x.shape)[-1] == 16
    assert_close(found, train(member, params, grads)[0], 1e-5)


@pytest.mark.parametrize("inner", [optax.adam(0.1), of.adam(0.1, offload=True)])
def test_state_shardings_under_a_wrapper_that_changes_the_tree(inner):
    tx, mesh = optax.lookahead(inner, 2, 0.5), make_mesh("Auto")
    a, b = (jnp.ones((8, 8), device=NamedSharding(mesh, x)) for x in (P("x"), P(None, "x")))
    params = [[a, a], [b, a]]
    params = optax.LookaheadParams.init_synced(params)
    pairs = zip(
        *map(jax.tree.leaves, (tx.init(params), of.state_shardings(tx, params))), strict=True
    )
    for x, sharding in pairs:
        assert not x.ndim or x.sharding.is_equivalent_to(sharding, x.ndim)


@pytest.mark.parametrize("name", ["adamw", "chain"])
def test_init_splits_the_state_along_both_kinds_of_axis(name):
    with jax.set_mesh(mesh := make_mesh("mixed")):
        params = jax.device_put(PARAMS, named(mesh, REPLICATED))
        state = ours(name, shardings=named(mesh)).init(params)
    for moment in optax.tree.get(state, "mu"), optax.tree.get(state, "nu"):
        assert moment["both"].sharding.is_equivalent_to(named(mesh)["both"], 2)
