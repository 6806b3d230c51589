"""The step of one element, for every rule: decode, direction, decay, rate, round, average."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._common.arithmetic import squared_size
from optax_fused._common.checks import is_narrow
from optax_fused._formats.base import Arrays, Format
from optax_fused._formats.minifloat import round_stochastically, round_to_nearest
from optax_fused._pipeline import direction as directions
from optax_fused._pipeline import noise as noises
from optax_fused._pipeline import rounding
from optax_fused._pipeline.program import (
    ACTIVE,
    AVERAGE,
    DIRECTION,
    PARAM,
    RESIDUAL,
    UPDATE,
    Program,
)
from optax_fused._rules.base import Rule

#: A column that is huge where the caller will round the parameters, and 0 where we do.
CALLER_ROUNDS = "caller_rounds"
#: The column that multiplies a given `DIRECTION`.
DIRECTION_FACTOR = "direction_factor"


@dataclasses.dataclass(frozen=True)
class Finish:
    """What turns a direction into an update, or into a new parameter."""

    param_dtype: np.dtype
    update_dtype: np.dtype
    #: Whether the output is the new parameter, or the update that leads to it.
    in_place: bool
    #: One of `rounding.MODES`, or `None` where there is no 16-bit parameter to round.
    rounding: str | None = None
    decays: bool = False
    cautious: bool = False
    #: Whether an infinite parameter must stay so. Under a decay that is sure to apply, Optax
    #: makes it NaN, and the guard slows XLA's code for small leaves by a third.
    keeps_infinity: bool = True
    average_dtype: np.dtype | None = None
    #: Whether single leaves may be inactive, whose averages then still move.
    averages_inactive: bool = False
    #: Whether to total the squares of the update and of the new parameter.
    norms: bool = False


def _same_sign(a: Array, b: Array) -> Array:
    if jnp.iscomplexobj(a):
        return (a.conj() * b).real > 0
    # Not the product, which can underflow.
    return (jnp.minimum(a, b) > 0) | (jnp.maximum(a, b) < 0)


def _finite(param: Array, dtype: np.dtype) -> Array:
    """An infinite parameter stays so if what is added to it is computed from a finite one."""
    largest = float(jnp.finfo(dtype).max)
    return param if jnp.iscomplexobj(param) else jnp.clip(param, -largest, largest)


def _add(finish: Finish, param: Array, update: Array) -> Array:
    """`optax.apply_updates` for one leaf, so that both interfaces give the same bits."""
    if param.dtype != finish.param_dtype:  # The backend has no such dtype.
        if finish.update_dtype == finish.param_dtype:
            update = round_to_nearest(update, finish.update_dtype)
        return round_to_nearest(param.astype(update.dtype) + update, finish.param_dtype)
    total = param.astype(finish.update_dtype) + update.astype(finish.update_dtype)
    return total.astype(param.dtype)


@dataclasses.dataclass(frozen=True)
class Step(Program):
    rule: Rule
    format: Format
    #: With `None`, the output is the rule's bare direction.
    finish: Finish | None
    casts_may_be_skipped: bool = False

    def for_xla(self) -> "Step":
        return dataclasses.replace(self, casts_may_be_skipped=True)

    @property
    def rewrites(self) -> tuple[str, ...]:
        names = tuple(self.format.fields(self.dtype))
        if finish := self.finish:
            names += (PARAM,) * finish.in_place
            names += (RESIDUAL,) * (finish.rounding == "compensated")
            names += (AVERAGE,) * (finish.average_dtype is not None)
        return names

    @property
    def unconditional(self) -> tuple[str, ...]:
        return (AVERAGE,) * bool(self.finish and self.finish.averages_inactive)

    @property
    def update_dtype(self) -> np.dtype | None:
        if self.finish is None:
            return self.dtype
        return None if self.finish.in_place else self.finish.update_dtype

    @property
    def totals(self) -> tuple[str, ...]:
        return ("update_squares", "param_squares") * bool(self.finish and self.finish.norms)

    @property
    def streams(self) -> tuple[str, ...]:
        names = self.format.streams
        if finish := self.finish:
            names += (noises.PARAM,) * (finish.rounding == "stochastic")
            names += (AVERAGE,) * (finish.average_dtype == jnp.bfloat16)
        return names

    def rereads(self, masked: bool) -> bool:
        # Unless the new slots are stored as they are, the direction comes from the old ones.
        fields = self.format.fields(self.dtype).values()
        are_rounded = self.format.stochastic or any(map(is_narrow, fields))
        from_old = masked or are_rounded or self.rule.reads_old_slots
        return from_old or bool({AVERAGE, RESIDUAL} & {*self.rewrites})

    def compute(self, row: Arrays, noise: Arrays, arrays: Arrays, smooth: bool) -> Arrays:
        direction, slots = directions.find(self.rule, self.format, self.dtype, row, arrays, smooth)
        if DIRECTION in arrays:
            direction = row[DIRECTION_FACTOR] * arrays[DIRECTION]
        if smooth and not self.format.differentiable:
            stored = {n: lax.stop_gradient(arrays[n]) for n in self.format.fields(self.dtype)}
        else:
            stored = self.format.encode(self.format.refine(slots, arrays, row, noise), row, noise)
        if self.finish is None:
            return stored | {UPDATE: direction}
        if PARAM not in arrays:
            return stored | {UPDATE: row["step_size"] * direction}
        return stored | self._move(self.finish, row, noise, arrays, direction, smooth)

    def _move(
        self,
        finish: Finish,
        row: Arrays,
        noise: Arrays,
        arrays: Arrays,
        direction: Array,
        smooth: bool,
    ) -> dict[str, Array]:
        """All that involves the parameter."""
        dtype, old = finish.param_dtype, arrays[PARAM].astype(self.dtype)
        p = master = _finite(old, dtype) if finish.keeps_infinity else old
        if finish.rounding == "compensated":
            master = rounding.with_residual(p, arrays[RESIDUAL], dtype)
        if finish.decays:
            decay = row["weight_decay"] * master
            if finish.cautious:
                decay = lax.select(_same_sign(direction, master), decay, jnp.zeros_like(decay))
            direction += decay
        exact = move = update = row["step_size"] * direction

        target = master + exact
        if finish.rounding in ("stochastic", "compensated") and not smooth:
            if finish.rounding == "stochastic":
                near, rounded = target, round_stochastically(target, dtype, noise[noises.PARAM])
            else:
                # Nearest by bits: XLA may skip a cast whose result is widened again.
                half = jnp.full_like(target, np.uint32(2**31), jnp.uint32)
                rounded = round_stochastically(target, dtype, half)
                near = jnp.minimum(jnp.abs(rounded), jnp.abs(p + exact))
            move = update = rounded - p
            if not finish.in_place:
                # Of the updates that land there, the nearest to the exact one. If something
                # scales it afterwards, that comes to Optax's rounding to nearest.
                room = rounding.leeway(near, move, dtype, finish.update_dtype)
                room = jnp.maximum(room, row[CALLER_ROUNDS])
                update += jnp.clip(p + exact - rounded, -room, room)
        found = {UPDATE: update, PARAM: _add(finish, arrays[PARAM], move)}

        new = found[PARAM].astype(self.dtype)
        if self.casts_may_be_skipped and finish.rounding and not smooth:
            new = round_to_nearest(new, dtype)
        if finish.rounding == "compensated":
            kept = residual = arrays[RESIDUAL].astype(jnp.int32)
            if not smooth:
                residual = rounding.residual_of(_finite(new, dtype), target, dtype)
            if not finish.in_place:
                residual = jnp.where(row[CALLER_ROUNDS] > 0, kept, residual)
            found[RESIDUAL] = residual
        if ACTIVE in row and (finish.norms or finish.averages_inactive):
            exact, new = jnp.where(row[ACTIVE] > 0, exact, 0), jnp.where(row[ACTIVE] > 0, new, old)
        if finish.average_dtype is not None:
            average = jnp.where(row["average_starts"] > 0, old, arrays[AVERAGE].astype(self.dtype))
            average = (1 - row["average_share"]) * average + row["average_share"] * new
            if AVERAGE in noise:
                average = round_stochastically(average, jnp.bfloat16, noise[AVERAGE])
            found[AVERAGE] = average
        if finish.norms:
            found |= {"update_squares": squared_size(exact), "param_squares": squared_size(new)}
        return found
