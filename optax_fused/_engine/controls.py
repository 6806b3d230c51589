"""What steers a step at run time: its extra arguments, and the constructor's values."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from optax_fused._common import paths
from optax_fused._common.checks import SIZE, check_flag, check_scalar, is_traced
from optax_fused._engine.plan import Plan
from optax_fused._state import settings
from optax_fused._state.init import seed_bits
from optax_fused._state.options import Options

#: The extra arguments of `update` and `step` that are ours.
EXTRA_ARGUMENTS = ("active", "skip", "grad_scale", "batch_weight")


def asked_for(extra: Mapping[str, Any]) -> frozenset[str]:
    """Those of our extra arguments that were given."""
    return frozenset(name for name in EXTRA_ARGUMENTS if extra.get(name) is not None)


class Controls(NamedTuple):
    given: settings.Given
    seed: Array
    #: Vectors over the leaves of the plan.
    decayed: Array | None
    multipliers: Array | None
    active: Array | None
    #: Scalars.
    skip: Array | None
    grad_scale: Array | None
    batch_weight: Array | None


def _spread(name: str, prefix: Any, params: Any, plan: Plan, dtype: Any) -> Any:
    """A tree prefix of booleans or of numbers, as a vector over the plan's leaves."""
    if prefix is None:
        return None
    wanted = dict.fromkeys(leaf.path for leaf in plan.leaves)
    return _vector(name, paths.spread(name, prefix, params, wanted), dtype)


def _vector(name: str, values: Mapping[paths.Path, Any], dtype: Any) -> Any:
    for path, value in values.items():
        if dtype is bool:
            check_flag(f"{name} at {paths.show(path)}", value)
        else:
            check_scalar(f"{name} at {paths.show(path)}", value, *SIZE[:2])
    xp: Any = jnp if is_traced([*values.values()]) else np
    return xp.array([xp.asarray(value, dtype) for value in values.values()], dtype)


def gather(
    options: Options, plan: Plan, model: Any, count: Array, extra: Mapping[str, Any]
) -> Controls:
    skip, scale, weight = map(extra.get, ("skip", "grad_scale", "batch_weight"))
    if skip is not None:
        check_flag("skip", skip)
        skip = jnp.asarray(skip, bool)
    if scale is not None:
        check_scalar("grad_scale", scale, "a finite number above 0", lambda x: 0 < x < math.inf)
    if weight is not None:
        check_scalar("batch_weight", weight, *SIZE[:2])
    active = _spread("active", extra.get("active"), model, plan, bool)
    if not all(has_gradient := [leaf.has_gradient for leaf in plan.leaves]):
        active = np.array(has_gradient) & (True if active is None else active)
    decayed, groups = None, {leaf.path: leaf.group for leaf in plan.leaves}
    if options.mask is not None:
        decayed = _vector("mask", options.mask_of(model, groups), bool)
    return Controls(
        given=settings.given(options.values, count, optax.safe_increment(count)),
        seed=seed_bits(options.seed),
        decayed=decayed,
        multipliers=_spread(
            "rate_multipliers", options.rate_multipliers, model, plan, plan.real_dtype
        ),
        active=active,
        skip=skip,
        grad_scale=scale,
        batch_weight=weight,
    )
