"""The formats' scalars for each leaf, kept so that a merge into a larger tree finds them.

Such a merge keeps an array only if its shape is unchanged, and moments without their scale
mean nothing. So these vectors have a fixed length, and an index says where each leaf is. A
second page, also of fixed length, takes the leaves that the first has no room for.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._formats.base import Arrays

#: Two rows: the leaves' ids from the largest down, and each one's position.
INDEX = "leaf_index"
_REST = "_rest"
_FIRST_PAGE, _SECOND_PAGE = 1024, 32768


def blank(names: Sequence[str], leaves: int) -> dict[str, np.ndarray]:
    rest = max(-(-(leaves - _FIRST_PAGE) // _SECOND_PAGE) * _SECOND_PAGE, 1)
    scales: dict[str, np.ndarray] = {}
    for suffix, length in ("", _FIRST_PAGE), (_REST, rest):
        scales |= {name + suffix: np.zeros(length, np.float32) for name in names}
        scales |= {INDEX + suffix: np.zeros((2, length), np.int32)} if names else {}
    return scales


def fresh(names: Sequence[str], ids: np.ndarray) -> dict[str, Any]:
    return write(blank(names, len(ids)), ids, {})


def _whole(scales: Arrays, name: str) -> Array:
    rest = scales[name + _REST]
    return jnp.concatenate([scales[name], rest], -1) if rest.shape[-1] > 1 else scales[name]


def read(scales: Arrays, ids: np.ndarray) -> dict[str, Array]:
    """Each scale of the leaves with these ids. Those of a new leaf are zero."""
    if not scales:
        return {}
    known, positions = jnp.unstack(_whole(scales, INDEX))
    method = "compare_all" if len(known) == _FIRST_PAGE else "scan_unrolled"
    place = jnp.minimum(jnp.searchsorted(-known, -ids, method=method), len(known) - 1)
    found, position = known[place] == ids, positions[place]
    names = (name for name in scales if name != INDEX and not name.endswith(_REST))
    return {n: jnp.where(found, jnp.asarray(_whole(scales, n))[position], 0) for n in names}


def write(scales: Mapping[str, Any], ids: np.ndarray, values: Arrays) -> dict[str, Array]:
    """The scales, with `values` for the leaves with these ids, and no other leaves."""
    if not scales:
        return {}
    order = np.argsort(-ids).astype(np.int32)
    result = dict(scales)
    new: dict[str, Any] = {**values, INDEX: np.stack([ids[order], order])}
    for name, value in new.items():
        rest = scales[name + _REST].shape[-1]
        length = _FIRST_PAGE + (rest if rest > 1 else 0)
        padding = [(0, 0)] * (value.ndim - 1) + [(0, length - len(ids))]
        padded = (
            (np if name == INDEX else jnp)
            .pad(value, padding)
            .astype(np.int32 if name == INDEX else np.float32)
        )
        result[name] = padded[..., :_FIRST_PAGE]
        if length > _FIRST_PAGE:
            result[name + _REST] = padded[..., _FIRST_PAGE:]
    return result
