"""Matches the parts of a saved state with those of a new one, one to one."""

import collections
import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from optax_fused._common import paths
from optax_fused._common.checks import with_standard_promotion
from optax_fused._common.paths import Path
from optax_fused._interop import saved as reading
from optax_fused._interop import set_values, writing
from optax_fused._interop.history import History
from optax_fused._interop.notes import notes_of
from optax_fused._interop.saved import Flat, Saved, is_true, names_only
from optax_fused._interop.writing import Source
from optax_fused._rules import RULES
from optax_fused._sharding.placement import place_like
from optax_fused._state.state import FusedState, find_states

_PARTIAL = "or pass partial=True if the tree has changed"


def _all_states(tree: Any, prefix: Path = ()) -> dict[Path, FusedState]:
    """Our states, those among the members of a chain included."""
    found: dict[Path, FusedState] = {}
    for path, state in find_states(tree).items():
        where = (*prefix, *paths.canonical(path))
        found |= {where: state} | _all_states(state.members, (*where, "members"))
    return found


def _rule_name(history: History) -> str | None:
    rule = history.kind[0]
    return rule and rule.name  # type: ignore[return-value]


def _match_leaves(
    sources: Sequence[Saved], targets: Sequence[Saved], partial: bool
) -> list[dict[Path, Source]]:
    """For each target, the source of each leaf: the n-th of its rule for the n-th."""
    queues = collections.defaultdict(list)
    for saved in sources:
        for path, history in saved.leaves.items():
            queues[_rule_name(history), path].append(Source(saved, history))

    def refuse(path: Path, rule: str | None, found: Any, wanted: Any) -> None:
        raise ValueError(
            f"At {paths.show(path)}, state has {found} and tx needs {wanted}, for the rule {rule}. "
            f"Pass the parameters that state was made for and a tx with the same rules, {_PARTIAL}."
        )

    matched: list[dict[Path, Source]] = []
    for target in targets:
        matched.append({})
        for path, fresh in target.leaves.items():
            rule = _rule_name(fresh)
            if queues[rule, path]:
                source = matched[-1][path] = queues[rule, path].pop(0)
                shape = source.history.shape
                if len(shape) != len(fresh.shape) or (shape != fresh.shape and not partial):
                    refuse(path, rule, shape, fresh.shape)
                writing.check_nothing_is_lost(path, source, fresh.fields.keys(), partial)
            elif rule and not partial:
                refuse(path, rule, "no moments", fresh.shape)
    kept = {path for target in targets for path in target.leaves}
    for (rule, path), queue in queues.items():
        for source in queue:
            if rule and not partial:
                refuse(path, rule, source.history.shape, "no moments")
            if path in kept or not partial:
                writing.check_nothing_is_lost(path, source, (), partial)
    return matched


def _nearest(where: Path, candidates: Iterable[tuple[Path, Any]]) -> Any:
    """The value of the candidate that shares the most of its path with `where`."""

    def shared(path: Path) -> tuple[int, int]:
        forms = (path, where), (names_only(path), names_only(where))
        exact, by_name = (
            len([*itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*form, strict=False))])
            for form in forms
        )
        return by_name, exact

    return max(candidates, key=lambda candidate: shared(candidate[0]), default=((), None))[1]


def _sources_of(target: Saved, leaves: Iterable[Source], sources: Sequence[Saved]) -> list[Saved]:
    """The optimizers that its leaves come from, or with no slots, its namesake."""
    found = list(dict.fromkeys(source.saved for source in leaves))
    if found or target.counters is None or any(map(_rule_name, target.leaves.values())):
        return found
    return [
        saved
        for saved in sources
        if saved.counters is not None
        and not any(map(_rule_name, saved.leaves.values()))
        and names_only(saved.where) == names_only(target.where)
    ][:1]


def _one_count(own: Sequence[Saved]) -> Any:
    counts = [saved.count for saved in own if saved.count is not None]
    if any(is_true(count != counts[0]) for count in counts[1:]):
        raise ValueError(
            f"tx would join optimizers that are at the steps {', '.join(map(str, counts))}, under "
            "one count. Keep them apart, as they are in state."
        )
    return counts[0] if counts else None


