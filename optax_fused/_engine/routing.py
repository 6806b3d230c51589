"""Which backend takes which leaf, and why."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._backends.gpu_launches import LANES
from optax_fused._engine.layout import Layout
from optax_fused._rule.adam import Rule
from optax_fused._state import paths
from optax_fused._state.paths import Path

HAS_GPU_KERNEL = jax.__version_info__ >= (0, 11, 2)

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
#: From this size on, a launch's fixed cost is a small part of a leaf's time.
_LARGE = 3 * 2**20
_SMALL = 2**20


class Route(NamedTuple):
    #: Whether kernels survey and update the leaf.
    survey: bool
    kernel: bool
    #: Why lax updates the leaf.
    reason: str = ""


def _no_tuned_device() -> str:
    """Why `auto` uses no kernel on this machine, if it does not."""
    device = jax.local_devices()[0]
    if device.platform == "tpu":
        return "the TPU kernel has not been timed on hardware"
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the kernel is for Hopper GPUs, and this is {device.device_kind}"
    if not HAS_GPU_KERNEL:
        return f"the GPU kernel needs jax 0.11.2, and this is {jax.__version__}"
    return ""


def choose(
    implementation: str,
    path: Path,
    shape: tuple[int, ...],
    grad_dtype: np.dtype,
    rule: Rule,
    layout: Layout,
) -> Route:
    """The route of a leaf of `shape`."""
    dtype = rule.dtype
    if implementation == "lax":
        return Route(False, False, "as requested")
    size = math.prod(layout.shard_shape(shape))
    if not size:
        return Route(False, False, "the leaf is empty")

    obstacle = ""
    if dtype != jnp.float32 or grad_dtype not in _KERNEL_DTYPES:
        obstacle = f"the kernels do not take {grad_dtype if dtype == jnp.float32 else dtype}"
    elif layout.inner is None:
        obstacle = "an Auto mesh hides the layout; pass shardings="
    if implementation != "auto":
        if obstacle:
            raise ValueError(
                f"implementation={implementation!r} cannot update {paths.show(path)}: "
                f"{obstacle}. With implementation='auto', such leaves go through lax."
            )
        return Route(True, True)

    if reason := obstacle or _no_tuned_device():
        return Route(False, False, reason)
    if size >= _LARGE and grad_dtype == jnp.float32:
        return Route(
            False, False, "large float32 gradient: XLA is as fast, and fuses what produces it"
        )
    if size < _LARGE and size % LANES:
        return Route(
            False, False, f"small, and no multiple of {LANES}: padding would cost launches"
        )
    # Behind `update`, a kernel writes updates for `apply_updates` to read again, where
    # lax fuses with it. That is worth it only to spare XLA a long rule on a small leaf.
    if not rule.in_place and not (rule.format.stochastic and size <= _SMALL):
        return Route(True, False, "XLA fuses it with apply_updates")
    return Route(True, True)
