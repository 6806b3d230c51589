"""The optimizers that are timed, by name.

A name is `optimizer/parameter dtype/interface`. The optimizer is `optax` or one of our moment
formats, after `lion-`, `sgd-`, `muon-` or `adabelief-` if it is no AdamW. The interface is `step`,
`update`, or our Flax `TrainState` or `Optimizer`. Then come any of `+clip`, `+guards` (clipping and
the overflow check), `+accumulate` (8 calls), `+ema`, `+offload`, and for ours `+stats`,
`+compensated`, `+lax` and `+pallas`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import optax_fused as of
from examples.benchmarks.interfaces import INTERFACES, Interface

CYCLE, DECAY = 8, 0.999
_DTYPES = {"f32": jnp.float32, "bf16": jnp.bfloat16}


def _matrices(params: Any) -> Any:
    """Muon takes the matrices, and the stacks of them."""
    numbers = optax.contrib.MuonDimensionNumbers(-2, -1)
    return jax.tree.map(lambda p: numbers if p.ndim in (2, 3) else None, params)


#: Optax's constructor, and ours.
_RULES: dict[str, tuple[Any, Any]] = {
    "": (optax.adamw, of.adamw),
    "lion": (optax.lion, of.lion),
    "sgd": tuple(functools.partial(library.sgd, momentum=0.9) for library in (optax, of)),
    "muon": tuple(
        functools.partial(library.muon, muon_weight_dimension_numbers=_matrices)
        for library in (optax.contrib, of)
    ),
    "adabelief": (optax.adabelief, lambda rate, **own: of.chain(optax.adabelief(rate), **own)),
}
#: Optax has a form of these. A sum and an average have the parameters' dtype.
_SHARED: dict[str, dict[str, Any]] = {
    "clip": {"clip_norm": 1.0},
    "guards": {"clip_norm": 1.0, "skip_nonfinite": True},
    "accumulate": {"accumulate": CYCLE},
    "ema": {"ema": DECAY},
    "offload": {"offload": True},
}
_EXTRAS = _SHARED | {
    "stats": {"stats": True},
    "compensated": {"param_rounding": "compensated"},
    "lax": {"implementation": "lax"},
    "pallas": {"implementation": "pallas"},
}

BASELINE = "optax/f32/update"
BASIC = [BASELINE, "float32/f32/step", "float32/f32/update", "packed16/bf16/step"]
GUARDED = ["optax/f32/update+guards", "float32/f32/step+guards", "packed16/bf16/step+guards"]
FORMATS = [
    "optax/bf16/update",
    "packed16/bf16/update",
    "packed16/f32/step",
    "packed16/f32/update",
    "packed16/bf16/step+compensated",
    "bfloat16/bf16/step",
    "float8/bf16/step",
]
RULES = [
    *(
        f"{rule}-{case}"
        for rule in ("lion", "sgd", "adabelief")
        for case in ("optax/f32/update", "optax/bf16/update", "bfloat16/bf16/step")
    ),
    "lion-optax/f32/update+clip",
    "lion-optax/bf16/update+clip",
    "lion-float8/bf16/step+clip",
]
MUON = ["muon-optax/f32/update", "muon-bfloat16/bf16/step"]
MUON_IN_FLOAT32 = ["muon-optax/f32/update", "muon-float32/f32/step", "muon-float32/f32/update"]
LOOP = [
    "optax/f32/update+clip+accumulate",
    "float32/f32/step+clip+accumulate",
    "packed16/bf16/step+clip+accumulate",
    "optax/f32/update+ema",
    "packed16/bf16/step+ema",
    "optax/f32/update+offload",
    "packed16/bf16/step+offload",
    "optax/f32/update+clip",
    *(
        f"{case}/step+clip{stats}"
        for case in ("float32/f32", "packed16/bf16")
        for stats in ("", "+stats")
    ),
]
#: The cases of each tree.
SUITE = {
    "llama1b": BASIC + FORMATS + GUARDED + RULES + LOOP,
    "gpt2": BASIC + GUARDED,
    "lora": [*BASIC, "lion-optax/f32/update", "lion-float32/f32/step"],
    **dict.fromkeys(("tiny", "resnet50", "vit", "stacked", "experts", "mlp"), BASIC),
}
MUON_SUITE = {
    "llama1b-hidden": [
        *MUON,
        "muon-optax/bf16/update",
        "muon-float32/f32/step",
        "muon-bfloat16/bf16/update",
        "muon-bfloat16/bf16/step+lax",
        "muon-float8/bf16/step",
    ],
    "gpt2-hidden": [*MUON, "muon-optax/bf16/update"],
    **dict.fromkeys(("stacked", "experts-small", "vit", "odd", "lora-small"), MUON_IN_FLOAT32),
}
_FEATURES = [
    ("lion-", "float8", "+clip"),
    ("sgd-", "bfloat16", ""),
    ("adabelief-", "bfloat16", ""),
    ("muon-", "bfloat16", ""),
    ("", "packed16", "+clip+accumulate"),
    ("", "packed16", "+ema"),
    ("", "packed16", "+clip+stats"),
    ("", "packed16", "+offload"),
]
#: Each feature through each interface, on two trees that nothing is tuned to. In this order,
#: Muon's cases compile in different processes.
FEATURES = [rule + BASELINE + extras.removesuffix("+stats") for rule, _, extras in _FEATURES] + [
    f"{rule}{moments}/bf16/{interface}{extras}"
    for interface in INTERFACES
    for rule, moments, extras in _FEATURES
]
FEATURES += [
    "muon-optax/f32/Optimizer",
    "optax/f32/Optimizer+clip+accumulate",
    "optax/f32/Optimizer+offload",
]
SUITES = {
    "main": SUITE,
    "muon": MUON_SUITE,
    "features": dict.fromkeys(("unet", "bert-large"), FEATURES),
}


class Case(NamedTuple):
    tx: optax.GradientTransformation
    dtype: Any
    interface: Interface
    #: How often a step must read the gradients, if memory on the device is what limits it.
    gradient_reads: int | None
    #: The name of the same work in Optax, in float32.
    baseline: str


def _averaged(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, own = inner.update(grads, state[0], params)
        new = optax.apply_updates(params, updates)
        return updates, (own, optax.incremental_update(new, state[1], 1 - DECAY))

    return optax.GradientTransformation(
        lambda p: (inner.init(p), jax.tree.map(jnp.copy, p)), update
    )


def _offloaded(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    def update(grads: Any, state: Any, params: Any) -> Any:
        updates, state = inner.update(grads, jax.device_put(state, jax.memory.Space.Device), params)
        return updates, jax.device_put(state, jax.memory.Space.Host)

    return optax.GradientTransformation(
        lambda params: jax.device_put(inner.init(params), jax.memory.Space.Host), update
    )


def _in_optax(tx: Any, extras: list[str]) -> Any:
    wrappers = {
        "clip": lambda tx: optax.chain(optax.clip_by_global_norm(1.0), tx),
        "guards": lambda tx: optax.apply_if_finite(wrappers["clip"](tx), 5),
        "accumulate": lambda tx: optax.MultiSteps(tx, CYCLE),
        "ema": _averaged,
        "offload": _offloaded,
    }
    return functools.reduce(lambda tx, extra: wrappers[extra](tx), extras, tx)


def parse(name: str) -> Case:
    head, *extras = name.split("+")
    optimizer, dtype, interface = head.split("/")
    rule, dash, moments = optimizer.rpartition("-")
    theirs, ours = _RULES[rule]
    if moments == "optax":
        tx = _in_optax(theirs(1e-3), extras)
    else:
        options = {key: value for extra in extras for key, value in _EXTRAS[extra].items()}
        options |= {
            f"{key}_dtype": _DTYPES[dtype] for key in ("accumulate", "ema") if key in options
        }
        tx = ours(1e-3, moments=moments, **options)

    reads = 2 if {"clip", "guards", "stats"} & {*extras} or moments == "float8" else 1
    by_wall = bool({"accumulate", "offload"} & {*extras}) or rule == "muon"
    # Wall time includes the flattening of an NNX model, which Optax's users pay for too.
    baseline = "optax/f32/Optimizer" if by_wall and interface == "Optimizer" else BASELINE
    return Case(
        tx,
        _DTYPES[dtype],
        INTERFACES[interface](tx),
        None if by_wall else reads,
        "+".join([rule + dash + baseline, *(extra for extra in extras if extra in _SHARED)]),
    )
