"""Decoding the moments of our states, and reading those of Optax."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from optax_fused._api.access import find_states, next_values
from optax_fused._formats import Format, identify
from optax_fused._formats.base import Arrays, Moments
from optax_fused._rule.rounding import RESIDUAL
from optax_fused._state import paths
from optax_fused._state.init import is_trainable
from optax_fused._state.options import DEFAULT
from optax_fused._state.paths import Path
from optax_fused._state.state import is_state, stored, unbox


class History(NamedTuple):
    """One leaf's state, in no particular format."""

    moments: Moments
    clock: Array
    residual: Array | None
    #: The leaf's `(b1, b2)`, if the state knows them.
    betas: tuple[Array, Array] | None


def format_of(fields: Arrays) -> Format:
    return identify(fields.keys() - {RESIDUAL})


@functools.partial(jax.jit, static_argnums=0)
def _decode(format_: Format, fields: Arrays, scales: Arrays) -> Moments:
    fields = {name: x for name, x in fields.items() if name != RESIDUAL}
    # The states of `vmap` and `pmap` have leading axes, which their scales share.
    rank = next(iter(fields.values())).ndim
    scales = {name: jnp.expand_dims(x, range(x.ndim, rank)) for name, x in scales.items()}
    row = format_.columns(scales, scales)
    mu, *squares = format_.decode(fields, row)
    return Moments(mu, *jax.tree.map(lambda x: jnp.where(x <= format_.nu_floor, 0, x), squares))


def _read(state: Any) -> dict[Path, History]:
    """The leaves of one of our states, or of an `optax.ScaleByAdamState`."""
    if not is_state(state):
        nu, count = paths.flatten(state.nu), unbox(state.count)
        return {
            path: History(Moments(mu, nu[path].real), count, None, None)
            for path, mu in paths.flatten(state.mu).items()
            if is_trainable(mu)
        }
    values, clocks, result = next_values(state, DEFAULT), unbox(state.clocks), {}
    betas = values["b1"], values["b2"]
    for number, (path, fields) in enumerate(stored(state).items()):
        scales = {name: unbox(vector)[..., number] for name, vector in state.scales.items()}
        moments = _decode(format_of(fields), fields, scales)
        result[path] = History(moments, clocks[..., number], fields.get(RESIDUAL), betas)
    return result


def is_adam(node: Any) -> bool:
    return is_state(node) or isinstance(node, optax.ScaleByAdamState)


def read_all(states: Any) -> dict[Path, History]:
    result: dict[Path, History] = {}
    for leaves in map(_read, states):
        for path in leaves.keys() & result.keys():
            raise ValueError(
                f"state holds two Adam states for the leaf {paths.show(path)}. "
                "Pass the part that holds just one."
            )
        result |= leaves
    return result


def get_moments(state: Any) -> tuple[Any, Any]:
    """The decoded `(mu, nu)`, as trees like the parameters, without bias correction.

    They are float32, or wider for float64 and complex parameters.
    """
    states = find_states(state).values()
    leaves = read_all(states)
    model = next(iter(next(iter(states)).moments.values()))

    def tree(name: str) -> Any:
        def leaf(keys: Any, node: Any) -> Any:
            path = paths.plain(keys)
            return getattr(leaves[path].moments, name) if path in leaves else node

        return jax.tree.map_with_path(leaf, model, is_leaf=paths.is_hole)

    return tree("mu"), tree("nu")
