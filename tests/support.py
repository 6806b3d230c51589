"""What the tests share: sample trees, a training loop and comparisons."""

import contextlib
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_fused as of
from optax_fused._backends.routing import HAS_GPU_KERNEL
from optax_fused._formats import FORMATS
from optax_fused._state.state import PerLeaf

ROOT = Path(__file__).parent.parent
ON_CPU = jax.default_backend() == "cpu"
#: The kernels that run here. Without the GPU interpreter, "pallas" is the TPU kernel too.
KERNELS = ["pallas", "pallas_tpu"] if ON_CPU and HAS_GPU_KERNEL else ["pallas"]
SHAPES = {"bias": (5,), "kernel": (16, 24)}

#: Each of our optimizers, and its namesake in Optax, from a rate and any keywords.
OPTIMIZERS = {
    "adamw": (functools.partial(of.adamw, b2=0.9), functools.partial(optax.adamw, b2=0.9)),
    "lion": (of.lion, optax.lion),
    "sgd": (functools.partial(of.sgd, momentum=0.9), functools.partial(optax.sgd, momentum=0.9)),
    "muon": (
        functools.partial(of.muon, adam_b2=0.9, ns_steps=2, ns_dtype=jnp.float32),
        functools.partial(optax.contrib.muon, adam_b2=0.9, ns_steps=2),
    ),
    "chain": (
        lambda rate, **options: of.chain(optax.adabelief(rate, b2=0.9), **options),
        functools.partial(optax.adabelief, b2=0.9),
    ),
}
#: Each optimizer in its smallest format.
SMALLEST = {
    "adamw": "packed16",
    "lion": "float8",
    "sgd": "float8",
    "muon": "float8",
    "chain": "bfloat16",
}

each_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
each_format = pytest.mark.parametrize("moments", FORMATS)
each_narrow_format = pytest.mark.parametrize("moments", [f for f in FORMATS if f != "float32"])
each_kernel = pytest.mark.parametrize("kernel", KERNELS)
each_interface = pytest.mark.parametrize("interface", ["step", "update"])
each_backend = pytest.mark.parametrize(
    "implementation", ["lax", pytest.param("pallas", marks=pytest.mark.kernel)]
)


def ours(name, rate=0.1, **options):
    return OPTIMIZERS[name][0](rate, **options)


def theirs(name, rate=0.1):
    return OPTIMIZERS[name][1](rate)


def draw(seed, shapes=SHAPES, dtype=jnp.float32, scale=1.0):
    """A dict of normal arrays. `dtype` may be a dict too."""
    rng = np.random.default_rng(seed)
    dtypes = dtype if isinstance(dtype, dict) else dict.fromkeys(shapes, dtype)
    return {
        name: jnp.asarray(np.asarray(scale * rng.normal(size=shape)).astype(dtypes[name]))
        for name, shape in shapes.items()
    }


def draw_like(seed, params, scale=1.0):
    shapes, dtypes = ({n: getattr(x, a) for n, x in params.items()} for a in ("shape", "dtype"))
    return draw(seed, shapes, dtypes, scale)


def gradients(params, steps=3, scale=0.1):
    return [draw_like(100 + step, params, scale) for step in range(steps)]


