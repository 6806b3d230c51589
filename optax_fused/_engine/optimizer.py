"""The transformation itself: from pytrees to flat leaves, through a step, and back."""

import contextlib
import contextvars
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._engine import plan
from optax_fused._engine.advance import Controls, advance
from optax_fused._state import hyperparams, paths
from optax_fused._state.checks import check_flag, check_scalar
from optax_fused._state.init import init
from optax_fused._state.options import DEFAULT, Options
from optax_fused._state.state import AdamState, stored, with_stored


class Observer:
    """Sees our optimizers at work inside a chain or a wrapper, which hide them."""

    def on_init(self, optimizer: "Optimizer", params: Any, state: AdamState) -> None:
        """Sees the parameters that the optimizer got, and its fresh state."""

    def on_update(
        self, optimizer: "Optimizer", grads: Any, state: Any, params: Any, extra: Mapping[str, Any]
    ) -> tuple[Any, AdamState] | None:
        """May return the update's result in the optimizer's place."""
        return None


_observer: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("of", default=None)


@contextlib.contextmanager
def observed_by(observer: Observer | None) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def keep_weak_type(old: Any, new: Array) -> Array:
    """A parameter that came in weakly typed goes out so, or the caller would recompile."""
    return jnp.vectorize(lax.full_like)(old, new) if jax.typeof(old).weak_type else new  # type: ignore[no-any-return]


def _controls(options: Options, model: Any, entries: Any, extra: Mapping[str, Any]) -> Controls:
    skip, scale = extra.get("skip"), extra.get("grad_scale")
    if skip is not None:
        check_flag("skip", skip)
        skip = jnp.asarray(skip, bool)
    if scale is not None:
        check_scalar("grad_scale", scale, "a finite number above 0", lambda x: 0 < x < math.inf)
    return Controls(
        decayed=plan.flags("mask", options.mask, model, entries),
        active=plan.flags("active", extra.get("active"), model, entries),
        skip=skip,
        grad_scale=scale,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer:
    options: Options

    def init(self, params: Any) -> AdamState:
        state = init(self.options, params)
        if observer := _observer.get():
            observer.on_init(self, params, state)
        return state

    def update(
        self, updates: Any, state: Any, params: Any = None, **extra: Any
    ) -> tuple[Any, AdamState]:
        """Optax's `update`. Reads `active`, `skip` and `grad_scale`, and ignores other extras."""
        observer = _observer.get()
        result = observer and observer.on_update(self, updates, state, params, extra)
        return result or self.run(updates, state, params, extra, in_place=False)

    def refresh(self, state: AdamState) -> AdamState:
        """Reads the constructor's functions and arrays at the state's count."""
        return state._replace(
            hyperparams={
                name: {
                    key: hyperparams.refresh(state.hyperparams[name][key], value, state.count)
                    for key, value in group.hyperparams.items()
                }
                for name, group in self.options.groups.items()
            }
        )

    def run(
        self, grads: Any, state: Any, params: Any, extra: Mapping[str, Any], *, in_place: bool
    ) -> tuple[Any, AdamState]:
        """Returns the new parameters if `in_place`, or else the updates, and the new state."""
        options = self.options
        plan.check_state(options, state)
        needs_params = in_place or "weight_decay" in options.groups[DEFAULT].hyperparams
        if params is None and needs_params and jax.tree.leaves(grads):
            raise ValueError(
                "params is None, but weight decay and in-place steps need the parameters. "
                "Call update(grads, state, params) or step(tx, grads, state, params)."
            )
        entries, leaves = plan.make(options, grads, state, params, in_place=in_place)
        model = grads if params is None else params
        scalars, results = advance(
            tuple(entries.values()),
            options.implementation,
            options.skip_nonfinite,
            self.refresh(state)._replace(moments={}),
            leaves,
            _controls(options, model, entries, extra),
        )
        done = dict(zip(entries, results, strict=True))
        # Refreshed again, so that `get_hyperparams` finds the next step's values.
        state = self.refresh(scalars._replace(moments=state.moments))
        state = with_stored(state, {path: result.stored for path, result in done.items()})

        # A walk of the whole state, which only leaves that are no arrays need.
        trained = functools.cache(lambda: stored(state))

        def output(path: paths.Path, leaf: Any) -> Any:
            if path in done:
                return keep_weak_type(leaf, done[path].output) if in_place else done[path].output
            if in_place:
                return leaf
            # Zeros, since `optax.apply_updates` cannot add `None`. Equinox can, and needs it
            # for a module's keys and Python numbers.
            if isinstance(leaf, jax.Array | np.ndarray):
                adds = not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else:
                adds = path in trained()
            return jnp.full_like(leaf, -0.0) if adds and params is not None else None

        return paths.rebuild(model, output), state
