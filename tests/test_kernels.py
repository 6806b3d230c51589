"""The kernels agree with lax, and lower for hardware that is not here."""

import base64
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental.mosaic.dialects import tpu
from jax.interpreters import mlir
from support import (
    FORMATS,
    HAS_GPU_KERNEL,
    ON_CPU,
    SMALLEST,
    assert_only_skipped,
    assert_same_bits,
    assert_same_step,
    draw,
    draw_like,
    each_format,
    each_interface,
    each_kernel,
    gradients,
    ours,
    stepper,
    train,
)

import optax_fused as of
from examples.benchmarks import gpt
from examples.benchmarks.trees import TREES
from optax_fused._backends.gpu import launches

pytestmark = pytest.mark.kernel

DTYPES = [jnp.float32, jnp.bfloat16, jnp.float16]
EVERYTHING = {
    "amsgrad": True,
    "nesterov": True,
    "cautious_weight_decay": True,
    "clip_norm": 1.0,
    "skip_nonfinite": True,
}
PLATFORMS = ["tpu", "cuda"] if HAS_GPU_KERNEL else ["tpu"]


def compare(kernel, params, options, interface="step", name="adamw", **extra):
    """Takes one step through the kernel and one through lax, from a state in mid-run."""
    reference, tx = (ours(name, **options, implementation=i) for i in ("lax", kernel))
    step, grads = stepper(reference, interface), gradients(params)
    state = reference.init(params)
    for one in grads[:2]:
        params, state = step(one, state, params, **extra)
    expected = step(grads[2], state, params, **extra)
    actual = stepper(tx, interface, donate_argnums=(1, 2))(grads[2], state, params, **extra)
    assert_same_step(actual, expected, move=0.125)


@each_kernel
@each_format
def test_every_format(kernel, moments):
    params = draw(0, {"a": (8, 128), "b": (8, 128), "ragged": (3, 111)}, jnp.bfloat16)
    compare(kernel, params, {"moments": moments})


@each_kernel
@settings(max_examples=8 if ON_CPU else 24)
@given(
    shape=st.lists(st.integers(1, 20), max_size=3).map(tuple),
    dtype=st.sampled_from(DTYPES),
    interface=st.sampled_from(["step", "update"]),
    options=st.fixed_dictionaries(
        {
            "moments": st.sampled_from(list(FORMATS)),
            "param_rounding": st.sampled_from(["stochastic", "nearest", "compensated"]),
        },
        optional={name: st.just(value) for name, value in EVERYTHING.items()},
    ),
)
def test_any_shape_dtype_and_options(kernel, shape, dtype, interface, options):
    compare(kernel, draw(0, {"w": shape}, dtype), options, interface)


@each_kernel
@each_interface
def test_leaves_of_one_launch_read_their_own_rows(kernel, interface):
    params = draw(0, {"a": (128,), "b": (2, 128), "c": (128,), "d": (131,)}, jnp.bfloat16)
    options = EVERYTHING | {
        "moments": "float8",
        "groups": {"slow": {"learning_rate": 0.01, "b1": 0.5}},
        "labels": {"a": "slow", "b": "default", "c": "default", "d": "slow"},
        "mask": {"a": True, "b": False, "c": True, "d": True},
        "weight_decay": 0.5,
    }
    active = {"a": True, "b": True, "c": False, "d": True}
    compare(kernel, params, options, interface, active=active, grad_scale=4.0)


#: The options of a training loop, which every optimizer has.
LOOP = {"clip_norm": 1.0, "skip_nonfinite": True, "ema": 0.5, "stats": True}
NARROW_LOOP = LOOP | {"ema_dtype": jnp.bfloat16, "accumulate_dtype": jnp.bfloat16}


