"""One leaf's state on its own, and the way from one format to another."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from optax_fused._common.checks import FLOAT32, with_standard_promotion
from optax_fused._common.indices import block_index, strides_of, wrap
from optax_fused._formats import FORMATS, Format
from optax_fused._formats.base import Arrays
from optax_fused._pipeline import noise
from optax_fused._pipeline.program import AVERAGE, GRAD_SUM, RESIDUAL
from optax_fused._rules import RULES, Rule
from optax_fused._sharding import host

#: The fields that are the pipeline's, and no format's.
PIPELINE_FIELDS = frozenset((RESIDUAL, GRAD_SUM, AVERAGE))

_BY_FIELDS = {
    frozenset(format_.fields(FLOAT32)): (rule, format_)
    for kind in RULES.values()
    for rule in kind.variants()
    for formats in FORMATS.values()
    for format_ in formats.variants(rule.slots)
}


class History(NamedTuple):
    fields: dict[str, Any]
    scales: Arrays
    sat_out: Any = 0
    missed: Any = 0
    #: The number of its group, if the state tells.
    group: Any = None

    @property
    def shape(self) -> tuple[int, ...]:
        return np.shape(next(iter(self.fields.values())))

    @property
    def kind(self) -> tuple[Rule, Format] | tuple[None, None]:
        """Its rule and its format, as the fields show them."""
        if not (own := frozenset(self.fields.keys() - PIPELINE_FIELDS)):
            return None, None
        if own not in _BY_FIELDS:
            raise ValueError(
                f"The state holds a leaf as {sorted(own)}, which is no format. "
                "Pass the whole state, as it was saved."
            )
        return _BY_FIELDS[own]

    @property
    def rule_name(self) -> str:
        """Empty if it has no slots."""
        rule = self.kind[0]
        return rule.name if rule else ""

    def slots(self) -> dict[str, Array]:
        """The decoded slots, with the squares real."""
        if (format_ := self.kind[1]) is None:
            return {}
        fields = {name: self.fields[name] for name in format_.fields(FLOAT32)}
        return _decode(format_, fields, {name: self.scales[name] for name in format_.scale_names})


@functools.partial(jax.jit, static_argnums=0)
@with_standard_promotion
def _decode(format_: Format, fields: Arrays, scales: Arrays) -> dict[str, Array]:
    values = format_.decode(host.fetch(fields), format_.columns(scales, scales))
    for slot in format_.slots:
        if slot.kind != "signed":
            square = values[slot.name].real
            values[slot.name] = jnp.where(square <= format_.least_square, 0, square)
    return values


@functools.partial(jax.jit, static_argnums=0)
@with_standard_promotion
def encode(format_: Format, values: Arrays, key: Array) -> tuple[dict[str, Array], Arrays]:
    """The fields, not yet cast to their dtypes, and the scales that hold these slots."""
    slots: list[Array] = []
    for slot in format_.slots:
        # A running maximum that the source did not keep starts at its square.
        slots.append(values[slot.name] if slot.name in values else slots[-1])
    if (limit := format_.gradient_limit) is not None:
        # Slots past the format's range shrink together, which keeps the step's size.
        signed, *squares = slots
        size = jnp.sqrt(squares[0]) if squares else jnp.abs(signed)
        slots = [signed * (limit / jnp.maximum(size, limit))]
        slots += [jnp.minimum(square, limit**2) for square in squares]
    named = {slot.name: x for slot, x in zip(format_.slots, slots, strict=True)}
    scales = format_.fit_scales(named)
    row = format_.columns(scales, scales) | noise.columns(format_.streams, key, -1)
    index = block_index(slots[0], map(wrap, strides_of(slots[0].shape)), 0)
    return format_.encode(named, row, noise.draw(format_.streams, row, index)), scales
