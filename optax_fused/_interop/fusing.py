"""Steps in place through a chain or a wrapper, where our optimizer comes last in it.

`tx.update` is traced once. If the updates that come out are the very values that our
optimizer produced, and nothing else reads them, that part of the program is replaced by one
that writes the parameters. The rest of it runs as it was traced.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from optax_fused._common import paths
from optax_fused._common.checks import is_traced
from optax_fused._common.paths import Path
from optax_fused._common.unstable import Recording
from optax_fused._engine.optimizer import UpdateNote, compiled_advance
from optax_fused._pipeline.program import PARAM, UPDATE


@dataclasses.dataclass(frozen=True)
class _Name:
    """Stands for one of the recording's values in a tree."""

    name: int

    def is_(self, other: Any) -> bool:
        return isinstance(other, _Name) and other.name == self.name


class Updated(NamedTuple):
    updates: Any
    state: Any
    #: As `tx.update` left them: a transformation may edit the containers that it is given.
    params: Any
    #: The new value of each parameter that has been stepped already.
    stepped: dict[Path, Array]
    #: Those of them that our optimizer stepped in its own pass.
    in_place: Collection[Path] = ()


class _Call(NamedTuple):
    """One call of our `update`, with names in place of its arrays."""

    note: UpdateNote
    arguments: Any
    results: Any
    idle: list[_Name]

    @property
    def produced(self) -> set[int]:
        """A result that is one of the arguments was only passed through."""
        results, arguments = map(jax.tree.leaves, (self.results, self.arguments))
        return {x.name for x in set(results) - set(arguments)}


class TracedUpdate:
    """`tx.update(grads, state, params, **extra)`, traced and not yet run."""

    def __init__(self, tx: Any, grads: Any, state: Any, params: Any, extra: Mapping[str, Any]):
        leaves = paths.flatten(params).items()
        arrays = {path: x for path, x in leaves if isinstance(x, jax.Array | np.ndarray)}
        found: list[Any] = []

        def update(*values: Array) -> list[Array]:
            own = paths.rebuild(params, dict(zip(arrays, values, strict=True)).get)
            copies = jax.tree.map(lambda x: x, (grads, state))
            flat, tree = jax.tree.flatten((*tx.update(*copies, own, **extra), own))
            found.extend((tree, [None if is_traced(x) else x for x in flat]))
            return [x for x in flat if is_traced(x)]

        self._recording = Recording(update, *arrays.values())
        tree, constants = found
        names = map(_Name, self._recording.outputs)
        self._outputs = tree.unflatten([next(names) if x is None else x for x in constants])
        self.notes = [note for note in self._recording.notes() if isinstance(note, UpdateNote)]

    def _calls(self) -> list[_Call]:
        return [
            _Call(note, *note.values.unflatten([*map(_Name, names)]))
            for note, names in self._recording.outer_notes()
            if isinstance(note, UpdateNote) and note.plan is not None and names
        ]

    def _is_last(self, call: _Call) -> bool:
        """Whether the call saw the very parameters, and its very updates are the final ones."""
        assert call.note.plan is not None
        updates, params = paths.flatten(self._outputs[0]), paths.flatten(self._outputs[2])
        own = zip(call.note.plan.leaves, call.arguments[1], call.results[1], strict=True)
        return not self._recording.is_read(call.produced) and all(
            given[PARAM].is_(params.get(leaf.path)) and written[UPDATE].is_(updates.get(leaf.path))
            for leaf, given, written in own
        )

    def _fill(self, tree: Any, values: Mapping[int, Array]) -> Any:
        return jax.tree.map(lambda x: values[x.name] if isinstance(x, _Name) else x, tree)

    def _updated(self, values: Mapping[int, Array], stepped: dict[Path, Array]) -> Updated:
        updates, state, params = self._fill(self._outputs, values)
        return Updated(updates, state, params, stepped)

    def run(self) -> Updated:
        values = self._recording.run(self._recording.outputs)
        return self._updated(values, {})

    def run_in_place(self) -> Updated | None:
        """Runs with all of our optimizers in place, or returns `None` if one is not last."""
        calls = self._calls()
        if len(calls) < len(self.notes) or not calls or not all(map(self._is_last, calls)):
            return None
        produced = {name for call in calls for name in call.produced}
        needed = jax.tree.leaves((self._outputs, [call.arguments for call in calls]))
        wanted = dict.fromkeys(x.name for x in needed if isinstance(x, _Name))
        if any(x.name in produced for call in calls for x in jax.tree.leaves(call.arguments)):
            return None
        values = self._recording.run([x for x in wanted if x not in produced], without=produced)

        stepped, updates = {}, paths.flatten(self._outputs[0])
        for call in calls:
            assert call.note.plan is not None
            state, written = compiled_advance(
                call.note.plan, True, *self._fill(call.arguments, values)
            )
            for leaf, own in zip(call.note.plan.leaves, written, strict=True):
                stepped[leaf.path] = own[UPDATE] = own.pop(PARAM)
            pairs = zip(*map(jax.tree.leaves, (call.results, (state, written))), strict=True)
            values |= {name.name: x for name, x in pairs if name.name in produced}
        result = self._updated(values, stepped)
        # A leaf whose update is our own zero is not even read.
        params = paths.flatten(result.params)
        for call in calls:
            for path, zero in zip(call.note.idle, call.idle, strict=True):
                if zero.is_(updates.get(path)) and path in params:
                    stepped[path] = params[path]
        return result._replace(in_place=set(stepped))