@each_kernel
@pytest.mark.parametrize(
    "name, dtype, interface, options",
    [
        # The third call steps, or it only adds.
        ("adamw", jnp.bfloat16, "step", NARROW_LOOP | {"accumulate": 3}),
        ("lion", jnp.bfloat16, "step", NARROW_LOOP | {"accumulate": 2}),
        ("sgd", jnp.float32, "update", LOOP | {"accumulate": 3}),
        ("sgd", jnp.float16, "update", {"accumulate": 4}),
        ("lion", jnp.float16, "update", {"cautious_weight_decay": True}),
        ("chain", jnp.bfloat16, "step", LOOP),
    ],
)
def test_every_rule_and_the_options_of_a_loop(kernel, name, dtype, interface, options):
    shapes = {"a": (2, 128), "ragged": (131,)} | ({} if ON_CPU else {"large": (3001, 2051)})
    options = options | {"moments": SMALLEST[name]}
    compare(kernel, draw(0, shapes, dtype), options, interface, name, batch_weight=3.0)


@each_kernel
def test_a_skipped_step_keeps_every_bit(kernel):
    tx = of.adamw(0.1, moments="packed16", skip_nonfinite=True, implementation=kernel)
    params, step = draw(0, {"w": (130,)}, jnp.bfloat16), stepper(tx)
    params, state = step(draw_like(1, params), tx.init(params), params)
    for position in 5, 129:
        result, after = step({"w": params["w"].at[position].set(jnp.inf)}, state, params)
        assert_same_bits(result, params)
        assert_only_skipped(after, state)


@pytest.mark.skipif(not (ON_CPU and HAS_GPU_KERNEL), reason="needs the GPU interpreter")
def test_gpu_blocks_that_take_several_tiles(monkeypatch):
    monkeypatch.setattr(launches, "_ENOUGH_BLOCKS", 2)
    params = draw(0, {"a": (5, 1024), "b": (17 * 1024 + 256 + 3,)}, jnp.bfloat16)
    compare("pallas", params, {"moments": "packed16", "clip_norm": 1.0})


@pytest.mark.skipif(not ON_CPU, reason="needs the TPU interpreter")
@pytest.mark.parametrize("shape", [(70001,), (300, 260), (33, 2100), (3, 100, 300)])
def test_tpu_leaves_of_several_ragged_blocks(shape):
    compare("pallas_tpu", draw(0, {"w": shape}, jnp.bfloat16), {"moments": "packed16"})


@pytest.mark.skipif(ON_CPU, reason="too large for an interpreter")
@pytest.mark.parametrize("moments", ["float32", "float8", "packed16"])
def test_real_shapes(moments):
    shapes = sorted({*TREES["gpt2"], *TREES["vit"]})
    params = draw(0, {str(shape): shape for shape in shapes}, jnp.bfloat16)
    compare("pallas", params, {"moments": moments, "clip_norm": 1.0})


def scanned(tx, interface):
    """Steps that take their gradients from a scan's inputs, and give it all their results."""

    def body(carry, grads):
        carry = stepper(tx, interface)(grads, carry[1], carry[0])
        return carry, carry

    return jax.jit(lambda params, grads: jax.lax.scan(body, (params, tx.init(params)), grads))


@pytest.mark.skipif(ON_CPU, reason="is about XLA's fusions on a GPU")
@each_interface
@pytest.mark.parametrize(
    "name, options",
    [
        ("adamw", {}),
        ("adamw", {"moments": "packed16"}),
        ("adamw", {"accumulate": 2}),
        ("muon", {"moments": "float8"}),
    ],
)
def test_a_scan_may_feed_the_kernel_and_collect_its_results(interface, name, options):
    tx = ours(name, **options, implementation="pallas")
    params = draw(0, {"a": (16, 256), "b": (16, 256), "large": (2048, 2048)})
    grads = gradients(params)
    last, each = scanned(tx, interface)(params, jax.tree.map(lambda *xs: jnp.stack(xs), *grads))
    before, step = (params, tx.init(params)), stepper(tx, interface)
    for number, one in enumerate(grads):
        found = jax.tree.map(lambda x, number=number: x[number], each)
        assert_same_step(found, step(one, before[1], before[0]))
        before = found
    assert_same_bits(last, before)


