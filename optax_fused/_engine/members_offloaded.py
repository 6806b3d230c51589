"""Streams the offloaded state of a chain's members through the device.

Members take whole trees. So their update is traced once, and its program is then run a leaf at
a time. A member that joins all of its leaves, as in a norm of its state, still fetches them all.
"""

import collections
from collections.abc import Callable, Mapping
from typing import Any

import jax

from optax_fused._common import paths
from optax_fused._common.paths import Path
from optax_fused._common.unstable import Recording
from optax_fused._sharding import host


def stream(
    run: Callable[[Any], tuple[Any, Any]],
    settle: Callable[[Mapping[Path, Any], Mapping[Path, Any]], dict[Path, Any]],
    state: Any,
    owners: Mapping[Path, Path],
) -> tuple[Any, Any]:
    """The updates and the new state.

    Args:
      run: From a state on the device to those two.
      settle: From some new arrays and their old ones to what is stored.
      state: The members' state.
      owners: The parameter that each of its arrays belongs to.
    """
    old = paths.leaves(state)
    order, fetched = list(old), host.fetch([*old.values()])
    trees: list[Any] = []

    def flat(*arrays: Any) -> list[Any]:
        updates, new = run(paths.rebuild(state, dict(zip(order, arrays, strict=True)).get))
        trees.append(jax.tree.structure(updates))
        return [*map(paths.leaves(new).get, order), *jax.tree.leaves(updates)]

    recording = Recording(flat, *fetched)
    by_owner: dict[Any, dict[Any, Any]] = collections.defaultdict(dict)
    for number, (path, x) in enumerate(old.items()):
        if host.holds(x):
            by_owner[owners.get(path)][number] = x

    def run_part(_: list[int], leaves: list[dict[Any, Any]]) -> tuple[list[dict[Any, Any]], None]:
        present = {number: x for leaf in leaves for number, x in leaf.items()}
        found = recording.run_further([recording.outputs[n] for n in present], present)
        names = [order[number] for number in present]
        new = settle(*(dict(zip(names, x, strict=True)) for x in (found, present.values())))
        return [{number: new[order[number]] for number in leaf} for leaf in leaves], None

    written, _ = host.stream(run_part, list(by_owner.values()))
    new = {order[int(number)]: x for leaf in written.values() for number, x in leaf.items()}
    found = recording.run_further(None, {})
    new |= settle({p: x for p, x in zip(order, found, strict=False) if p not in new}, old)
    return trees[0].unflatten(found[len(order) :]), paths.rebuild(state, lambda p, _: new[p])
