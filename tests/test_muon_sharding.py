"""On a mesh, each matrix is orthogonalised on one device."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Numbers
from support import assert_close, draw, gradients, stepper, train

import optax_fused as of

pytestmark = pytest.mark.skipif(jax.device_count() != 8, reason="needs 8 devices")

PARAMS = draw(0, {**{f"w{i}": (16, 48) for i in range(8)}, "stack": (16, 32, 8)})
GRADS = gradients(PARAMS, 1)
TX = of.muon(0.1, muon_weight_dimension_numbers=Numbers(-2, -1), clip_norm=1.0, ns_steps=3)


def product_flops(text):
    """Of the matrix products in a compiled program, for one device."""
    shapes = {
        name: [*map(int, sizes.split(","))]
        for name, sizes in re.findall(r"(%\S+) = \w+\[([\d,]+)\]", text)
    }
    found = re.findall(r"(%\S+) = \S+ dot\((%[^,]+),.*?lhs_contracting_dims=\{(\d)\}", text)
    return sum(2 * np.prod(shapes[out]) * shapes[left][int(axis)] for out, left, axis in found)


@functools.cache
def on_one_device():
    compiled = stepper(TX).lower(GRADS[0], TX.init(PARAMS), PARAMS).compile()
    return compiled(GRADS[0], TX.init(PARAMS), PARAMS)[0], product_flops(compiled.as_text())


def collectives_between_products(text):
    """The collectives that sit in a loop, or both depend on a product and lead to one."""
    inner, entry = (
        re.findall(r"(%\S+) = .*? ([\w-]+)\((.*)", part) for part in text.split("\nENTRY")
    )
    holders = {m[1] for m in re.finditer(r"^(%\S+) \(.*?^\}", text, re.S | re.M) if " dot(" in m[0]}
    reads = {name: set(re.findall(r"%[\w.-]+", rest)) for name, _, rest in entry}
    dots = {name for name, op, _ in entry if op == "dot" or reads[name] & holders}
    after, before = set(dots), set(dots)
    for name in reads:
        after |= {name} if reads[name] & after else set()
    for name in reversed(reads):
        before |= reads[name] if name in before else set()
    assert dots
    between = inner + [line for line in entry if line[0] in after & before]
    return [op for _, op, _ in between if re.match("all-|coll|reduce-s", op)]


@pytest.mark.parametrize(
    "kind, matrix, stack",
    [
        ("Auto", P("x"), P(None, "x")),
        ("Auto", P(), P()),
        ("Explicit", P(None, "x"), P("x")),
        ("Explicit", P(), P()),
    ],
)
def test_each_device_does_an_eighth(kind, matrix, stack):
    mesh = jax.make_mesh((8,), ("x",), (AxisType[kind],))
    where = {name: NamedSharding(mesh, stack if name == "stack" else matrix) for name in PARAMS}
    params, grads = (jax.device_put(tree, where) for tree in (PARAMS, GRADS[0]))
    compiled = stepper(TX).lower(grads, TX.init(params), params).compile()
    (expected, flops), text = on_one_device(), compiled.as_text()
    result = compiled(grads, TX.init(params), params)[0]
    assert_close(result, expected, 1e-5)
    assert all(x.sharding.is_equivalent_to(where[name], x.ndim) for name, x in result.items())
    assert product_flops(text) * 8 == flops > 0
    assert not collectives_between_products(text)
    # Shards are exchanged, and never gathered.
    assert ("all-gather" in text) == (matrix == P())


def test_few_matrices_of_several_axes_on_a_mesh_of_both_kinds():
    mesh = jax.make_mesh((4, 2), ("x", "y"), (AxisType.Explicit, AxisType.Auto))
    params = draw(0, {"heads": (8, 4, 6), "experts": (3, 8, 4), "bias": (8,)})
    numbers = {"heads": Numbers(0, (1, 2)), "experts": Numbers(1, 2), "bias": None}
    specs = {"heads": P("y", "x"), "experts": P(None, "x", "y"), "bias": P("x")}
    tx = of.muon(0.1, muon_weight_dimension_numbers=numbers, normalize_rows=True, ns_steps=2)
    placed = jax.device_put(params, {name: NamedSharding(mesh, x) for name, x in specs.items()})
    with jax.set_mesh(mesh):
        found = train(tx, placed, [placed] * 2)[0]
    assert_close(found, train(tx, params, [params] * 2)[0], 1e-5)


def test_data_parallelism_within_shard_map():
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))
    step = jax.shard_map(functools.partial(of.step, TX), mesh=mesh, in_specs=P(), out_specs=P())
    compiled = jax.jit(step).lower(GRADS[0], TX.init(PARAMS), PARAMS).compile()
    expected, flops = on_one_device()
    assert_close(compiled(GRADS[0], TX.init(PARAMS), PARAMS)[0], expected, 1e-5)
    assert product_flops(compiled.as_text()) * 8 == flops


def test_shard_map_may_split_a_stack_but_no_matrix():
    mesh = jax.make_mesh((8,), ("x",), (AxisType.Auto,))

    def one_step(params):
        return of.step(TX, params, TX.init(params), params)[0]

    sharded = jax.jit(jax.shard_map(one_step, mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    stack = {"stack": PARAMS["stack"]}
    assert_close(sharded(stack), jax.jit(one_step)(stack), 1e-5)
    with pytest.raises(ValueError, match=r"w is one shard.*Step outside"):
        sharded({"w": jnp.ones((16, 4))})


@pytest.mark.parametrize("grid", [(8,), (8, 1), (4, 2)])
def test_an_ensemble_along_an_explicit_axis(grid):
    def one_step(w):
        return of.step(TX, w, TX.init(w), w)[0]

    with jax.set_mesh(
        jax.make_mesh(grid, ("x", "y")[: len(grid)], (AxisType.Explicit,) * len(grid))
    ):
        found = jax.jit(jax.vmap(one_step))(jax.device_put(PARAMS["stack"], P("x")))
    assert_close(found, jax.jit(jax.vmap(one_step))(PARAMS["stack"]), 1e-5)
