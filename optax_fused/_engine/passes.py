"""The passes over the leaves that make up a step: each one's program, and its backend."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp

from optax_fused._backends import routing
from optax_fused._common.checks import is_narrow
from optax_fused._engine.dispatch import Work
from optax_fused._engine.plan import LeafPlan
from optax_fused._pipeline.gradients import Accumulate, GradientStats
from optax_fused._pipeline.program import Program
from optax_fused._pipeline.step import Finish, Step
from optax_fused._state.setup import Setup


def gradient_stats(setup: Setup, leaves: Sequence[LeafPlan]) -> tuple[bool, bool]:
    """Whether a step first reads the gradients for their norm, and for their peaks."""
    norm = setup.skip_nonfinite or setup.clips or setup.stats
    return norm, any(leaf.group.format.needs_peak for leaf in leaves)


def stats_program(setup: Setup, leaf: LeafPlan, real: jnp.dtype, norm: bool, peak: bool) -> Program:
    """Every leaf is measured in `real`, so that their totals add up."""
    return GradientStats(jnp.promote_types(leaf.dtype, real), norm, peak, not setup.skip_nonfinite)


def accumulate_work(setup: Setup, leaf: LeafPlan, starts: bool, in_place: bool) -> Work:
    program = functools.partial(Accumulate, leaf.dtype, setup.sum_dtype == jnp.bfloat16, starts)
    found = work(setup, leaf, program())
    # XLA takes a launch for each leaf's zeros. On a mesh, a kernel's might have to be gathered.
    if found.kernel and leaf.layout.is_on_one_device and not in_place:
        return found._replace(program=program(update_dtype(leaf)))
    return found


def rounding_of(setup: Setup, leaf: LeafPlan) -> str | None:
    # A bare direction does not land on a parameter.
    if not setup.moves or leaf.param_dtype is None or not is_narrow(leaf.param_dtype):
        return None
    return leaf.group.param_rounding or "stochastic"


def update_dtype(leaf: LeafPlan) -> jnp.dtype:
    """Updates have the gradients' dtype where they can: `optax.apply_if_finite` relies on it."""
    is_same = leaf.param_dtype is None or leaf.param_dtype == leaf.grad_dtype
    return leaf.grad_dtype if is_same else leaf.dtype


def step_program(setup: Setup, leaf: LeafPlan, in_place: bool, some_inactive: bool = False) -> Step:
    rounding = rounding_of(setup, leaf)
    finish = Finish(
        param_dtype=leaf.grad_dtype if leaf.param_dtype is None else leaf.param_dtype,
        update_dtype=update_dtype(leaf),
        in_place=in_place,
        rounding=rounding,
        decays="weight_decay" in leaf.group.hyperparams,
        cautious=leaf.group.cautious,
        # A cautious decay spares some elements, which rounding must then not make NaN.
        keeps_infinity=not leaf.surely_decays or bool(rounding and leaf.group.cautious),
        average_dtype=setup.average_dtype,
        averages_inactive=some_inactive and setup.average_dtype is not None,
        norms=setup.stats,
    )
    return Step(leaf.dtype, leaf.group.rule, leaf.group.format, finish)


def reason_for_lax(setup: Setup, leaf: LeafPlan, program: Program) -> str:
    return routing.reason_for_lax(
        setup.implementation,
        leaf.path,
        leaf.shape,
        leaf.grad_dtype,
        program,
        leaf.layout,
        leaf.tree,
        input_is_fused=isinstance(program, Step)
        and bool(setup.member_dtype is not None or leaf.matrices),
        in_branch=setup.sum_dtype is not None,
    )


def joins_update(setup: Setup, leaf: LeafPlan) -> bool:
    by_kernel = not reason_for_lax(setup, leaf, step_program(setup, leaf, in_place=False))
    return routing.joins_update(setup.implementation, by_kernel, setup.sum_dtype is not None)


def work(setup: Setup, leaf: LeafPlan, program: Program, masked: bool = False) -> Work:
    """`masked` says that the leaf may be inactive, or its step skipped."""
    # A float32 leaf beside a float64 one is measured in float64, which only lax can do.
    if program.dtype == leaf.dtype and not reason_for_lax(setup, leaf, program):
        return Work(program, leaf.layout, setup.implementation)
    size = math.prod(leaf.shape)
    way = routing.arrangement(setup.implementation, size, leaf.layout, program, leaf.tree, masked)
    return Work(program, leaf.layout, arrangement="apart" if leaf.offloaded else way)
