"""A rule's matrix products on one device: by the Hopper kernel, or by lax, its reference."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._backends import kernels, routing
from optax_fused._backends.gpu.launches import PRODUCT_TILE
from optax_fused._rules.base import MatrixRule
from optax_fused._rules.newton_schulz import matmul, with_identity

#: The elements of temporaries that a batch of matrices may need on one device.
MOST_ELEMENTS = 3 * 2**28
#: Below it, the identity divided by a weight could take a product past float16's range.
_LEAST_WEIGHT = 2.0**-9


def temporaries(rows: int, columns: int) -> int:
    """The elements that one matrix needs: itself, its successor, and three of its products."""
    return 2 * rows * columns + 3 * min(rows, columns) ** 2


class LaxProducts:
    cost = 1.0

    def gram(self, x: Array, tall: bool) -> Array:
        return x.mT.conj() @ x if tall else x @ x.mT.conj()

    def grow(self, a: Array, b: Array, weight: Any) -> Array:
        if a.dtype == jnp.float16 and abs(weight) >= _LEAST_WEIGHT:
            # XLA would add in a pass of its own. Rounding the diagonal makes the factors commute
            # less well, so the transposition matters: two calls give `h' R h`, and not `R h h`.
            return a.mT @ with_identity(b, 1 / weight) * weight
        total = matmul(a, b) * weight
        return (total + a.astype(total.dtype)).astype(a.dtype)


class KernelProducts:
    cost = 0.6

    def __init__(self, interpret: bool = False) -> None:
        # Pallas is slow to import.
        from optax_fused._backends.gpu.symmetric import product

        processors = routing.processors_for_products(interpret)
        self._product = functools.partial(product, processors=processors, interpret=interpret)

    def gram(self, x: Array, tall: bool) -> Array:
        return self._product(x, x, np.array([0, 1], np.float32), tall=tall)

    def grow(self, a: Array, b: Array, weight: Any) -> Array:
        return self._product(a, b, jnp.array([1, weight], np.float32), tall=False)


@dataclasses.dataclass(frozen=True)
class _ForRule(kernels.Backends):
    rule: MatrixRule

    def on(self, kernel: str | None, **options: Any) -> Callable[[Array], Array]:
        def by_kernel(x: Array) -> Array:
            # Rows and columns of zeros stay so, and change no other.
            padded = jnp.pad(x, [(0, 0), *((0, -n % PRODUCT_TILE) for n in x.shape[1:])])
            return self.rule.transform(padded, KernelProducts(**options))[*map(slice, x.shape)]

        if kernel == "cuda":
            return by_kernel
        return lambda x: self.rule.transform(x, LaxProducts())


def run(rule: MatrixRule, implementation: str, x: Array, guards: Array) -> Array:
    """The rule's transform of each matrix, for as many at a time as the bound allows."""
    count, rows, columns = x.shape
    most = max(MOST_ELEMENTS // temporaries(rows, columns), 1)
    size = next(n for n in range(min(count, most), 0, -1) if count % n == 0)
    backends = _ForRule(implementation, rule)
    by_lax = routing.reason_for_lax_products(implementation, min(rows, columns), x.dtype)

    def part(x: Array, guards: Array) -> Array:
        x = rule.precondition(x, guards)
        return backends.on(None)(x) if by_lax else kernels.call(backends, x)  # type: ignore[no-any-return]

    if size == count:
        return part(x, guards)
    parts = x.reshape(-1, size, rows, columns), guards.reshape(-1, size)
    return lax.map(lambda own: part(*own), parts).reshape(x.shape)  # type: ignore[no-any-return]