@pytest.mark.skipif(not HAS_GPU_KERNEL, reason="is about the GPU kernel")
def test_barriers_keep_the_kernel_from_a_scans_slices():
    """What the last test needs, as far as it shows without a GPU."""
    params, grads = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((4096,), (3, 4096)))
    traced = scanned(of.adamw(0.1, implementation="pallas"), "step").trace(params, grads)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    (call,) = (number for number, line in enumerate(lines) if "@mosaic_gpu" in line)
    assert all("optimization_barrier" in lines[call + offset] for offset in (-1, 1))


@pytest.mark.skipif(ON_CPU, reason="needs 22 GB on an accelerator")
def test_a_leaf_of_more_than_two_billion_elements():
    tx = of.adamw(
        0.25, weight_decay=0.0, moments="packed16", clip_norm=1e9, implementation="pallas"
    )
    params, grads = (jnp.full((2**16 + 1, 2**15 + 3), x, jnp.bfloat16) for x in (1, 2))
    params, state = stepper(tx, donate_argnums=(1, 2))(grads, tx.init(params), params)
    assert state.grad_norm == pytest.approx(2 * params.size**0.5, rel=1e-4)
    assert params.mean(dtype=jnp.float32) == pytest.approx(0.75, rel=1e-4)
    assert 0.74 < params.min() <= params.max() < 0.76


def lowered_text(tx, params, platform, interface="step"):
    traced = stepper(tx, interface).trace(params, jax.eval_shape(tx.init, params), params)
    return traced.lower(lowering_platforms=(platform,)).as_text()


def kernel_calls(text):
    return text.count("@mosaic_gpu") + text.count("@tpu_custom_call")


@each_format
@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize(
    "interface, dtype, options",
    [
        ("step", jnp.bfloat16, {}),
        ("update", jnp.float16, EVERYTHING),
        ("step", jnp.bfloat16, {"param_rounding": "compensated"}),
    ],
)
def test_lowers(moments, platform, interface, dtype, options):
    tx = of.adamw(0.1, moments=moments, **options, implementation="pallas")
    params = [jax.ShapeDtypeStruct((50257, 768), dtype), jax.ShapeDtypeStruct((), jnp.float32)]
    assert kernel_calls(lowered_text(tx, params, platform, interface)) >= 2


@pytest.mark.parametrize("platform", PLATFORMS)
@pytest.mark.parametrize("name", ["lion", "sgd", "chain"])
def test_every_rule_lowers_with_the_options_of_a_loop(platform, name):
    tx = ours(name, moments=SMALLEST[name], **NARROW_LOOP, accumulate=4, implementation="pallas")
    params = [jax.ShapeDtypeStruct((999, 768), "bfloat16")]
    assert kernel_calls(lowered_text(tx, params, platform, "update" if name == "sgd" else "step"))


