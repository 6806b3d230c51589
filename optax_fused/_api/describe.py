"""`describe`: what an optimizer will do, without running it."""

import math
from typing import Any

import jax
import optax

from optax_fused._engine import plan
from optax_fused._engine.optimizer import Observer, Optimizer, observed_by
from optax_fused._rule.adam import Leaf
from optax_fused._state import paths
from optax_fused._state.init import is_trainable
from optax_fused._state.options import DEFAULT
from optax_fused._state.state import AdamState, stored


def _bytes(tree: Any) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 2**20:,.1f} MiB)"


class _Inventory(Observer):
    """Plans a step of each of our optimizers, as `init` reaches it."""

    def __init__(self) -> None:
        self.rows: dict[paths.Path, tuple[str, ...]] = {}
        self.elements = self.moved = 0
        self.found = False

    def on_init(self, optimizer: Optimizer, params: Any, state: AdamState) -> None:
        options, arrays = optimizer.options, stored(state)
        grads = paths.rebuild(params, lambda path, leaf: leaf if path in arrays else None)
        entries, leaves = plan.make(options, grads, state, params, in_place=True)
        surveyed = (
            options.skip_nonfinite
            or "clip_norm" in options.groups[DEFAULT].hyperparams
            or any(entry.rule.format.needs_peak for entry in entries.values())
        )
        self.found = True
        for (path, entry), leaf in zip(entries.items(), leaves, strict=True):
            self.rows[path] = _row(entry, leaf)
            self.elements += leaf.grad.size
            self.moved += (1 + surveyed) * _bytes(leaf.grad) + 2 * _bytes((leaf.param, leaf.stored))


def _row(entry: plan.Entry, leaf: Leaf) -> tuple[str, ...]:
    rule, route = entry.rule, entry.route
    return (
        f"{leaf.grad.dtype}{list(leaf.grad.shape)}",
        entry.group,
        rule.format.name + "+amsgrad" * rule.format.amsgrad,
        rule.rounding or "-",
        "pallas" if route.kernel else f"lax ({route.reason})",
    )


def describe(tx: optax.GradientTransformation, params: Any) -> None:
    """Prints each leaf's group, format and backend, and the bytes held and moved.

    It describes `step`, for gradients of the parameters' dtypes. `params` may be abstract.
    """
    arrays = paths.rebuild(
        params, lambda _, x: x if hasattr(x, "dtype") or is_trainable(x) else None
    )
    inventory = _Inventory()
    with observed_by(inventory):
        # A new function, so that JAX cannot answer from its cache.
        state = jax.eval_shape(lambda params: tx.init(params), arrays)
    if not inventory.found:
        raise ValueError("tx holds no optimizer of optax_fused. Pass one, or a chain with one.")

    absent = ("-", "-", "-", "-", "none (not updated by optax_fused)")
    rows: list[tuple[str, ...]] = [("leaf", "type", "group", "moments", "rounding", "backend")]
    for path, leaf in paths.flatten(arrays).items():
        if not paths.is_hole(leaf):
            rows.append((paths.show(path), *inventory.rows.get(path, absent)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    each = max(inventory.elements, 1)
    print(f"\nparameters: {inventory.elements:,} in {len(inventory.rows):,} leaves")
    print(f"state: {_size(_bytes(state))}, {_bytes(state) / each:.2f} a parameter")
    print(f"moved a step: {_size(inventory.moved)}, {inventory.moved / each:.2f} a parameter")
