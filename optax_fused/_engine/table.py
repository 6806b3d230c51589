"""The scalars of a step, worked out once, as vectors over the leaves."""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from optax_fused._engine.plan import Entry
from optax_fused._formats.base import Arrays
from optax_fused._rule.survey import shrink
from optax_fused._state import hyperparams
from optax_fused._state.options import DEFAULT


def take(vector: Array, positions: Sequence[int]) -> Array:
    """`vector[positions]`, with no gather in the usual cases."""
    if list(positions) == list(range(len(vector))):
        return vector
    if len(set(positions)) == 1:
        return jnp.broadcast_to(vector[positions[0]], len(positions))
    return vector.at[np.array(positions)].get(mode="promise_in_bounds")


def put(vector: Array, positions: Sequence[int], values: Array) -> Array:
    """`vector` with `values` at `positions`."""
    order = np.arange(len(vector)) + len(positions)
    order[list(positions)] = np.arange(len(positions))
    if len(positions) == len(vector):
        return take(values, order.tolist())
    return take(jnp.concatenate([values, vector]), order.tolist())


def leaf_hyperparams(
    entries: Sequence[Entry], records: Mapping[str, Arrays], count: Array, dtype: np.dtype
) -> tuple[dict[str, Array], Array]:
    """Each hyperparameter's value for each leaf, with the betas' complements, and `count`.

    The count that is returned waits for the values, so XLA can increment it in place.
    """
    keys = [(group, name) for group in records for name in records[group]]
    values, remainders = hyperparams.evaluate([records[g][name] for g, name in keys], count)
    values, count = lax.optimization_barrier((values, count))
    values, remainders = values.astype(dtype), remainders.astype(dtype)
    columns = {}
    for name in records[DEFAULT]:
        groups = [entry.group if name in records[entry.group] else DEFAULT for entry in entries]
        positions = [keys.index((group, name)) for group in groups]
        value, remainder = take(values, positions), take(remainders, positions)
        columns[name] = value + remainder
        if name in ("b1", "b2"):
            columns[f"1-{name}"] = (1 - value) - remainder
    return columns, count


def adam_columns(
    entries: Sequence[Entry], values: Arrays, clocks: Array, decayed: Array | None
) -> dict[str, Array]:
    """The scalars of `adam.adamw`, for a step that takes the leaves' clocks to `clocks`."""
    dtype = values["b1"].dtype
    corrected = np.array([entry.bias_correction for entry in entries])
    nesterov = np.array([entry.rule.nesterov for entry in entries])

    def correction(beta: str, ahead: int = 0) -> Array:
        """1 / (1 - beta**t), without its cancellation."""
        complement = jnp.minimum(values[f"1-{beta}"], 1 - jnp.finfo(dtype).epsneg)
        bias = -jnp.expm1((clocks.astype(dtype) + ahead) * jnp.log1p(-complement))
        return jnp.where(corrected, 1 / bias, 1)

    columns = {name: values[name] for name in ("b1", "1-b1", "b2", "1-b2", "eps", "eps_root")}
    columns |= {"mu_weight": correction("b1"), "nu_weight": correction("b2")}
    if nesterov.any():
        columns["grad_weight"] = values["1-b1"] * columns["mu_weight"]
        ahead = values["b1"] * correction("b1", ahead=1)
        columns["mu_weight"] = jnp.where(nesterov, ahead, columns["mu_weight"])
    # `scale_by_adam` has no rate, and returns the direction as it is.
    columns["step_size"] = -values.get("learning_rate", -jnp.ones(len(entries), dtype))
    if "weight_decay" in values:
        decay = values["weight_decay"]
        columns["weight_decay"] = decay if decayed is None else jnp.where(decayed, decay, 0)
    return columns


def gradient_factors(
    squares: Array, shrunk_squares: Array, unscale: Array, clip_norm: Array | None
) -> tuple[Array, dict[str, Array]]:
    """The global norm, and the factors that clip by it.

    A huge gradient is shrunk first, as one factor for both would underflow.
    """
    dtype = squares.dtype
    overflowed = ~jnp.isfinite(squares)
    first = jnp.where(overflowed, shrink(dtype), 1).astype(dtype)
    total = jnp.where(overflowed, shrunk_squares, squares)
    # The square root has no derivative at zero.
    root = jnp.sqrt(jnp.where(total == 0, jnp.finfo(dtype).tiny, total))
    norm = lax.stop_gradient(jnp.where(total == 0, 0, root * unscale / first))
    if clip_norm is None:
        return norm, {}
    clips = norm > clip_norm
    factor = jnp.where(clips, clip_norm / jnp.where(clips, root, 1), unscale)
    return norm, {"grad_shrink": jnp.where(clips, first, 1), "grad_factor": factor}
