"""Finds, for each leaf of a new optimizer, its moments in a saved one."""

import collections
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from optax_fused._common import paths
from optax_fused._common.owners import Shape
from optax_fused._common.paths import Path
from optax_fused._interop.history import PIPELINE_FIELDS, History
from optax_fused._interop.saved import Flat, Saved, is_true
from optax_fused._interop.writing import Source
from optax_fused._pipeline.program import AVERAGE, GRAD_SUM
from optax_fused._state.state import ROWS, rows_key


def mismatch(path: Path, what: str, found: Any, wanted: Any, partial: bool = False) -> NoReturn:
    remedy = (
        "An array cannot change its rank. To start a leaf afresh, convert once without it."
        if partial
        else "Pass the parameters that state was made for and a tx with the same rules, or pass "
        "partial=True if the tree has changed."
    )
    raise ValueError(
        f"At {paths.show(path)}, state has {found} and tx needs {wanted}, for {what}. {remedy}"
    )


def cannot_carry(path: Path, reason: str) -> NoReturn:
    raise ValueError(
        f"The state at {paths.show(path)} cannot be carried over, as {reason}. To start its "
        "transformation afresh, put that one's init for the new parameters in its place in state."
    )


def check_resized(path: Path, old: Shape, new: Shape, params: Flat) -> None:
    """Only a parameter's axes can be resized, and not GaLore's rank or L-BFGS's memory."""
    if old == new:
        return
    owner = paths.nearest(path, params)
    shapes = [np.shape(x) for x in (params.values() if owner is None else [params[owner]])]
    lengths = {n for shape in shapes for n in shape}
    leading = len(new) - max(map(len, shapes), default=0)
    for axis, (before, now) in enumerate(zip(old, new, strict=True)):
        if before != now and (axis < leading or now not in lengths):
            cannot_carry(path, f"it goes from {old} to {new} along an axis that is no parameter's")


def check_paired(what: str, found: int, wanted: int) -> None:
    """States of one kind are paired in order, which tells nothing if one has come or gone."""
    if found and wanted and found != wanted:
        raise ValueError(
            f"state has {found} and tx has {wanted} of {what}, and nothing tells which continues "
            "which. Put a new member's fresh state where tx has that member, as in "
            "convert_state((member.init(params), state), ...), and leave out a dropped one's."
        )


def _parts(history: History) -> dict[str, History]:
    """What can move on its own: the slots, under their rule's name, and each other field."""
    slots = {name: x for name, x in history.fields.items() if name not in PIPELINE_FIELDS}
    parts = {history.rule_name: slots} if history.rule_name else {}
    parts |= {name: {name: x} for name, x in history.fields.items() if name in PIPELINE_FIELDS}
    return {name: history._replace(fields=fields) for name, fields in parts.items()}


def _check_dropped(part: str, path: Path, source: Source, is_kept: bool, partial: bool) -> None:
    counters = source.saved.counters
    if part not in PIPELINE_FIELDS and not partial:
        mismatch(path, part, source.history.shape, "no moments")
    if part == AVERAGE and not partial:
        raise ValueError(
            f"state has an average of {paths.show(path)}, and tx keeps none. "
            "Give tx an ema=, or pass partial=True to drop it."
        )
    if part == GRAD_SUM and counters and is_true(counters.calls > 0) and (is_kept or not partial):
        raise ValueError(
            f"state holds {counters.calls} micro-batches, and tx does not accumulate. "
            "Give tx an accumulate=, or convert right after a step."
        )


def _check_rows(sources: Sequence[Saved], targets: Sequence[Saved]) -> None:
    wanted = {name: np.shape(x) for target in targets for name, x in target.extras.items()}
    for saved in sources:
        for path, own_id in paths.ids(saved.leaves).items():
            name = f"{ROWS}/{rows_key(own_id)}"
            if name in saved.extras and (shape := np.shape(saved.extras[name])) != wanted.get(name):
                mismatch(path, "normalize_rows", shape, wanted.get(name, "nothing"))


def match_leaves(
    sources: Sequence[Saved], targets: Sequence[Saved], params: Flat, partial: bool
) -> list[dict[Path, list[Source]]]:
    """For each target, the parts of each leaf: the n-th of a kind for the n-th."""
    queues = collections.defaultdict(list)
    for saved in sources:
        for path, history in saved.leaves.items():
            for part, own in _parts(history).items():
                queues[part, path].append(Source(saved, own))
    wanted = collections.Counter(
        (part, path) for x in targets for path, fresh in x.leaves.items() for part in _parts(fresh)
    )
    for (part, path), queue in queues.items():
        check_paired(f"{part} at {paths.show(path)}", len(queue), wanted[part, path])
    was_averaged = any(part == AVERAGE for part, _ in queues)

    matched: list[dict[Path, list[Source]]] = [{} for _ in targets]
    for target, found in zip(targets, matched, strict=True):
        for path, fresh in target.leaves.items():
            for part in _parts(fresh):
                if queues[part, path]:
                    found.setdefault(path, []).append(queues[part, path].pop(0))
                    shape = found[path][-1].history.shape
                    if len(shape) != len(fresh.shape) or (shape != fresh.shape and not partial):
                        mismatch(path, part, shape, fresh.shape, partial)
                    check_resized(path, shape, fresh.shape, params)
                elif not partial and (
                    part == fresh.rule_name or (part == AVERAGE and was_averaged)
                ):
                    mismatch(path, part, "no moments", fresh.shape)
    if not partial:
        _check_rows(sources, targets)
    kept = {path for target in targets for path in target.leaves}
    for (part, path), queue in queues.items():
        for source in queue:
            _check_dropped(part, path, source, path in kept, partial)
    return matched