@pytest.mark.parametrize("chip", ["TPU v4", "TPU v5 lite", "TPU v5p", "TPU v6 lite", "TPU7x", None])
def test_the_tpu_kernel_has_no_float16_and_no_vectors(chip):
    """No TPU loads float16, and a vector's blocks need to know the chip."""
    tx = of.adamw(0.1, moments="float8", amsgrad=True, implementation="pallas_tpu")
    params = [jax.ShapeDtypeStruct(shape, "float16") for shape in ((4096,), (70001,), (64, 256))]
    device = chip and jax.sharding.AbstractDevice(chip, 1, "tpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)):
        text = lowered_text(tx, params, "tpu")
    calls = [line for line in text.splitlines() if "@tpu_custom_call" in line]
    assert len(calls) == 3
    for call in calls:
        types = re.findall(r"tensor<([\dx]+)x(\w+)>", call.rpartition("} : ")[2])
        assert types and all("x" in shape and dtype != "f16" for shape, dtype in types)
        body = base64.b64decode(re.search(r"body\\22: \\22([\w+/=]+)", call)[1])
        with mlir.make_ir_context() as context:
            tpu.register_dialect(context)
            context.allow_unregistered_dialects = True
            module = str(mlir.ir.Module.parse(body))
        assert "f32" in module and not re.search(r"[x<]f16", module)


@pytest.mark.skipif(not HAS_GPU_KERNEL, reason="needs the GPU kernel")
def test_auto_on_a_gpu(gpu):
    def calls(shape, dtype, interface="step", platform="cuda", leaves=1, **options):
        params = [jax.ShapeDtypeStruct(shape, dtype)] * leaves
        return kernel_calls(lowered_text(of.adamw(0.1, **options), params, platform, interface))

    gpu("NVIDIA H100", 9.0)
    large = 2048, 2048
    assert calls(large, "bfloat16") == calls((256, 256), "float32") == 1
    assert calls((1024,), "float32", leaves=4) == 0
    assert calls((1024,), "float32", "update", leaves=32) == 1
    assert calls(large, "bfloat16", clip_norm=1.0) == 2
    assert calls(large, "float32", stats=True) == 1
    # A cycle's first call, its middle ones and its last.
    assert calls(large, "float32", accumulate=2) == 3
    assert calls(large, "float32") == calls((1000,), "bfloat16") == 0
    assert calls(large, "bfloat16", "update") == 0
    assert calls(large, "bfloat16", platform="cpu") == calls(large, "bfloat16", platform="tpu") == 0

    gpu("NVIDIA A100", 8.0)
    assert calls(large, "bfloat16") == 0
    with pytest.raises(ValueError, match=r"'pallas' cannot run.*Hopper.*A100.*'auto'"):
        calls(large, "bfloat16", implementation="pallas")


@pytest.mark.skipif(not HAS_GPU_KERNEL, reason="needs the GPU kernels")
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_kernels_pass_the_check_for_leaks(gpu, name):
    gpu("NVIDIA H100", 9.0)
    params = [jax.ShapeDtypeStruct((512, 512), "bfloat16")] * 2
    with jax.checking_leaks(), jax.enable_checks(True):
        assert kernel_calls(lowered_text(ours(name, stats=True), params, "cuda"))


@pytest.mark.parametrize("platform", ["cpu", "tpu", "cuda"])
def test_lax_takes_its_form_from_the_target_and_not_from_the_host(gpu, platform):
    params = [jax.ShapeDtypeStruct((512, 384), "bfloat16")]
    for _ in range(2):
        text = lowered_text(of.adamw(0.1, implementation="lax"), params, platform)
        gathers = re.findall(r"stablehlo.gather.*-> tensor<512x384", text)
        assert bool(gathers) == (platform == "cuda")
        gpu("NVIDIA H100", 9.0)


@pytest.mark.skipif(not ON_CPU, reason="the model asks for cuDNN on a GPU")
@each_format
def test_a_whole_lax_train_step_lowers_for_tpu(moments):
    tx = of.adamw(0.1, moments=moments, **EVERYTHING)
    params = jax.eval_shape(functools.partial(gpt.init, jax.random.key(0), 256, 64, 1, 8))

    def train_step(params, tokens):
        return train(tx, params, [jax.grad(gpt.loss)(params, tokens)])

    traced = jax.jit(train_step).trace(params, np.zeros((2, 9), np.int32))
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "dot_general" in text and not kernel_calls(text)


@pytest.mark.skipif(HAS_GPU_KERNEL, reason="for a jax without the GPU kernel")
def test_an_old_jax_refuses_the_gpu_kernel():
    with pytest.raises(ValueError, match=r"needs jax 0\.11\.2"):
        lowered_text(of.adamw(0.1, implementation="pallas"), draw(0), "cuda")