def through_update(tx, grads, state, params, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


def stepper(tx, interface="step", **jit_options):
    """A jitted `(grads, state, params, **extra) -> (params, state)`."""
    function = {"step": of.step, "update": through_update}[interface]
    return jax.jit(functools.partial(function, tx), **jit_options)


def train(tx, params, grads, interface="step", state=None, step=None, **extra):
    step, state = step or stepper(tx, interface), tx.init(params) if state is None else state
    for one in grads:
        params, state = step(one, state, params, **extra)
    return params, state


def _pairs(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (keys, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        yield jax.tree_util.keystr(keys), np.asarray(a), np.asarray(b)


def _wide(x):
    return x.astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def assert_close(actual, expected, tolerance=2e-6):
    """Finite, and equal to `tolerance` as a share of each leaf's largest value."""
    for name, a, b in _pairs(actual, expected):
        assert np.isfinite(_wide(a)).all() and np.isfinite(_wide(b)).all(), name
        scale = np.abs(_wide(b)).max(initial=0)
        np.testing.assert_allclose(_wide(a), _wide(b), 0, tolerance * scale, err_msg=name)


def assert_same_bits(actual, expected):
    for name, a, b in _pairs(actual, expected):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        assert a.tobytes() == b.tobytes(), f"{name}: {np.sum(a != b)} of {a.size} differ"


def assert_neighbours(name, a, b, move):
    """Each value is the other, or next to it in their dtype, give or take float32's error."""
    info, size = jnp.finfo(a.dtype), np.maximum(np.abs(_wide(a)), np.abs(_wide(b)))
    assert np.isfinite(size).all(), name
    spacing = float(info.eps) * np.maximum(size, max(float(info.tiny), move))
    far = np.abs(_wide(a) - _wide(b)) > spacing + 2e-6 * size.max(initial=0)
    assert not far.any(), f"{name}: {a[far][:5]} against {b[far][:5]}"


def assert_near_words(name, a, b):
    """Packed words are a level or a step apart. A level moves the steps' origin, too."""
    a, b = (x.astype(int) >> 8 * (x.dtype.itemsize - 2) for x in (a, b))
    levels, steps = ([x >> shift & mask for x in (a, b)] for shift, mask in ((6, 511), (0, 63)))
    signed = [np.where(x >> 15, -n, n) for x, n in zip((a, b), steps, strict=True)]
    apart = np.abs(levels[0] - levels[1])
    assert np.all(apart <= 1) and np.all(np.abs(signed[0] - signed[1]) <= 1 + apart), name


def assert_same_step(actual, expected, move=0.0):
    """Two programs agree on a step from one state.

    Their float32 results differ in the last bits, as compilers contract products and sums.
    That tips a narrower value to its other neighbour now and then, and never further; wrong
    random bits or indices would tip a third of them. A parameter that ends up smaller than
    its 16-bit update has that update's spacing, so `move` bounds the updates.
    """
    for name, a, b in _pairs(actual, expected):
        assert (a.dtype, a.shape) == (b.dtype, b.shape), name
        allowed = 1 + a.size // 200
        if a.dtype == np.float32:
            assert_close({name: a}, {name: b})
            continue
        if "['residual']" in name:
            # Its unit is float32's last bit for bfloat16, and an eighth of that for float16.
            # Where the parameter tips, it wraps around.
            assert np.sum(np.abs(_wide(a) - _wide(b)) > 64) <= 1 + a.size // 20, name
            continue
        if ".moments['packed" in name:
            assert_near_words(name, a, b)
            allowed = 1 + a.size // 20 if a.dtype == np.uint32 else allowed
        elif a.dtype.kind in "fV":
            assert_neighbours(
                name, a, b, 0.0 if ".moments" in name and "average" not in name else move
            )
        else:
            allowed = 0
        assert np.sum(a != b) <= allowed, f"{name}: {np.sum(a != b)} of {a.size} differ"


def assert_only_skipped(after, before):
    """The state has counted one more skipped step, and has no other change."""
    assert of.get_stats(after)["skipped"] == of.get_stats(before)["skipped"] + 1
    (new,), (old,) = (np.asarray([*state.counters.values()]) for state in (after, before))
    assert_same_bits(
        (new[1:], after._replace(counters={})), (old[1:], before._replace(counters={}))
    )


def clocks(state):
    """The steps that each leaf has taken, in the order of their names."""
    return (state.count - PerLeaf(*state.per_leaf).sat_out).tolist()


@contextlib.contextmanager
def compilations():
    """A list that gains an entry for each program that is traced to be compiled."""
    seen = []

    def listen(event, _seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def python(*arguments, cwd=ROOT, executable=sys.executable, **environment):
    """Runs Python in a process of its own, and returns what it printed."""
    done = subprocess.run(
        [executable, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
