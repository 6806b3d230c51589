"""A constructor's arguments, checked and resolved for each group."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from optax.contrib import MuonDimensionNumbers

from optax_fused._backends.routing import IMPLEMENTATIONS
from optax_fused._common import paths
from optax_fused._common.checks import check_bool, check_choice, check_dtype, check_scalar
from optax_fused._common.paths import Path
from optax_fused._formats import FORMATS, Float32, Format
from optax_fused._formats.float32 import NARROW_DTYPES
from optax_fused._pipeline import rounding
from optax_fused._rules import RULES, Rule
from optax_fused._rules.base import Identity, MatrixRule
from optax_fused._rules.matrices import Matrices
from optax_fused._state import hyperparams
from optax_fused._state.hyperparams import Value
from optax_fused._state.setup import DEFAULT, OTHERS, Group, Setup

#: What a group may override beside its rule's own arguments, if the constructor has it.
_FOR_EACH_GROUP = (*hyperparams.OF_A_GROUP, "moments", "param_rounding", "cautious_weight_decay")


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    setup: Setup
    #: For each group, each hyperparameter as the constructor got it.
    values: dict[str, dict[str, Value]]
    labels: Any
    mask: Any
    rate_multipliers: Any
    seed: Any
    shardings: Any
    dimension_numbers: Any

    def mask_of(self, params: Any, groups: Mapping[Path, Group]) -> dict[Path, Any]:
        """Whether each leaf decays. As in Optax, the mask neither sees nor covers `OTHERS`."""
        others: set[Path] = set()
        if isinstance(self.setup.groups[0].rule, MatrixRule):
            others = {path for path, group in groups.items() if group.name == OTHERS}
            params = paths.rebuild(params, lambda p, x: optax.MaskedNode() if p in others else x)
        wanted = dict.fromkeys(path for path in groups if path not in others)
        return dict.fromkeys(groups, True) | paths.spread("mask", self.mask, params, wanted)

    def matrices_of(self, params: Any, groups: Mapping[Path, Group]) -> dict[Path, Matrices]:
        """Those leaves of a rule for matrices that are matrices, or stacks of them."""
        wanted = [p for p, g in groups.items() if isinstance(g.rule, MatrixRule) and not g.frozen]
        leaves = paths.flatten(params) if wanted else {}
        shapes = {path: np.shape(leaves[path]) for path in wanted}
        if self.dimension_numbers is None:
            numbers = {path: MuonDimensionNumbers() for path in wanted if len(shapes[path]) == 2}
        else:
            name, prefix = "muon_weight_dimension_numbers", self.dimension_numbers
            numbers = paths.spread(name, prefix, params, shapes, MuonDimensionNumbers)
        return {p: Matrices.of(p, shapes[p], x) for p, x in numbers.items() if not paths.is_hole(x)}

    def groups_of(self, params: Any, wanted: Collection[Path]) -> dict[Path, Group]:
        """The group of each wanted leaf."""
        known, names = (
            {group.name: group for group in self.setup.groups},
            dict.fromkeys(wanted, DEFAULT),
        )
        if self.labels is not None:
            names = paths.spread("labels", self.labels, params, wanted)
            for path, name in names.items():
                check_choice(f"group in labels, at {paths.show(path)}", name, known)
        groups = {path: known[name] for path, name in names.items()}
        matrices = self.matrices_of(params, groups)
        for path, group in groups.items():
            if path in matrices or group.frozen or not isinstance(group.rule, MatrixRule):
                continue
            if group.name != DEFAULT:
                raise ValueError(
                    f"{paths.show(path)} is no matrix, but the rule of its group {group.name!r} is "
                    f"{group.rule.name}. Label it for a group with another rule, such as 'adamw', "
                    "or if it is a stack, give optax_fused.muon its muon_weight_dimension_numbers."
                )
            groups[path] = known[OTHERS]
        return groups


def _float32_or_bfloat16(name: str, value: Any) -> np.dtype:
    return check_dtype(name, "float32" if value is None else value, ("float32", "bfloat16"))


def _format(rule: Rule, moments: str, dtype: Any) -> Format:
    check_choice("moments", moments, FORMATS)
    if not rule.slots:
        return Float32(())
    if not FORMATS[moments].variants(rule.slots):
        fitting = [name for name, format_ in FORMATS.items() if format_.variants(rule.slots)]
        raise ValueError(
            f"moments={moments!r} cannot store the state of {rule.name}. "
            f"Choose from {', '.join(map(repr, fitting))}."
        )
    if dtype is None:
        return FORMATS[moments](rule.slots)
    if moments != Float32.name:
        raise ValueError(
            f"{rule.dtype_argument}={dtype!r} conflicts with moments={moments!r}, which fixes "
            f"how the moments are stored. Leave {rule.dtype_argument} out."
        )
    choices = (*map(str, NARROW_DTYPES), "float32", "float64")
    return Float32(rule.slots, check_dtype(rule.dtype_argument, dtype, choices))


def _group(
    name: str, own: Mapping[str, Any], first: type[Rule], arguments: Mapping[str, Any]
) -> tuple[Group, dict[str, Value]]:
    """A group with the overrides `own`, in an optimizer whose constructor is for `first`."""
    chosen = {key: arguments[key] for key in _FOR_EACH_GROUP if key in arguments}
    can_choose = "learning_rate" in arguments
    kind = first
    if can_choose and "rule" in own:
        check_choice("rule", own["rule"], RULES)
        kind = RULES[own["rule"]]
    # Another rule's `b2` means something else, so a group that changes rule starts afresh.
    defaults = {**kind.defaults, **kind.flags()}
    chosen |= {key: arguments.get(key, x) if kind is first else x for key, x in defaults.items()}
    shared = first.shared_with_others if name == OTHERS and issubclass(first, MatrixRule) else ()
    chosen |= {key: arguments[key] for key in shared if key in chosen}
    for option in own:
        check_choice(
            f"option in groups[{name!r}]", option, [*chosen, "frozen", *["rule"] * can_choose]
        )
    chosen |= own

    rule = kind.from_arguments(chosen)
    names = [*(key for key in hyperparams.OF_A_GROUP if key in chosen), *rule.hyperparams]
    values = {key: chosen[key] for key in names}
    if name == DEFAULT:
        values |= {k: arguments[k] for k in hyperparams.SHARED if arguments.get(k) is not None}
    for key, value in values.items():
        hyperparams.check(key, value, hyperparams.range_of(key, kind))
    hyperparams.check_together(kind, values)
    for flag in "cautious_weight_decay", "frozen":
        check_bool(flag, chosen.get(flag, False))
    if chosen.get("param_rounding") is not None:
        check_choice("param_rounding", chosen["param_rounding"], rounding.MODES)

    inherited = {key for key in names if kind is first or key in (*hyperparams.OF_A_GROUP, *shared)}
    return Group(
        name=name,
        rule=rule,
        format=_format(rule, chosen.get("moments", "float32"), chosen.get(rule.dtype_argument)),
        hyperparams=tuple(values),
        inherited=frozenset(() if name == DEFAULT else inherited - own.keys()),
        cautious=bool(chosen.get("cautious_weight_decay")),
        param_rounding=chosen.get("param_rounding"),
        frozen=bool(chosen.get("frozen")),
    ), values


def _check_groups(named: Any, labels: Any, unlabelled: Collection[str]) -> None:
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and isinstance(own, Mapping) for name, own in named.items()
    ):
        raise TypeError(f"groups is {named!r}. Pass a dict like {{'bias': {{'b1': 0.8}}}}.")
    if named.keys() - unlabelled and labels is None:
        raise ValueError(
            f"groups has {list(named)}, but labels is None, so no parameter is in them. "
            "Pass labels: a tree prefix of group names, or a function that returns one."
        )
    if "rule" in named.get(DEFAULT, {}):
        raise ValueError(
            f"groups[{DEFAULT!r}] has rule={named[DEFAULT]['rule']!r}, but the constructor "
            "chooses the default group's rule. Call that rule's own constructor."
        )


def _dtype_of_option(arguments: Mapping[str, Any], option: str) -> np.dtype | None:
    """The dtype in which `accumulate` or `ema` keeps its tree, or `None` if it is off."""
    name = f"{option}_dtype"
    dtype = _float32_or_bfloat16(name, arguments.get(name))
    if arguments.get(option) is not None:
        return dtype
    if dtype != jnp.float32:
        raise ValueError(f"{name} is {dtype}, but {option} is None. Pass {option}= as well.")
    return None


def resolve(rule: type[Rule], arguments: Mapping[str, Any], others: Any = None) -> Options:
    """Checks all the arguments of a constructor. `others` are the overrides of that group."""
    arguments, member_dtype = dict(arguments), None
    if rule is Identity:
        check_choice("moments of a chain", arguments["moments"], ("float32", "bfloat16"))
        member_dtype = jnp.dtype(arguments.pop("moments"))
    named = arguments["groups"] or {}
    _check_groups(named, arguments["labels"], [OTHERS] * bool(others))
    if others:
        own = named.get(OTHERS, {})
        if own.get("rule", others["rule"]) != others["rule"]:
            raise ValueError(
                f"groups[{OTHERS!r}] has rule={own['rule']!r}, but that group's is "
                f"{others['rule']}. Label those leaves for a group of another name."
            )
        named = {**named, OTHERS: {**others, **own}}
    found = {DEFAULT: _group(DEFAULT, {}, rule, arguments)}
    for name in sorted(named):
        try:
            found[name] = _group(name, named[name], rule, arguments)
        except (TypeError, ValueError) as error:
            raise type(error)(f"In groups[{name!r}]: {error}") from None

    check_choice("implementation", arguments["implementation"], IMPLEMENTATIONS)
    for flag in "skip_nonfinite", "stats", "offload":
        check_bool(flag, arguments.get(flag, False))
    wanted = "an integer in [0, 2**32)"
    check_scalar("seed", arguments["seed"], wanted, lambda x: x.is_integer() and 0 <= x < 2**32)
    setup = Setup(
        groups=tuple(group for group, _ in found.values()),
        moves="learning_rate_scale" in arguments,
        skip_nonfinite=bool(arguments["skip_nonfinite"]),
        sum_dtype=_dtype_of_option(arguments, "accumulate"),
        average_dtype=_dtype_of_option(arguments, "ema"),
        stats=bool(arguments.get("stats")),
        offload=bool(arguments["offload"]),
        implementation=arguments["implementation"],
        member_dtype=member_dtype,
    )
    return Options(
        setup=setup,
        values={name: values for name, (_, values) in found.items()},
        labels=arguments["labels"],
        mask=arguments.get("mask"),
        rate_multipliers=arguments.get("rate_multipliers"),
        seed=arguments["seed"],
        shardings=arguments["shardings"],
        dimension_numbers=arguments.get("muon_weight_dimension_numbers"),
    )
