"""Builds a new state from a saved one, and raises for what would be lost on the way."""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from optax_fused._common import paths
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.owners import places
from optax_fused._common.paths import Path
from optax_fused._interop import saved as reading
from optax_fused._interop import set_values, writing
from optax_fused._interop.matching import match_leaves
from optax_fused._interop.notes import notes_of
from optax_fused._interop.others import check_unpooled, match_others
from optax_fused._interop.saved import Flat, Saved, is_true, names_only
from optax_fused._rules import RULES
from optax_fused._sharding.placement import place_like
from optax_fused._state.state import FusedState, find_states

_NO_EFFECT = {"learning_rate_scale": 1, "weight_decay": 0}


def _all_states(tree: Any, prefix: Path = ()) -> dict[Path, FusedState]:
    """Our states, those among the members of a chain included."""
    found: dict[Path, FusedState] = {}
    for path, state in find_states(tree).items():
        where = (*prefix, *paths.canonical(path))
        found |= {where: state} | _all_states(state.members, (*where, "members"))
    return found


def _nearest(where: Path, candidates: Iterable[tuple[Path, Any]]) -> Any:
    """The value of the candidate that shares the most of its path with `where`."""

    def shared(path: Path) -> tuple[int, int]:
        return paths.shared(names_only(path), names_only(where)), paths.shared(path, where)

    return max(candidates, key=lambda candidate: shared(candidate[0]), default=((), None))[1]


def _sources_of(
    sources: Sequence[Saved], targets: Sequence[Saved], matched: Sequence[Any]
) -> list[list[Saved]]:
    """For each target, the optimizers that it continues."""
    found = [
        {source.saved: None for parts in leaves.values() for source in parts} for leaves in matched
    ]
    for target, own in zip(targets, found, strict=True):
        if target.counters is None or target.has_slots:
            continue
        # With no slots, it continues its namesake, or else what its members come from.
        namesakes = (
            saved
            for saved in sources
            if saved.counters is not None
            and not saved.has_slots
            and names_only(saved.where) == names_only(target.where)
        )
        own |= dict.fromkeys(itertools.islice(namesakes, 0 if own else 1))
        for member, theirs in zip(targets, found, strict=True):
            if member.counters is None and member.is_inside(target):
                own |= {saved: None for saved in theirs if saved.counters is not None}
    # A chain that is gone hands its settings on to what its members have become.
    taken = {saved for own in found for saved in own}
    for target, own in zip(targets, found, strict=True):
        if target.counters is not None:
            own |= {c: None for c in sources if c not in taken and any(s.is_inside(c) for s in own)}
    return [list(own) for own in found]


def _one_count(own: Sequence[Saved]) -> Any:
    counts = [saved.count for saved in own if saved.count is not None]
    if any(is_true(count != counts[0]) for count in counts[1:]):
        raise ValueError(
            f"tx would join optimizers that are at the steps {', '.join(map(str, counts))}, under "
            "one count. Keep them apart, as they are in state."
        )
    return counts[0] if counts else None


def _schedule_counts(flat: Flat) -> list[Path]:
    """Optax keeps a schedule's count apart, in a node that has nothing else."""
    sizes = collections.Counter(path[:n] for path in flat for n in range(len(path)))
    return [path for path in flat if path[-1:] == ("count",) and sizes[path[:-1]] == 1]


def _leafless(flat: Flat) -> list[Path]:
    """What is left of the Optax state of a rule that has no leaves: its count and constants."""
    children = reading.children_of(flat)
    bare = [{"count", *rule.optax_constants} for rule in RULES.values() if rule.optax_constants]
    return [path for path in flat if children[path[:-1]] in bare]


@with_standard_promotion
def convert(state: Any, tx: Any, params: Any, partial: bool) -> Any:
    fresh = tx.init(params)
    ours, order = _all_states(fresh), reading.flatten(params)
    notes = notes_of(tx, params, ours)
    targets, new = reading.split(fresh, order, RULES.values())
    names = {history.rule_name for target in targets for history in target.leaves.values()}
    old_types, new_types = reading.optax_nodes(state), reading.optax_nodes(fresh)
    strangers = {names_only(w) for w in new_types if w not in {t.where for t in targets}}
    rules = [rule for rule in RULES.values() if rule.name in names]
    sources, old = reading.split(state, order, RULES.values() if partial else rules, strangers)
    if rules and not any(saved.has_slots for saved in sources):
        wanted = ", ".join(rule.name for rule in rules)
        raise ValueError(
            f"state, a {type(state).__name__}, holds no moments of {wanted}. "
            "Pass that optimizer's state, or what a checkpoint of it restores to."
        )

    matched = match_leaves(sources, targets, order, partial)
    known = [(saved.where, saved.count) for saved in sources if saved.count is not None]
    known += [(path, x) for path, x in old.items() if path[-1:] == ("count",)]
    spare_counts = _schedule_counts(old)
    owned = places(fresh, {path: np.shape(x) for path, x in paths.leaves(params).items()})
    trees = {paths.canonical(path): paths.canonical(place.tree) for path, place in owned.items()}

    old_fields = reading.fields_of(state)

    def fits(a: Path, b: Path, fields: set[str]) -> bool:
        # Adam and AdaBelief have the same fields.
        differ = a in old_types and b in new_types and old_types[a] is not new_types[b]
        return fields <= old_fields[a] and not differ

    values = match_others(old, new, trees, order, fits, partial)
    counts, carried = [], set()
    continued = _sources_of(sources, targets, matched)
    for target, leaves, own in zip(targets, matched, continued, strict=True):
        if (count := _one_count(own)) is None:
            count = _nearest(own[0].where if own else target.where, known)
        count = np.int32(0) if count is None else count
        if target.where in ours:
            part = writing.write_ours(ours[target.where], notes[target.where], leaves, own, count)
            carried |= set(own)
        else:
            part = writing.write_optax(target, leaves, count) if own else {}
        values |= {(*target.where, *path): x for path, x in part.items()}
        counts.append((target.where, count))

    lives_on = {saved for own in continued for saved in own}
    for saved in sources:
        if saved not in carried and (saved in lives_on or not partial):
            for key in set_values.set_keys(saved):
                set_values.refuse(key, "no optimizer of ours in tx takes its place")
    # `optax.MultiSteps` reads its schedule at `gradient_step`.
    for path in (*_schedule_counts(new), *(p for p in new if p[-1:] == ("gradient_step",))):
        if path not in values and (count := _nearest(path, counts or known)) is not None:
            values[path] = count
    # Our schedules follow the optimizer's own count.
    for path in spare_counts:
        if path in old and counts and not is_true(old[path] != _nearest(path, counts)):
            del old[path]
    # `optax.inject_hyperparams` also keeps those of our arguments that Optax lacks.
    for path in [path for path in old if path[-2:-1] == ("hyperparams",)]:
        if path[-1] == "seed" or is_true(old[path] == _NO_EFFECT.get(path[-1], np.nan)):
            del old[path]
    for path in _leafless(old):
        del old[path]
    if old:
        raise ValueError(
            f"The state of tx has no place for {', '.join(map(paths.show, [*old][:8]))}. Give tx "
            "the same rules and wrappers, or pass only the part to keep, such as a wrapper's "
            "inner_state or a TrainState's opt_state."
        )
    if partial:
        check_unpooled(tx.init, params, fresh, values)
    return paths.rebuild(
        fresh,
        lambda path, like: (
            place_like(values[key], like) if (key := paths.canonical(path)) in values else like
        ),
    )
