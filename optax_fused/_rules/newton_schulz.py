"""The Newton-Schulz iteration, which takes every singular value of a matrix towards 1.

A step with coefficients `(a, b, c)` is `X <- h(R) X`, for `R = X X'` and `h(R) = a + bR + cR**2`.
The *Gram form* (Dao-AILab, Gram Newton-Schulz, 2026) takes a *run* of steps on the small matrix
alone, by `R <- h(R) R h(R)`, and then applies all their `h` to `X` at once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Coefficients = tuple[float, float, float]

STANDARD = (3.4445, -4.7750, 2.0315)
#: Ahn and others (2025), as in Optax.
_DION = (
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
)
#: Amsel and others (2025), Algorithm 1. The last row repeats.
_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
#: A matrix of norm 1 is stored this many times larger. That keeps `R` clear of float16's
#: subnormal numbers, and its square in range.
GAIN = 4.0
#: The most that the first run, and a later one, may magnify a small singular value. Rounding
#: leaves `R` with negative eigenvalues, which grow by the square of that.
_FIRST_GROWTH, _LATER_GROWTH = 17, 45


def _polar_express(steps: int) -> Iterator[Coefficients]:
    """The paper divides the input, and that of every row but the last, by 1.01 for safety."""
    for step in range(steps):
        row = min(step, len(_POLAR_EXPRESS) - 1)
        a, b, c = _POLAR_EXPRESS[row]
        safety = 1.01 ** ((step == 0) + (row < len(_POLAR_EXPRESS) - 1))
        yield a / safety, b / safety**3, c / safety**5


def schedule(given: Any, steps: int) -> tuple[Coefficients, ...]:
    """Each step's coefficients. As in Optax, a table has its own number of steps."""
    wanted = "Pass 'standard', 'dion', 'polar_express', three numbers, or a row of three a step."
    presets = {"standard": STANDARD, "dion": _DION, "polar_express": [*_polar_express(steps)]}
    try:
        table = np.array(presets[given] if isinstance(given, str) else given, np.float64)
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"ns_coeffs is {given!r}, which is no known value. {wanted}") from None
    if table.shape == (3,):
        table = np.tile(table, (steps, 1))
    if table.shape[1:] != (3,) or not table.size:
        raise ValueError(f"ns_coeffs has the shape {table.shape}. {wanted}")
    sizes = np.abs(table)
    if not (np.isfinite(table).all() and sizes[:, 0].all() and (sizes <= 16 * sizes[:, 1:2]).all()):
        raise ValueError(
            f"ns_coeffs is {given!r}. Pass finite (a, b, c), in which a is not zero, and neither "
            "a nor c is over 16 times the size of b."
        )
    if len(table) > steps:
        raise ValueError(
            f"ns_coeffs has {len(table)} steps, but ns_steps is {steps}. Raise ns_steps."
        )
    return tuple(map(tuple, table.tolist()))


class Products(Protocol):
    """Batched products with symmetric results, which are stored like their input."""

    #: Their time, as a share of a general product's.
    cost: float

    def gram(self, x: Array, tall: bool) -> Array:
        """`x x'`, or `x' x` if `tall`."""

    def grow(self, a: Array, b: Array, weight: Any) -> Array:
        """`a + weight * a b`, for `a` and `b` that commute. In float16, `weight` is a float."""


def matmul(a: Array, b: Array) -> Array:
    """The product, in float32 or wider."""
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def with_identity(x: Array, factor: float) -> Array:
    diagonal = np.arange(x.shape[1])
    return x.at[:, diagonal, diagonal].add(factor, unique_indices=True, mode="promise_in_bounds")


def _runs(steps: Sequence[Coefficients]) -> Iterator[list[Coefficients]]:
    run: list[Coefficients] = []
    limit = _FIRST_GROWTH
    for step in steps:
        if run and (len(run) == 3 or abs(math.prod(a for a, _, _ in (*run, step))) > limit):
            yield run
            run, limit = [], _LATER_GROWTH
        run.append(step)
    yield run


def _take_run(x: Array, run: Sequence[Coefficients], products: Products) -> Array:
    """Every product here has the form of `grow`, so constant factors are carried alongside.

    `r` holds `scale * R`, and `z` is such that `h(R) = a * (1 + weight * z)`.
    """
    tall = x.shape[1] > x.shape[2]
    r, scale, factors = products.gram(x, tall), GAIN**2, []
    for a, b, c in run[:-1]:
        z, weight = products.grow(r, r, c / b / scale), b / a / scale
        r, scale = products.grow(products.grow(r, z, weight), z, weight), scale / a**2
        factors.append((z, weight))

    a, b, c = run[-1]
    weight, gain = b / a / scale, math.prod(a for a, _, _ in run)
    q = products.grow(r, r, c / b / scale)
    q = with_identity(q, 1 / weight)
    for z, own_weight in factors:
        q = products.grow(q, z, own_weight)
    return (x @ q if tall else q.mT @ x) * (gain * weight)


def _take_steps(x: Array, steps: Sequence[Coefficients], products: Products) -> Array:
    """The standard form, which adds `x` to its product.

    It is a loop so that each `x` is stored. Otherwise XLA redoes the chain of sums for every
    reader, and copies that round differently drift apart by a factor of `a` in each step.
    """
    tall, wide = x.shape[1] > x.shape[2], jnp.promote_types(x.dtype, jnp.float32)

    def step(x: Array, factors: Array) -> tuple[Array, None]:
        gain, weight, inner_weight = factors
        r = products.gram(x, tall)
        q = products.grow(r, r, inner_weight)
        moved = (matmul(x, q) if tall else matmul(q, x)) * weight
        return (gain * (moved + x.astype(wide))).astype(x.dtype), None

    factors = [(a, b / a / GAIN**2, c / b / GAIN**2) for a, b, c in steps]
    return lax.scan(step, x, jnp.array(factors, wide))[0]


def iterate(x: Array, steps: Sequence[Coefficients], products: Products) -> Array:
    """Maps a batch of matrices to their orthogonal factors, both stored `GAIN` times larger."""
    # A run holds the identity on a diagonal, which spares a pass. In bfloat16 that is too coarse
    # and the Gram form diverges, and float32 is to give Optax's numbers.
    if x.dtype != jnp.float16:
        return _take_steps(x, steps, products)
    # Within a run, a step costs three more small products, and saves two large ones.
    short, long = sorted(x.shape[1:])
    saves = 3 * products.cost * short < (products.cost + 1) * long
    for run in _runs(steps) if saves else ([step] for step in steps):
        x = _take_run(x, run, products)
    return x
