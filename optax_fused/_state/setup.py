"""An optimizer's static choices: all that fixes the state's layout and the compiled step."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from optax_fused._common import paths
from optax_fused._common.checks import FLOAT32, is_narrow, widened
from optax_fused._common.paths import Path
from optax_fused._formats import Float32, Format
from optax_fused._pipeline.program import AVERAGE, GRAD_SUM, RESIDUAL
from optax_fused._rules import Rule
from optax_fused._rules.base import MatrixRule

VERSION = 2
DEFAULT = "default"
#: Where the default rule is for matrices, the group of the other leaves.
OTHERS = "adam"


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    rule: Rule
    format: Format
    hyperparams: tuple[str, ...]
    #: The hyperparameters that follow what `set_hyperparams` gives the default group.
    inherited: frozenset[str]
    cautious: bool
    #: `None` is stochastic where `update` is given the parameters.
    param_rounding: str | None
    frozen: bool

    @property
    def keeps_rows(self) -> bool:
        return isinstance(self.rule, MatrixRule) and self.rule.keeps_rows and not self.frozen


@dataclasses.dataclass(frozen=True)
class Setup:
    #: The default group, and then the others by name.
    groups: tuple[Group, ...]
    #: Whether the output is an update for the parameters, and not a bare direction.
    moves: bool
    skip_nonfinite: bool
    #: `None` without accumulation, and without an average.
    sum_dtype: np.dtype | None
    average_dtype: np.dtype | None
    stats: bool
    offload: bool
    implementation: str
    #: For `chain` alone: the dtype of its members' parameter-shaped state.
    member_dtype: np.dtype | None

    def group(self, name: str) -> Group:
        return next(group for group in self.groups if group.name == name)

    @property
    def clips(self) -> bool:
        return "clip_norm" in self.groups[0].hyperparams

    def _fields(self, group: Group, dtype: np.dtype, compensated: bool) -> dict[str, np.dtype]:
        fields = group.format.fields(dtype)
        if compensated and group.param_rounding == "compensated":
            fields[RESIDUAL] = np.dtype(np.int16)
        for name, own in (GRAD_SUM, self.sum_dtype), (AVERAGE, self.average_dtype):
            if own is not None:
                fields[name] = own if is_narrow(own) else dtype
        return fields

    def leaf_fields(self, group: Group, path: Path, dtype: np.dtype) -> dict[str, np.dtype]:
        """The arrays that a parameter of `dtype` has in this group."""
        if dtype.itemsize < 2:
            raise TypeError(
                f"The parameter {paths.show(path)} is {dtype}, too narrow to accumulate updates. "
                "Keep it in bfloat16 or wider, and cast it where the model uses it."
            )
        if isinstance(group.rule, MatrixRule):
            group.rule.check_leaf(paths.show(path), dtype)
        fields = self._fields(group, widened(dtype), is_narrow(dtype))
        is_plain = group.format == Float32(group.format.slots)
        if jnp.issubdtype(dtype, jnp.complexfloating) and (
            not is_plain or any(map(is_narrow, fields.values()))
        ):
            raise TypeError(
                f"The parameter {paths.show(path)} is {dtype}, which a narrow format cannot hold. "
                "Put it in a group with moments='float32', and ask for no narrow dtype."
            )
        return fields

    @property
    def field_names(self) -> list[str]:
        """The trees of `moments`.

        They depend on the options alone: `optax.tree_map_params` finds them by calling
        `init` on a placeholder.
        """
        groups = (group for group in self.groups if not group.frozen)
        return sorted({name for group in groups for name in self._fields(group, FLOAT32, True)})

    @property
    def scale_names(self) -> list[str]:
        groups = (group for group in self.groups if not group.frozen)
        return sorted({name for group in groups for name in group.format.scale_names})

    def is_listed(self, group: Group, dtype: np.dtype) -> bool:
        """Whether the state's vectors have an entry for a trained parameter of `dtype`."""
        return self.stats or bool(self._fields(group, FLOAT32, is_narrow(dtype)))

    @property
    def lists_leaves(self) -> bool:
        """Whether `stats` needs a tree of the leaves, as some have no moments to show them."""
        groups = (group for group in self.groups if not group.frozen)
        return self.stats and not all(self._fields(group, FLOAT32, False) for group in groups)

    @property
    def key(self) -> str:
        """Names the layout. Flax ignores spare keys when it restores, but not a missing one."""
        rules = dict.fromkeys(group.rule.name for group in self.groups)
        groups = (group.name for group in self.groups)
        marks = ["stats"] * self.stats + ["rows"] * any(g.keeps_rows for g in self.groups)
        return "+".join([f"v{VERSION}", *rules, *self.field_names, *groups, *marks])
