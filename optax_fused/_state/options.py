"""A constructor's arguments, checked and resolved for each group."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._formats import FORMATS, Format
from optax_fused._formats.float32 import NARROW_DTYPES, Float32
from optax_fused._rule import rounding
from optax_fused._state import hyperparams, paths
from optax_fused._state.checks import check_choice, check_scalar
from optax_fused._state.paths import Path

DEFAULT = "default"
IMPLEMENTATIONS = ("auto", "pallas", "lax", "pallas_tpu")
#: Hyperparameters that each group has. `clip_norm` belongs to the default group alone.
NUMBERS = ("learning_rate", "b1", "b2", "eps", "eps_root", "weight_decay")
_FLAGS = ("nesterov", "amsgrad", "cautious_weight_decay", "bias_correction")
_CHOICES = ("moments", "mu_dtype", "param_rounding")


@dataclasses.dataclass(frozen=True)
class Group:
    hyperparams: dict[str, hyperparams.Value]
    #: The hyperparameters that follow the default group's.
    inherited: frozenset[str]
    format: Format
    nesterov: bool
    cautious: bool
    bias_correction: bool
    #: `None` is stochastic where `update` is given the parameters.
    param_rounding: str | None


@dataclasses.dataclass(frozen=True)
class Options:
    groups: dict[str, Group]
    labels: Any
    mask: Any
    skip_nonfinite: bool
    seed: Any
    shardings: Any
    implementation: str

    def group_names(self, params: Any, wanted: Collection[Path]) -> dict[Path, str]:
        """The group of each wanted leaf."""
        if self.labels is None:
            return dict.fromkeys(wanted, DEFAULT)
        names = paths.spread("labels", self.labels, params, wanted)
        for path, name in names.items():
            check_choice(f"group in labels, at {paths.show(path)}", name, self.groups)
        return names


def _check_bool(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {value!r}.")


def _format(moments: str, mu_dtype: Any, amsgrad: bool) -> Format:
    check_choice("moments", moments, FORMATS)
    if mu_dtype is None:
        return FORMATS[moments](amsgrad)
    if moments != Float32.name:
        raise ValueError(
            f"mu_dtype={mu_dtype!r} conflicts with moments={moments!r}, which fixes how both "
            "moments are stored. Leave mu_dtype out."
        )
    dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(mu_dtype))
    check_choice("mu_dtype", dtype.name, (*map(str, NARROW_DTYPES), "float32", "float64"))
    return Float32(amsgrad, dtype)


def _group(settings: Mapping[str, Any], own: Collection[str]) -> Group:
    numbers = {name: settings[name] for name in (*NUMBERS, "clip_norm") if name in settings}
    for name, value in numbers.items():
        hyperparams.check(name, value)
    hyperparams.check_denominator(numbers["eps"], numbers["eps_root"])
    for name in _FLAGS:
        _check_bool(name, settings.get(name, False))
    if settings.get("param_rounding") is not None:
        check_choice("param_rounding", settings["param_rounding"], rounding.MODES)
    return Group(
        hyperparams=numbers,
        inherited=frozenset(numbers.keys() - own),
        format=_format(settings["moments"], settings["mu_dtype"], bool(settings["amsgrad"])),
        nesterov=bool(settings["nesterov"]),
        cautious=bool(settings.get("cautious_weight_decay")),
        bias_correction=bool(settings["bias_correction"]),
        param_rounding=settings.get("param_rounding"),
    )


def resolve(arguments: Mapping[str, Any]) -> Options:
    """Checks all the arguments of `adamw`, `adam` or `scale_by_adam`."""
    shared = {name: arguments[name] for name in NUMBERS + _FLAGS + _CHOICES if name in arguments}
    clip = {} if arguments["clip_norm"] is None else {"clip_norm": arguments["clip_norm"]}
    groups = {DEFAULT: _group(shared | clip, own=shared | clip)}

    named, labels = arguments["groups"] or {}, arguments["labels"]
    if not isinstance(named, Mapping) or not all(
        isinstance(name, str) and isinstance(own, Mapping) for name, own in named.items()
    ):
        raise TypeError(f"groups is {named!r}. Pass a dict like {{'bias': {{'b1': 0.8}}}}.")
    if named and labels is None:
        raise ValueError(
            f"groups has {list(named)}, but labels is None, so no parameter is in them. "
            "Pass labels: a tree prefix of group names, or a function that returns one."
        )
    for name, own in named.items():
        for option in own:
            check_choice(f"option in groups[{name!r}]", option, shared)
        extra = clip if name == DEFAULT else {}
        try:
            groups[name] = _group({**shared, **own, **extra}, own={**own, **extra})
        except (TypeError, ValueError) as error:
            raise type(error)(f"In groups[{name!r}]: {error}") from None

    check_choice("implementation", arguments["implementation"], IMPLEMENTATIONS)
    _check_bool("skip_nonfinite", arguments["skip_nonfinite"])
    wanted = "an integer in [0, 2**32)"
    check_scalar("seed", arguments["seed"], wanted, lambda x: x.is_integer() and 0 <= x < 2**32)
    return Options(
        groups=groups,
        labels=labels,
        mask=arguments.get("mask"),
        skip_nonfinite=bool(arguments["skip_nonfinite"]),
        seed=arguments["seed"],
        shardings=arguments["shardings"],
        implementation=arguments["implementation"],
    )
