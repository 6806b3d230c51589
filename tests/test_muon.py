"""Muon gives Optax's numbers, its variants those of their papers, and bad input stays contained."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers as Numbers
from support import (
    HAS_GPU_KERNEL,
    ON_CPU,
    assert_close,
    assert_same_bits,
    assert_same_step,
    compilations,
    draw,
    gradients,
    stepper,
    train,
)

import optax_fused as of
from optax_fused._backends import products
from optax_fused._rules import newton_schulz

#: With b2 = 0.999, Optax's own bias correction is off by 1e-5.
muon = functools.partial(of.muon, adam_b2=0.9, ns_dtype=jnp.float32)
optax_muon = functools.partial(optax.contrib.muon, adam_b2=0.9)

PARAMS = draw(0, {"bias": (5,), "wide": (8, 20), "twin": (8, 20), "tall": (20, 8)})
STACKS = draw(0, {"layers": (3, 8, 12), "heads": (8, 2, 4), "back": (4, 4), "scale": (3, 8)})
NUMBERS = {
    "layers": Numbers(-1, 1),
    "heads": Numbers(range(1, 3), 0),
    "back": Numbers(1, 0),
    "scale": None,
}
TABLE = ((3.0, -3.2, 1.2), (1.5, -0.5, 0.0))


def test_it_has_optaxs_arguments():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(m.muon).parameters.values()]
        for m in (of, optax.contrib)
    )
    assert ours[: len(theirs)] == theirs


@pytest.mark.parametrize(
    "interface, params, options",
    [
        ("step", PARAMS, {}),
        (
            "update",
            PARAMS,
            {
                "ns_coeffs": "dion",
                "weight_decay": 0.5,
                "weight_decay_mask": lambda tree: jax.tree.map(lambda x: x.shape[1] > 8, tree),
                "adam_weight_decay": 0.2,
                "adam_learning_rate": optax.linear_schedule(0.2, 0.0, 5),
                "preconditioning": "spectral",
                "eps": 0.1,
            },
        ),
        (
            "step",
            STACKS,
            {"muon_weight_dimension_numbers": NUMBERS, "preconditioning": "aol", "adaptive": True},
        ),
        (
            "update",
            STACKS,
            {
                "muon_weight_dimension_numbers": lambda _: NUMBERS,
                "preconditioning": "schatten",
                "ns_coeffs": TABLE,
                "consistent_rms": 0.2,
                "nesterov": False,
                "beta": 0.5,
                "mu_dtype": jnp.bfloat16,
                "adam_b1": 0.5,
            },
        ),
        ("step", {"z": PARAMS["wide"] + 1j * PARAMS["twin"]}, {"ns_steps": 3, "adaptive": True}),
    ],
)
def test_matches_optax(interface, params, options):
    grads = [jax.tree.map(lambda p, i=i: jnp.sin(p * i) / 9, params) for i in (2, 3, 4)]
    ours, theirs = (
        train(make(0.1, **options), params, grads, interface) for make in (muon, optax_muon)
    )
    assert_close(ours[0], theirs[0], 1e-5)


def test_states_convert_from_and_to_optax():
    rate, grads = optax.linear_schedule(0.1, 0.0, 9), gradients(PARAMS, 2)
    ours, theirs = muon(rate), optax_muon(rate)
    steps = {tx: stepper(tx) for tx in (ours, theirs)}
    for old, new in (theirs, ours), (ours, theirs):
        params, state = train(old, PARAMS, grads, step=steps[old])
        converted = of.convert_state(state, new, params)
        expected = train(old, params, grads, state=state, step=steps[old])[0]
        assert_close(train(new, params, grads, state=converted, step=steps[new])[0], expected, 1e-5)
    other = of.convert_state(theirs.init(PARAMS), of.adamw(0.1), PARAMS, partial=True)
    assert other.moments.keys() == {"mu", "nu"}
    with pytest.raises(ValueError, match=r"At w, state has no moments.*for muon"):
        of.convert_state(of.lion(0.1).init({"w": PARAMS["wide"]}), ours, {"w": PARAMS["wide"]})


@pytest.mark.parametrize("name", ["bias", "wide"])
def test_a_state_converts_where_one_rule_has_no_leaves(name):
    params = {name: PARAMS[name]}
    state = train(optax_muon(0.1), params, [params])[1]
    converted = of.convert_state(state, muon(0.1), params)
    assert converted.count == 1
    share = 0.1 if name == "bias" else 0.05
    assert_close(of.get_moments(converted)[0], {name: share * params[name]})


def exact(x, steps):
    """The iteration on the singular values, in float64."""
    u, s, v = np.linalg.svd(np.asarray(x, np.float64), full_matrices=False)
    s = s / np.linalg.norm(s, axis=-1, keepdims=True)
    for a, b, c in steps:
        s = a * s + b * s**3 + c * s**5
    return (u * s[..., None, :]) @ v


def first_direction(grad, **options):
    """For matrices with no more outputs than inputs, whose update has no further scale."""
    tx = of.muon(1.0, muon_weight_dimension_numbers=Numbers(-2, -1), **options)
    return -np.asarray(train(tx, jnp.zeros(grad.shape), [jnp.asarray(grad, jnp.float32)])[0])


@pytest.mark.optimized
@pytest.mark.parametrize(
    "dtype, coefficients, preconditioning, error",
    [
        ("float32", "standard", "frobenius", 1e-4),
        ("float32", "polar_express", "spectral", 1e-5),
        ("float16", "polar_express", "frobenius", 0.01),
        ("bfloat16", "polar_express", "frobenius", 0.05),
    ],
)
def test_rounding_errors_do_not_grow_over_many_steps(dtype, coefficients, preconditioning, error):
    grad = draw(0, {"w": (128, 48)})["w"]
    options = {"ns_coeffs": coefficients, "ns_dtype": dtype, "preconditioning": preconditioning}
    expected = exact(grad, newton_schulz.schedule(coefficients, 24))
    assert_close(first_direction(grad, ns_steps=24, **options), expected, error)


def test_polar_express_is_its_papers_algorithm():
    rows = newton_schulz._POLAR_EXPRESS
    # Each polynomial maps what the last has left to an interval about 1, from [0.001, 1] on.
    low, high = 1e-3, 1.0
    for a, b, c in rows[:-1]:
        x = np.linspace(low, high, 100_001)
        values = a * x + b * x**3 + c * x**5
        low, high = values.min(), values.max()
        assert low == pytest.approx(2 - high, abs=1e-6)
    assert low > 1 - 1e-6

    grad = np.asarray(PARAMS["tall"], np.float64)
    safe = [(a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in rows[:-1]] + [rows[-1]] * 3
    for steps in 3, 10:
        x = grad.T / (np.linalg.norm(grad) * 1.01)
        for a, b, c in safe[:steps]:
            x = a * x + (b * x @ x.T + c * x @ x.T @ x @ x.T) @ x
        found = first_direction(grad, ns_coeffs="polar_express", ns_steps=steps, ns_dtype="float32")
        assert_close(found, x.T, 1e-4)


@pytest.mark.parametrize("numbers", [Numbers(1, 2), Numbers(2, 1)])
def test_normalize_rows_is_normuon(numbers):
    params = {"w": STACKS["layers"]}
    options = {"muon_weight_dimension_numbers": numbers, "beta2": 0.8}
    plain, tx = muon(1.0, **options), muon(1.0, normalize_rows=True, **options)
    updates = {one: jax.jit(one.update) for one in (plain, tx)}
    states, second = {one: one.init(params) for one in updates}, 0
    for grads in gradients(params):
        (muons, states[plain]), (found, states[tx]) = (
            update(grads, states[one], params) for one, update in updates.items()
        )
        x = np.asarray(muons["w"], np.float64)
        second = 0.8 * second + 0.2 * np.mean(x**2, numbers.reduction_axis, keepdims=True)
        scaled = x / np.sqrt(second)
        norms = [np.linalg.norm(y, axis=(1, 2), keepdims=True) for y in (x, scaled)]
        assert_close(found["w"], scaled * norms[0] / norms[1], 1e-5)

    state = states[tx]
    assert_same_bits(of.convert_state(state, tx, params), state)
    assert_same_bits(updates[tx](grads, state, params, skip=True)[1].extras, state.extras)
    assert_same_bits(optax.tree_map_params(tx, lambda x: x, state), state)
    with pytest.raises(ValueError, match=r"At w.*normalize_rows"):
        of.convert_state(state, plain, params)


def bad_gradients():
    rng = np.random.default_rng(0)
    noise = rng.normal(size=(160, 48))
    blocks = [np.outer(np.arange(160) < n, np.arange(48) < n) for n in (1, 3, 7, 160)]
    spectrum = np.linalg.qr(noise)[0] / np.arange(1, 49)
    lopsided = noise * 10.0 ** -np.arange(48)
    shapes = [noise, spectrum, lopsided, np.outer(noise[:, 0], noise[0]), *blocks]
    sizes = [x * scale for x in (noise, blocks[-1]) for scale in (0, 1e-36, 1e-24, 1e25, 8e37)]
    return np.stack(shapes + sizes)


@pytest.mark.parametrize(
    "dtype, coefficients, steps, preconditioning, slack",
    [
        ("float32", "standard", 5, "frobenius", 1e-4),
        ("float16", "standard", 5, "frobenius", 0.01),
        ("float16", "standard", 12, "aol", 0.01),
        ("float16", "polar_express", 5, "spectral", 0.01),
        ("float16", TABLE, 5, "frobenius", 0.01),
        ("float16", (1.5, -0.5, 1e-3), 3, "frobenius", 0.01),
        ("float16", "dion", 5, "schatten", 0.01),
        ("bfloat16", "polar_express", 4, "frobenius", 0.01),
        ("bfloat16", "standard", 1, "spectral", 0.01),
    ],
)
def test_any_gradient_stays_within_the_bound(dtype, coefficients, steps, preconditioning, slack):
    """`slack` is for the rounding of the last step alone."""
    options = {"ns_coeffs": coefficients, "ns_steps": steps, "preconditioning": preconditioning}
    found = first_direction(bad_gradients(), ns_dtype=dtype, eps=1e-30, **options)
    bound = np.linspace(0, 1, 100_001)
    for a, b, c in newton_schulz.schedule(coefficients, steps):
        bound = a * bound + b * bound**3 + c * bound**5
    assert np.isfinite(found).all()
    assert np.linalg.norm(found, 2, axis=(1, 2)).max() <= bound.max() * (1 + slack)
    # The direction does not depend on the gradient's size.
    assert not found[8].any()
    assert np.linalg.norm(found[11] - found[0]) < 0.05 * np.linalg.norm(found[0])


@pytest.mark.parametrize("dtype, error", [("float16", 0.01), ("bfloat16", 0.04)])
def test_16_bits_are_near_the_exact_iteration(dtype, error):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(n, 128)))[0] for n in (512, 128))
    grad = u / np.arange(1, 129) @ v
    expected = exact(grad, [newton_schulz.STANDARD] * 5)
    for found in (
        first_direction(grad, ns_dtype=dtype),
        first_direction(grad.T, ns_dtype=dtype).T / 2,
    ):
        assert np.linalg.norm(found - expected) < error * np.linalg.norm(expected)


def test_aol_lifts_rows_that_are_tiny_beside_the_others():
    grad = np.asarray(PARAMS["tall"]) * np.where(np.arange(8) < 4, 1e4, 1e-3)
    found, expected = (
        first_direction(grad, preconditioning="aol", ns_dtype=d) for d in ("f2", "f4")
    )
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("options", [{}, {"moments": "float8", "clip_norm": 1.0, "adaptive": True}])
def test_a_nan_harms_its_own_matrix_alone(options):
    params = draw(0, {"a": (2, 8, 12), "b": (2, 8, 12)})
    tx = of.muon(0.1, muon_weight_dimension_numbers=Numbers(1, 2), normalize_rows=True, **options)
    result, _ = train(tx, params, [params | {"a": params["a"].at[0, 1, 2].set(np.nan)}, params])
    assert np.isnan(result["a"][0]).all()
    assert np.isfinite(result["a"][1]).all() and np.isfinite(result["b"]).all()


@pytest.mark.parametrize("platform, dtype", [("cuda", "f16"), ("tpu", "bf16"), ("cpu", "f32")])
def test_each_platform_has_its_dtype(platform, dtype):
    tx, params = of.muon(0.1, implementation="lax"), {"w": PARAMS["wide"]}
    traced = stepper(tx).trace(params, tx.init(params), params)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert all(f"x{dtype}>, tensor<" in line for line in products)
    # Two products read the oblong matrix: in each of the Gram form's two runs, or in a loop.
    assert sum("8x20" in line for line in products) == (4 if platform == "cuda" else 2)


def test_batches_keep_within_their_bound(monkeypatch):
    params = draw(0, {"a": (8, 12), "b": (8, 12), "c": (8, 12), "stack": (6, 8, 12)})
    make = functools.partial(muon, 0.1, muon_weight_dimension_numbers=Numbers(-2, -1))
    expected = train(make(), params, [params])[0]
    monkeypatch.setattr(products, "MOST_ELEMENTS", 2 * products.temporaries(8, 12))
    tx = make(ns_coeffs=[newton_schulz.STANDARD] * 5, ns_steps=6, adam_moments="bfloat16")
    jax.clear_caches()
    lowered = stepper(tx).lower(params, tx.init(params), params)
    products_ = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    # A batch of one matrix has no axis for it.
    assert {line.split("-> tensor<")[1][:2] for line in products_} == {"2x", "8x"}
    assert_close(lowered.compile()(params, tx.init(params), params)[0], expected)


def test_the_adam_group_and_live_hyperparameters(capsys):
    labels = {"bias": "default", "wide": "default", "twin": "adam", "tall": "default"}
    tx = muon(1.0, labels=labels, consistent_rms=1.0, groups={"adam": {"b1": 0.7}})
    state = of.set_hyperparams(tx.init(PARAMS), learning_rate=0.1, eps=0.01, consistent_rms=0.3)
    step, grads = stepper(tx), gradients(PARAMS, 2)
    step(grads[0], state, PARAMS)
    state = of.set_hyperparams(of.set_hyperparams(state, beta=0.5), "adam", b2=0.8)
    with compilations() as compiled:
        result = train(tx, PARAMS, grads, state=state, step=step)[0]
    assert not compiled
    numbers = {"bias": None, "wide": Numbers(), "twin": None, "tall": Numbers()}
    options = {"beta": 0.5, "eps": 0.01, "adam_b1": 0.7, "adam_b2": 0.8, "consistent_rms": 0.3}
    theirs = optax.contrib.muon(0.1, muon_weight_dimension_numbers=numbers, **options)
    assert_close(result, train(theirs, PARAMS, grads)[0], 1e-5)

    of.describe(of.muon(0.1, moments="float8", adam_moments="packed16", labels=labels), PARAMS)
    rows = [line.replace(", ", ",").split() for line in capsys.readouterr().out.splitlines()[1:5]]
    adam, own = ["adamw", "adam", "packed16"], ["muon", "default", "float8"]
    assert [row[2:5] for row in rows] == [adam, own, adam, own]


def test_derivatives_are_those_of_the_float32_iteration():
    params, grads = {"w": PARAMS["wide"]}, {"w": PARAMS["twin"]}

    def hypergradient(tx):
        loss = lambda grads: jnp.sum(jnp.sin(of.step(tx, grads, tx.init(params), params)[0]["w"]))  # noqa: E731
        return jax.jit(jax.grad(loss))(grads)

    expected = hypergradient(optax_muon(0.1))
    assert_close(hypergradient(muon(0.1)), expected, 1e-4)
    assert_close(hypergradient(muon(0.1, ns_dtype=jnp.float16)), expected, 1e-3)
    grads = {"w": jnp.zeros_like(params["w"])}
    at_zero = (make(0.1, preconditioning="aol", ns_steps=1) for make in (muon, optax_muon))
    assert_close(*map(hypergradient, at_zero), 1e-4)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"muon_weight_dimension_numbers": Numbers()}, r"at bias, which does not fit its shape"),
        *(
            ({"muon_weight_dimension_numbers": dict.fromkeys(PARAMS) | {"wide": x}}, "at wide")
            for x in (Numbers(0, 2), Numbers(0, -2), Numbers((), 1), "rows")
        ),
        ({"muon_weight_dimension_numbers": {"wide": Numbers()}}, "no entry for the parameter bias"),
        ({"groups": {"slow": {}}, "labels": "slow"}, "bias is no matrix.*'slow'"),
        ({"groups": {"adam": {"rule": "lion"}}}, "another name"),
        ({"ns_coeffs": "fast"}, "ns_coeffs is 'fast'"),
        ({"ns_coeffs": (1.0, 2.0)}, r"ns_coeffs has the shape \(2,\)"),
        ({"ns_coeffs": (1.0, 0.0, 0.0)}, "size of b"),
        ({"ns_coeffs": "dion", "ns_steps": 3}, "Raise ns_steps"),
        ({"ns_steps": 2.5}, "ns_steps is 2.5"),
        ({"ns_dtype": jnp.int8}, "ns_dtype"),
        ({"preconditioning": "none"}, "preconditioning"),
        ({"moments": "packed16"}, "cannot store the state of muon"),
    ],
)
def test_errors(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        of.muon(0.1, **options).init(PARAMS)


def test_inject_hyperparams_must_leave_the_steps_static():
    tx = optax.inject_hyperparams(of.muon)(0.1)
    with pytest.raises(TypeError, match="static_args='ns_steps'"):
        train(tx, PARAMS, [PARAMS])
    tx = optax.inject_hyperparams(of.muon, static_args="ns_steps")(0.1, adam_b2=0.9, ns_dtype="f4")
    assert_close(train(tx, PARAMS, [PARAMS])[0], train(optax_muon(0.1), PARAMS, [PARAMS])[0], 1e-5)


needs_kernel = pytest.mark.skipif(not HAS_GPU_KERNEL, reason="needs the GPU kernel")


@needs_kernel
@pytest.mark.kernel
@pytest.mark.optimized
@pytest.mark.parametrize("dtype, tall", [(jnp.float16, False), (jnp.bfloat16, True)])
def test_the_product_kernel_matches_its_reference(dtype, tall):
    kernel, reference = products.KernelProducts(interpret=ON_CPU), products.LaxProducts()
    shape = (2, 512, 768) if ON_CPU else (40, 1280, 2304)
    x = draw(0, {"x": shape}, dtype, 0.03)["x"]
    x = x.mT if tall else x
    gram = kernel.gram(x, tall)
    wide, step = gram.astype(jnp.float32), float(jnp.finfo(dtype).eps)
    assert_close(gram, reference.gram(x.astype(jnp.float32), tall), step)
    square = reference.gram(gram, False)
    expected = reference.grow(wide, square.astype(jnp.float32), -0.3)
    assert_close(kernel.grow(gram, square, -0.3), expected, step)


@needs_kernel
@pytest.mark.kernel
@pytest.mark.optimized
def test_the_product_kernel_runs_in_the_standard_forms_loop():
    x = draw(0, {"x": (1, 256, 256)}, jnp.bfloat16, newton_schulz.GAIN / 256)["x"]
    steps = newton_schulz.schedule("polar_express", 2)
    found, expected = (
        newton_schulz.iterate(x, steps, own)
        for own in (products.KernelProducts(interpret=ON_CPU), products.LaxProducts())
    )
    assert_close(found, expected, 2 * float(jnp.finfo(x.dtype).eps))


@needs_kernel
@pytest.mark.kernel
@pytest.mark.optimized
@pytest.mark.parametrize(
    "interface, shape, options",
    [
        ("step", (40, 272), {"moments": "bfloat16", "clip_norm": 1.0, "stats": True, "ema": 0.5}),
        ("update", (300, 33), {"moments": "float8", "weight_decay": 0.5}),
    ],
)
def test_the_kernels_match_lax(interface, shape, options):
    """The first shape's stack is written by the kernel, and the second's by XLA."""
    params = draw(0, dict.fromkeys("abc", shape))
    make = functools.partial(of.muon, 0.1, ns_steps=2, ns_dtype=jnp.float16, **options)
    active, grads = {"a": True, "b": False, "c": True}, gradients(params, 1)
    found, expected = (
        train(make(implementation=name), params, grads, interface, active=active)
        for name in ("pallas", "lax")
    )
    assert_same_bits(found[0]["b"], params["b"])
    slots = [{n: x for n, x in s.moments.items() if "mu" in n} for _, s in (found, expected)]
    assert_same_step(*slots)
    for name in "ac":
        moves = [np.asarray(result[name] - params[name]) for result, _ in (found, expected)]
        assert np.linalg.norm(moves[0] - moves[1]) < 0.005 * np.linalg.norm(moves[1])
