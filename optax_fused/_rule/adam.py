"""The update of one element. Every backend calls `apply`, and only moves memory."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._formats.base import Arrays, Format, Moments, Noise
from optax_fused._rule import noise as noises
from optax_fused._rule import rounding


@dataclasses.dataclass(frozen=True)
class Rule:
    """The static choices for one leaf."""

    format: Format
    nesterov: bool
    cautious: bool
    #: One of `rounding.MODES`, or `None` where the parameter is as wide as the arithmetic.
    rounding: str | None
    #: The dtype of the arithmetic.
    dtype: np.dtype
    update_dtype: np.dtype
    #: Whether the output is the new parameter, or the update that leads to it.
    in_place: bool

    @property
    def stochastic(self) -> bool:
        return self.format.stochastic or self.rounding == "stochastic"


class Leaf(NamedTuple):
    """A whole leaf, or a tile of one."""

    grad: Array
    param: Array | None
    stored: dict[str, Array]


class Result(NamedTuple):
    output: Array
    stored: dict[str, Array]


def _same_sign(a: Array, b: Array) -> Array:
    if jnp.iscomplexobj(a):
        return (a.conj() * b).real > 0
    # Not the product, which can underflow.
    return (jnp.minimum(a, b) > 0) | (jnp.maximum(a, b) < 0)


def _pick(active: Array, new: Array, old: Array) -> Array:
    # Kernels cannot select between 8-bit values.
    wide = jnp.float32 if new.dtype.itemsize == 1 else new.dtype
    return jnp.where(active, new.astype(wide), old.astype(wide)).astype(new.dtype)


def adamw(
    rule: Rule, row: Arrays, p: Array | None, g: Array, square: Array, old: Moments
) -> tuple[Array, Moments]:
    """The update and the new moments of AdamW. The `*_weight` scalars correct bias."""
    mu = row["b1"] * old.mu + row["1-b1"] * g
    nu = row["b2"] * old.nu + row["1-b2"] * square
    nu_max = None if old.nu_max is None else jnp.maximum(old.nu_max, nu)

    mu_hat = row["mu_weight"] * mu
    if rule.nesterov:
        mu_hat += row["grad_weight"] * g
    nu_hat = row["nu_weight"] * (nu if nu_max is None else nu_max)
    direction = mu_hat / (jnp.sqrt(nu_hat + row["eps_root"]) + row["eps"])

    if p is not None and "weight_decay" in row:
        decay = row["weight_decay"] * p
        if rule.cautious:
            decay = lax.select(_same_sign(direction, p), decay, jnp.zeros_like(decay))
        direction += decay
    return row["step_size"] * direction, Moments(mu, nu, nu_max)


def apply(
    rule: Rule, row: Arrays, index: Array | None, leaf: Leaf, *, smooth: bool = False
) -> Result:
    """Decodes, updates, rounds and encodes.

    Args:
      rule: The leaf's static choices.
      row: The leaf's scalars.
      index: Each element's position in the unsharded leaf, which fixes its random bits.
        `None` if the rule needs none.
      leaf: The values.
      smooth: Rounds by plain casts, which derivatives pass through.
    """
    noise = Noise() if index is None else noises.draw(row, index)
    g = leaf.grad.astype(rule.dtype)
    for factor in ("grad_shrink", "grad_factor"):
        if factor in row:
            g *= row[factor]
    g, square = rule.format.admit(g)

    p = None if leaf.param is None else rounding.widen(leaf.param, leaf.stored, rule.dtype)
    update, moments = adamw(rule, row, p, g, square, rule.format.decode(leaf.stored, row))
    if not smooth:
        stored = rule.format.encode(moments, row, noise)
    elif rule.format.differentiable:
        stored = rule.format.encode(moments, row, Noise())
    else:
        stored = lax.stop_gradient(leaf.stored)

    if rule.rounding is None:
        update = update.astype(rule.update_dtype)
    else:
        assert p is not None and leaf.param is not None
        target = p + update
        mode = "nearest" if smooth else rule.rounding
        update = rounding.land(mode, leaf.param, target, noise.param, rule.update_dtype)
        if rule.rounding == "compensated":
            stored[rounding.RESIDUAL] = rounding.residual(rounding.add(leaf.param, update), target)

    if rule.in_place:
        assert leaf.param is not None
        output, unchanged = rounding.add(leaf.param, update), leaf.param
    else:
        # Adding -0.0 keeps every bit of a parameter, the sign of a zero included.
        output, unchanged = update, jnp.full_like(update, -0.0)
    if "active" not in row:
        return Result(output, stored)
    active = row["active"] > 0
    kept = {field: _pick(active, new, leaf.stored[field]) for field, new in stored.items()}
    return Result(_pick(active, output, unchanged), kept)
