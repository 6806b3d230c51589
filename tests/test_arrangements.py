"""`auto` may pack small leaves, or take large ones in turn. The results are those of plain lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import (
    KERNELS,
    ON_CPU,
    assert_close,
    assert_same_bits,
    assert_same_step,
    draw,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of
from optax_fused._backends import packs

CROWD = {f"small{i}": [(), (7,), (3, 43), (128,)][i % 4] for i in range(32)}
LARGE = {"matrix": (130, 140), "vector": (20_000,)}
IN_PLACE_BRANCHES = pytest.mark.skipif(
    jax.__version_info__ < (0, 11, 2), reason="older XLA copies the state around such a branch"
)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "interface, name, dtype, options",
    [
        ("step", "adamw", jnp.bfloat16, {"moments": "packed16", "stats": True, "clip_norm": 1.0}),
        ("update", "lion", jnp.float32, {"moments": "float8", "ema": 0.5}),
    ],
)
def test_they_match_lax(interface, name, dtype, options, monkeypatch):
    monkeypatch.setattr(packs, "_MOST_LINES", 25)
    # A few leaves are enough for the reference, which compiles slowly. The others add no norm.
    params = draw(0, CROWD | LARGE, dtype)
    few = {key: params[key] for key in [*list(CROWD)[::5], *LARGE]}
    grads = [
        {key: g if key in few else jnp.zeros_like(g) for key, g in one.items()}
        for one in gradients(params, 2)
    ]
    tx, reference = ours(name, **options), ours(name, implementation="lax", **options)
    active = {key: key != "small10" for key in params}
    found, state = train(tx, params, grads, interface, active=active)
    grads, active = ([{key: tree[key] for key in few} for tree in x] for x in (grads, [active]))
    expected, other = train(reference, few, grads, interface, active=active[0])
    moments = {field: {key: tree[key] for key in few} for field, tree in state.moments.items()}
    assert_same_step(
        ({key: found[key] for key in few}, other._replace(moments=moments)),
        (expected, other),
        0.125,
    )
    np.testing.assert_allclose(state.grad_norm, other.grad_norm, 1e-6)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("adamw", jnp.float32, {"ema": 0.5, "amsgrad": True, "accumulate": 2}),
        ("adamw", jnp.bfloat16, {"moments": "packed16"}),
        ("lion", jnp.bfloat16, {"param_rounding": "compensated", "stats": True}),
    ],
)
def test_stages_that_write_in_place_read_the_old_arrays(name, dtype, options):
    params = draw(0, {"large": (1100, 1024), "medium": (130, 140)}, dtype)
    grads, reference = gradients(params, 4), ours(name, implementation="lax", **options)
    expected_step = stepper(reference)
    params, state = train(reference, params, grads[:3], step=expected_step)
    expected = expected_step(grads[3], state, params)
    step = stepper(ours(name, **options), donate_argnums=(1, 2))
    assert_same_step(step(grads[3], state, params), expected, 0.125)


@pytest.mark.optimized
@pytest.mark.parametrize("size", [1.0, 1e17, 1e30], ids=["plain", "sum overflows", "each does"])
def test_the_norm_of_large_leaves_has_the_whole_range(size):
    params = draw(0, LARGE)
    grads = jax.tree.map(lambda p: jnp.full_like(p, size), params)
    tx = of.sgd(1.0, clip_norm=1.0, skip_nonfinite=True)
    updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    root = optax.tree.size(params) ** 0.5
    np.testing.assert_allclose(of.get_stats(state)["grad_norm"], size * root, 1e-5)
    for update in updates.values():
        np.testing.assert_allclose(update, -1 / root, 1e-5)


@pytest.mark.parametrize("shape", [(1100, 1024), (300,)])
def test_leaves_that_share_a_fusion_keep_their_own_rates_and_random_bits(shape):
    params = draw(0, dict.fromkeys("abc", shape), jnp.bfloat16)
    grads, rates = gradients(params, 1)[0], {"a": 1.0, "b": 0.5, "c": 0.25}

    def run(keys):
        own, own_grads, own_rates = ({k: tree[k] for k in keys} for tree in (params, grads, rates))
        tx = of.adamw(0.1, moments="packed16", implementation="lax", rate_multipliers=own_rates)
        new, state = train(tx, own, [own_grads])
        return new["b"], [tree["b"] for tree in state.moments.values()]

    assert_same_bits(run("abc"), run("b"))


@pytest.mark.parametrize(
    "implementation", ["auto", pytest.param(KERNELS[0], marks=pytest.mark.kernel)]
)
def test_padding_adds_nothing_to_the_norms(implementation):
    params = draw(0, CROWD if implementation == "auto" else {"a": (7,), "b": (3, 43)})
    tx = of.adam(0.1, eps=lambda step: 0.0 * step, stats=True, implementation=implementation)
    new, state = train(tx, params, [params])
    stats = of.get_stats(state)
    np.testing.assert_allclose(stats["update_norm"], 0.1 * optax.tree.size(params) ** 0.5, 1e-5)
    np.testing.assert_allclose(stats["param_norm"], optax.tree.norm(new), 1e-5)


@pytest.mark.skipif(not ON_CPU, reason="is about XLA's code for a CPU")
@pytest.mark.parametrize(
    "interface, name, dtype, options",
    [
        ("step", "adamw", jnp.bfloat16, {"moments": "float8", "clip_norm": 1.0}),
        ("update", "adamw", jnp.bfloat16, {"moments": "packed16", "clip_norm": 1.0}),
        ("update", "adamw", jnp.float32, {"skip_nonfinite": True}),
        pytest.param("step", "adamw", jnp.float32, {"accumulate": 4}, marks=IN_PLACE_BRANCHES),
        ("step", "sgd", jnp.float32, {"ema": 0.9}),
        ("update", "lion", jnp.float32, {}),
    ],
)
def test_a_step_needs_under_a_byte_of_temporaries(interface, name, dtype, options):
    params = [jax.ShapeDtypeStruct((256, 256), dtype)] * 16
    tx = ours(name, **options)
    step = stepper(tx, interface)
    flipped = jax.jit(lambda p, s, g: step(g, s, p), donate_argnums=(0, 1))
    compiled = flipped.lower(params, jax.eval_shape(tx.init, params), params).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * 256**2


@pytest.mark.parametrize(
    "shapes, implementation, on_gpu",
    [
        (LARGE, "auto", False),
        (CROWD, "auto", False),
        pytest.param(CROWD, "auto", True, marks=pytest.mark.kernel),
        pytest.param({"w": (256,)}, KERNELS[0], False, marks=pytest.mark.kernel),
    ],
)
def test_vmap_over_parameters_leaves_the_state_unbatched(shapes, implementation, on_gpu, gpu):
    if on_gpu:
        gpu("NVIDIA H100", 9.0)
    tx, params = of.lion(0.1, implementation=implementation), draw(0, shapes)
    grads, stacked = gradients(params, 1)[0], jax.tree.map(lambda p: jnp.stack([p, -p]), params)

    def run(tx):
        update = functools.partial(tx.update, grads, tx.init(params))
        updates, state = jax.jit(jax.vmap(update, out_axes=(0, None)))(stacked)
        return updates, state.moments["mu"] if hasattr(state, "moments") else state[0].mu

    assert_close(run(tx), run(optax.lion(0.1)))


@pytest.mark.kernel
@pytest.mark.parametrize(
    "interface, options",
    [("step", {"stats": True}), ("update", {"stats": True}), ("update", {"accumulate": 3})],
)
def test_a_gpus_arrangements_match_lax(interface, options, gpu):
    """Tiny leaves are packed for their norms, and updates of one shape are added together."""
    gpu("NVIDIA H100", 9.0)
    shapes = [(24,)] * 3 + [(3, 43), (), (5184,), (64, 24), (64, 24), (192, 1728), (192, 1728)]
    params = draw(0, {f"leaf{i}": shape for i, shape in enumerate(shapes)}, jnp.bfloat16)
    txs = [of.sgd(0.1, 0.5, implementation=x, **options) for x in ("auto", "lax")]
    step, reference = (stepper(tx, interface) for tx in txs)
    state = txs[1].init(params)
    for grads in gradients(params, 3):
        found = step(grads, state, params)
        params, state = reference(grads, state, params)
        assert_same_step(found, (params, state), 0.125)


@pytest.mark.skipif(not ON_CPU, reason="needs several devices")
def test_leaves_that_jit_shards_need_no_collectives():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    tx, params = of.lion(0.1), draw(0, LARGE)
    split = jax.NamedSharding(mesh, jax.P("x"))
    step = stepper(tx, in_shardings=(split, None, split))
    assert "all-reduce" not in step.lower(params, tx.init(params), params).compile().as_text()


def test_a_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Explicit,))
    tx, params = ours("adamw", moments="bfloat16"), draw(0, LARGE)
    with jax.set_mesh(mesh):
        placed = jax.device_put(params, jax.P("x"))
        found = train(tx, placed, [placed])
    assert_same_step(found, train(tx, params, [params]))