def _match_others(old: Flat, new: Flat, params: Collection[Path], partial: bool) -> Flat:
    """Moves to the result the arrays of `old` that have a place in `new`: wrappers' states."""

    def label(path: Path) -> tuple[Path, Path | None]:
        owner = paths.owner(path, params)
        return names_only(path[: len(path) - len(owner or ())]), owner

    queues = collections.defaultdict(list)
    for path in sorted(old, key=paths.sort_key):
        queues[label(path)].append(path)
    result = {}
    for path in sorted(new, key=paths.sort_key):
        if queue := queues[label(path)]:
            found, wanted = np.shape(old[queue[0]]), np.shape(new[path])
            if found == wanted or (partial and len(found) == len(wanted)):
                result[path] = writing.overlap(old.pop(queue.pop(0)), new[path])
    if partial:
        # What a dropped parameter has left in a tree that the new state still has.
        trees = {names for names, owner in map(label, new) if owner is not None}
        for path in [p for p in old if paths.owner(p, params) is None]:
            if any(names_only(path[:n]) in trees for n in range(len(path))):
                del old[path]
    return result


def _schedule_counts(flat: Flat) -> list[Path]:
    """Optax keeps a schedule's count apart, in a node that has nothing else."""
    sizes = collections.Counter(path[:n] for path in flat for n in range(len(path)))
    return [path for path in flat if path[-1:] == ("count",) and sizes[path[:-1]] == 1]


@with_standard_promotion
def convert(state: Any, tx: Any, params: Any, partial: bool) -> Any:
    fresh = tx.init(params)
    ours, order = _all_states(fresh), reading.flatten(params)
    notes = notes_of(tx, params, ours)
    targets, new = reading.split(fresh, order, RULES.values())
    names = {_rule_name(history) for target in targets for history in target.leaves.values()}
    strangers = {
        names_only(w) for w in reading.optax_nodes(fresh) if w not in {t.where for t in targets}
    }
    rules = [rule for rule in RULES.values() if rule.name in names]
    sources, old = reading.split(state, order, rules, strangers)
    if rules and not any(map(_rule_name, (h for saved in sources for h in saved.leaves.values()))):
        wanted = ", ".join(rule.name for rule in rules)
        raise ValueError(
            f"state, a {type(state).__name__}, holds no moments of {wanted}. "
            "Pass that optimizer's state, or what a checkpoint of it restores to."
        )

    matched = _match_leaves(sources, targets, partial)
    known = [(saved.where, saved.count) for saved in sources if saved.count is not None]
    known += [(path, x) for path, x in old.items() if path[-1:] == ("count",)]
    spare_counts = _schedule_counts(old)
    values = _match_others(old, new, order, partial)
    counts, carried = [], set()
    for target, leaves in zip(targets, matched, strict=True):
        own = _sources_of(target, leaves.values(), sources)
        if (count := _one_count(own)) is None:
            count = _nearest(own[0].where if own else target.where, known)
        count = np.int32(0) if count is None else count
        if target.where in ours:
            part = writing.write_ours(ours[target.where], notes[target.where], leaves, own, count)
            carried |= set(own)
        else:
            for key in (key for saved in own for key in set_values.set_keys(saved)):
                set_values.refuse(key, "an Optax state has no place for it")
            part = writing.write_optax(target, leaves, count) if own else {}
        values |= {(*target.where, *path): x for path, x in part.items()}
        counts.append((target.where, count))

    for saved in sources:
        for key in set_values.set_keys(saved) if saved not in carried and not partial else ():
            set_values.refuse(key, "tx has no optimizer to take it")
    for path in _schedule_counts(new):
        if path not in values and (count := _nearest(path, counts or known)) is not None:
            values[path] = count
    # Our schedules follow the optimizer's own count.
    for path in spare_counts:
        if path in old and counts and not is_true(old[path] != _nearest(path, counts)):
            del old[path]
    # `optax.inject_hyperparams` also keeps those of our arguments that Optax lacks.
    for path in [path for path in old if path[-2:-1] == ("hyperparams",)]:
        if path[-1] == "seed" or (path[-1] == "learning_rate_scale" and is_true(old[path] == 1)):
            del old[path]
    if old:
        raise ValueError(
            f"The state of tx has no place for {', '.join(map(paths.show, [*old][:8]))}. Give tx "
            "the same wrappers, or pass only the part to keep, such as a TrainState's opt_state."
        )
    return paths.rebuild(
        fresh,
        lambda path, like: (
            place_like(values[key], like) if (key := paths.canonical(path)) in values else like
        ),
    )
