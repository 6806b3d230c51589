"""`describe`: what an optimizer will do, without running it."""

import math
from typing import Any

import jax
import optax

from optax_fused._backends import routing
from optax_fused._common import paths
from optax_fused._common.checks import is_trainable, widened
from optax_fused._engine import matrix_batch, passes
from optax_fused._engine.plan import LeafPlan
from optax_fused._interop.notes import init_notes
from optax_fused._rules.base import MatrixRule
from optax_fused._state.setup import Setup


def _size(count: int) -> str:
    return f"{count:,} bytes ({count / 2**20:,.1f} MiB)"


def _row(setup: Setup, leaf: LeafPlan) -> tuple[str, ...]:
    group = leaf.group
    start = f"{leaf.param_dtype}{list(leaf.shape)}", "-" if group.frozen else group.rule.name
    if group.frozen:
        return *start, group.name, "-", "-", "none (frozen)"
    extra = [f"+{slot.name}" for slot in group.rule.slots if slot.kind == "maximum"]
    moments = str(setup.member_dtype or (group.format.name if group.format.slots else "-"))
    reason = passes.reason_for_lax(setup, leaf, passes.step_program(setup, leaf, in_place=True))
    backend = f"lax ({reason})" if reason and not matrix_batch.is_fused(setup, leaf) else "pallas"
    if isinstance(group.rule, MatrixRule) and leaf.matrices:
        count, *sides = leaf.matrices.stacked
        dtype = group.rule.matrix_dtype(routing.local_platform(), leaf.dtype)
        reason = routing.reason_for_lax_products(setup.implementation, min(sides), dtype)
        backend += f"; {count} of {sides} in {dtype} by {f'lax ({reason})' if reason else 'pallas'}"
    return (
        *start,
        group.name,
        "".join([moments, *extra]),
        passes.rounding_of(setup, leaf) or "-",
        backend,
    )


def _moved(setup: Setup, leaves: list[LeafPlan]) -> int:
    """The bytes that a step reads and writes, apart from matrix products and other states."""
    reads, moved = 1 + any(passes.gradient_stats(setup, leaves)), 0
    for leaf in leaves:
        fields = setup.leaf_fields(leaf.group, leaf.path, leaf.grad_dtype).values()
        each = (reads + 2) * leaf.grad_dtype.itemsize + 2 * sum(d.itemsize for d in fields)
        moved += each * math.prod(leaf.shape)
    return moved


def describe(tx: optax.GradientTransformation, params: Any) -> None:
    """Prints each leaf's rule, group, format and backend, and the bytes held and moved.

    It describes `step`, for gradients of the parameters' dtypes. `params` may be abstract.
    """
    arrays = paths.rebuild(
        params, lambda _, x: x if hasattr(x, "dtype") or is_trainable(x) else None
    )
    if not (notes := init_notes(tx, arrays)):
        raise ValueError("tx holds no optimizer of optax_fused. Pass one, or a chain with one.")

    found: dict[paths.Path, tuple[str, ...]] = {}
    sizes: dict[paths.Path, int] = {}
    moved = 0
    for note in notes:
        tree = routing.Tree.of(math.prod(x.shape) for x in note.trained.values())
        plans = [
            LeafPlan(
                path,
                0,
                0,
                x.group,
                x.shape,
                x.dtype,
                x.dtype,
                widened(x.dtype),
                x.layout,
                tree,
                matrices=x.matrices,
            )
            for path, x in note.leaves.items()
        ]
        found |= {leaf.path: _row(note.setup, leaf) for leaf in plans}
        sizes |= {path: math.prod(x.shape) for path, x in note.trained.items()}
        moved += _moved(note.setup, [leaf for leaf in plans if not leaf.group.frozen])

    absent = ("-", "-", "-", "-", "-", "none (not updated by optax_fused)")
    rows: list[tuple[str, ...]] = [
        ("leaf", "type", "rule", "group", "moments", "rounding", "backend")
    ]
    for path, leaf in paths.flatten(arrays).items():
        if not paths.is_hole(leaf):
            rows.append((paths.show(path), *found.get(path, absent)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    state = jax.tree.leaves(jax.eval_shape(tx.init, arrays))
    held, each = sum(x.size * x.dtype.itemsize for x in state), max(sum(sizes.values()), 1)
    print(f"\nparameters: {sum(sizes.values()):,} in {len(sizes):,} leaves")
    print(f"state: {_size(held)}, {held / each:.2f} a parameter")
    print(f"moved a step: {_size(moved)}, {moved / each:.2f} a parameter")
