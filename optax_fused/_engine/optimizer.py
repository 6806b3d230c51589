"""The transformation itself: from pytrees to flat leaves, through a step, and back."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._common import paths, unstable
from optax_fused._common.checks import is_traced, is_trainable, widened, with_standard_promotion
from optax_fused._common.paths import Path
from optax_fused._engine import controls as controlling
from optax_fused._engine import member_state
from optax_fused._engine import members as chained
from optax_fused._engine import plan as planning
from optax_fused._engine.advance import advance
from optax_fused._engine.controls import EXTRA_ARGUMENTS
from optax_fused._engine.without_params import check_no_decay, check_params_are_optional
from optax_fused._pipeline.program import PARAM, UPDATE
from optax_fused._sharding import host
from optax_fused._state.init import init, trained_leaves
from optax_fused._state.options import Options
from optax_fused._state.state import FusedState, stored, with_stored, with_trees, without_trees

compiled_advance = jax.jit(advance, static_argnums=(0, 1))


@dataclasses.dataclass(frozen=True, eq=False)
class UpdateNote:
    """What `update` leaves in a traced program, so that `step` can do it again in place."""

    #: Those of `EXTRA_ARGUMENTS` that reached it.
    received: frozenset[str]
    #: The plan, and the structure of the note's values: the arguments of `advance`, its
    #: results, and the zero updates of the leaves at `idle`. `None` if it cannot be redone.
    plan: planning.Plan | None = dataclasses.field(default=None, repr=False)
    values: Any = dataclasses.field(default=None, repr=False)
    idle: tuple[Path, ...] = ()


def keep_weak_type(old: Any, new: Array) -> Array:
    """A parameter that came in weakly typed goes out so, or the caller would recompile."""
    return jnp.vectorize(lax.full_like)(old, new) if jax.typeof(old).weak_type else new  # type: ignore[no-any-return]


def _zero_updates(params: Any, grads: Any, state: FusedState, done: Any) -> dict[Path, Array]:
    """Updates for the leaves that did not step, since `optax.apply_updates` cannot add `None`.

    Equinox can, and needs it for a module's keys and Python numbers.
    """
    grad_at, zeros = paths.flatten(grads), {}
    # A walk of the whole state, which only leaves that are no arrays need.
    trained = functools.cache(lambda: stored(state))
    for path, leaf in (grad_at if params is None else paths.flatten(params)).items():
        grad = grad_at.get(path)
        if path in done or paths.is_hole(leaf) or (params is None and planning.is_absent(grad)):
            continue
        if isinstance(leaf, jax.Array | np.ndarray):
            adds = not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        else:
            adds = path in trained() or is_trainable(grad)
        if adds:
            dtype = jnp.result_type(leaf)
            if is_trainable(leaf) and is_trainable(grad) and jnp.result_type(grad) != dtype:
                dtype = widened(dtype)
            zeros[path] = jnp.full_like(leaf, -0.0, dtype)
    return zeros


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    options: Options
    #: For `chain`, the `optax.chain` of its members.
    members: Any = None

    @with_standard_promotion
    def init(self, params: Any) -> FusedState:
        state = init(self.options, params)
        if self.members is None:
            return state
        trained = trained_leaves(self.options, params)
        return state._replace(
            members=member_state.init(self.options, self.members, params, trained)
        )

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra: Any
    ) -> tuple[Any, FusedState]:
        """Optax's `update`. It reads the extra arguments that are ours, and ignores others."""
        return self.run(updates, state, params, extra, in_place=False)

    @with_standard_promotion
    def run(
        self, grads: Any, state: Any, params: Any, extra: Mapping[str, Any], *, in_place: bool
    ) -> tuple[Any, FusedState]:
        """Returns the new parameters if `in_place`, or else the updates, and the new state."""
        options, model = self.options, grads if params is None else params
        planning.check_state(options.setup, state)
        if params is None and jax.tree.leaves(grads):
            check_params_are_optional(options)
            state = check_no_decay(options, state)
        plan, leaves = planning.make(options, grads, state, params)
        controls = controlling.gather(options, plan, model, host.fetch(state.count), extra)
        plan = plan.with_decay(options, controls.decayed)

        arguments = without_trees(state), leaves, controls
        if self.members is None:
            results = small, written = compiled_advance(plan, in_place, *arguments)
        else:
            held = member_state.hold(plan, self.members, model, state.members, controls.active)
            theirs = {name: x for name, x in extra.items() if name not in EXTRA_ARGUMENTS}
            members = functools.partial(chained.update, self.members, held, model, theirs)
            small, written = advance(
                plan,
                in_place,
                arguments[0]._replace(members=held.state),
                jax.tree.map(jnp.asarray, leaves),
                controls,
                members,
            )
        done = {leaf.path: own for leaf, own in zip(plan.leaves, written, strict=True)}
        new_state = with_stored(with_trees(small, state), done)._replace(members=small.members)
        if in_place:
            return paths.rebuild(
                params, lambda path, x: keep_weak_type(x, done[path][PARAM]) if path in done else x
            ), new_state

        zeros = _zero_updates(params, grads, state, done)
        if is_traced(small.count):
            note = UpdateNote(controlling.asked_for(extra))
            values: list[Any] = []
            if self.members is None and params is not None:
                values, tree = jax.tree.flatten((arguments, results, list(zeros.values())))
                note = UpdateNote(note.received, plan, tree, tuple(zeros))
            unstable.leave_note(note, *values)
        updates = zeros | {path: own[UPDATE] for path, own in done.items()}
        return paths.rebuild(model, lambda path, _: updates.get(path)), new_state
