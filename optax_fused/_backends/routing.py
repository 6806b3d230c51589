"""Which backend takes which leaf, and why. Every such choice is made here."""

import math
import os
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._backends.gpu.launches import LANES, PRODUCT_TILE
from optax_fused._common import paths
from optax_fused._common.checks import is_narrow
from optax_fused._common.paths import Path
from optax_fused._common.unstable import Target
from optax_fused._pipeline.program import Program
from optax_fused._sharding.layout import Layout

IMPLEMENTATIONS = ("auto", "pallas", "lax", "pallas_tpu")
HAS_GPU_KERNEL = jax.__version_info__ >= (0, 11, 2)

_KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
#: From this size on, a launch's fixed cost is a small part of a leaf's time.
_LARGE = 3 * 2**20
_SMALL, _TINY, _PACKED = 2**20, 2**17, 2**14
_SEVERAL, _CROWD = 8, 32
#: The product kernel wins if, with its padding, it computes at most this share of a product.
_PRODUCT_SHARE = 1.2
_OLD_JAX = f"the GPU kernel needs jax 0.11.2 or newer, and this is {jax.__version__}"


class Tree(NamedTuple):
    """What the choice for one leaf needs to know of the others."""

    #: Whether it has so many small leaves that their launches and their compilation matter.
    is_crowded: bool
    #: How many are small enough to pack. It takes several to repay the copies in and out.
    packable: int

    @classmethod
    def of(cls, sizes: Iterable[int]) -> "Tree":
        sizes = list(sizes)
        tiny, packable = (sum(size <= most for size in sizes) for most in (_TINY, _PACKED))
        return cls(tiny >= _CROWD, packable)


class Device(NamedTuple):
    platform: str
    kind: str
    #: An NVIDIA GPU's compute capability, or else 0.
    capability: float


def local_device() -> Device:
    device = jax.local_devices()[0]
    # Other makers' GPUs have a name here, such as "gfx942".
    capability = str(getattr(device, "compute_capability", ""))
    number = float(capability) if capability[:1].isdigit() else 0.0
    return Device(device.platform, device.device_kind, number)


def local_platform() -> str:
    """As lowering names it."""
    device = local_device()
    return (
        ("cuda" if device.capability else "rocm") if device.platform == "gpu" else device.platform
    )


def _untuned() -> str:
    """Why `auto` uses no kernel on this machine, if it does not."""
    device = local_device()
    if device.platform == "tpu":
        return "the TPU kernel has not been timed on hardware"
    if device.capability != 9.0:
        return f"the kernel is for Hopper GPUs, and this is {device.kind}"
    return "" if HAS_GPU_KERNEL else _OLD_JAX


def reason_for_lax(
    implementation: str,
    path: Path,
    shape: tuple[int, ...],
    grad_dtype: np.dtype,
    program: Program,
    layout: Layout,
    tree: Tree,
    *,
    input_is_fused: bool = False,
    in_branch: bool = False,
) -> str:
    """Why lax runs the program on a leaf of `shape`, or `""` if a kernel does.

    Args:
      implementation: What the user asked for.
      path: The leaf, for errors.
      shape: Its shape.
      grad_dtype: The dtype of its gradient.
      program: The pass over it.
      layout: How it is sharded.
      tree: The other leaves.
      input_is_fused: Whether XLA makes one of its inputs just before the pass.
      in_branch: Whether the pass runs under a `lax.cond`.
    """
    if implementation == "lax":
        return "as requested"
    size = math.prod(layout.shard_shape(shape))
    if not size:
        return "the leaf is empty"

    obstacle = ""
    if program.dtype != jnp.float32 or grad_dtype not in _KERNEL_DTYPES:
        odd = grad_dtype if program.dtype == jnp.float32 else program.dtype
        obstacle = f"the kernels do not take {odd}"
    elif layout.inner is None:
        obstacle = "an Auto mesh hides the layout; pass shardings="
    if implementation != "auto":
        if obstacle:
            raise ValueError(
                f"implementation={implementation!r} cannot update {paths.show(path)}: "
                f"{obstacle}. With implementation='auto', such leaves go through lax."
            )
        return ""

    if reason := obstacle or _untuned():
        return reason
    if input_is_fused:
        return "XLA fuses it with what computes its input"
    # XLA copies what it both rewrites and reduces, and fuses nothing into a branch.
    xla_is_slow = in_branch or bool(program.writes and program.totals)
    if size >= _LARGE and grad_dtype == jnp.float32 and not xla_is_slow:
        return "large float32 gradient: XLA is as fast, and fuses what produces it"
    if size < _LARGE and size % LANES:
        return f"small, and no multiple of {LANES}: padding would cost launches"
    if size <= _PACKED and not tree.is_crowded and not program.streams:
        return "one of a few small leaves, which share XLA's launches"
    # Behind `update`, a kernel writes updates for `apply_updates` to read again, where
    # lax fuses with it. That is worth it only to spare XLA a long program on a small leaf,
    # or any program on a crowd of them.
    spares_xla = xla_is_slow or size <= (_SMALL if program.streams else _TINY * tree.is_crowded)
    if program.update_dtype is not None and not spares_xla:
        return "XLA fuses it with apply_updates"
    return ""


def arrangement(
    implementation: str, size: int, layout: Layout, program: Program, tree: Tree, masked: bool
) -> str:
    """How lax takes a leaf: `"apart"`, `"packed"` with other small ones, or `"in turn"`."""
    if implementation == "lax" or not size or not layout.is_on_one_device:
        return "apart"
    platform = local_device().platform
    if platform == "gpu":
        # Apart, each total of each leaf takes a launch, and XLA copies what it also rewrites.
        pays = not program.writes or (program.totals and tree.packable >= _SEVERAL)
        return "packed" if size <= _PACKED and pays else "apart"
    if platform != "cpu":
        return "apart"
    if size <= _PACKED and tree.packable >= _CROWD:
        return "packed"
    has_temporaries = program.totals or (len(program.writes) > 1 and program.rereads(masked))
    return "in turn" if has_temporaries and size > _PACKED else "apart"


def joins_update(implementation: str, by_kernel: bool, in_branch: bool) -> bool:
    """Whether `apply_updates` will take a launch for a leaf, as it cannot fuse with the step."""
    is_apart = by_kernel or (in_branch and implementation != "lax")
    return is_apart and local_device().platform == "gpu"


def reason_for_lax_products(implementation: str, side: int, dtype: np.dtype) -> str:
    """Why lax takes the symmetric products with this side, or `""` if the Hopper kernel does."""
    if implementation == "lax":
        return "as requested"
    if not is_narrow(dtype):
        return "the kernel is for 16 bits"
    device = local_device()
    if implementation == "pallas_tpu" or (device.platform == "gpu" and device.capability != 9.0):
        return "the kernel is for Hopper GPUs"
    if implementation != "auto":
        return ""
    # The kernel pads to whole tiles, of which it leaves out those above the diagonal.
    bands = -(-side // PRODUCT_TILE)
    share = bands * (bands + 1) / 2 * (PRODUCT_TILE / side) ** 2
    return _untuned() or ("XLA is faster at this size" if share > _PRODUCT_SHARE else "")


def fuses_stack(implementation: str, size: int, layout: Layout, dtype: np.dtype) -> bool:
    """Whether the GPU kernel writes matrices of `size` elements into their stack, and reads it."""
    has_kernel = not _untuned() if implementation == "auto" else implementation == "pallas"
    fits = size % LANES == 0 and size < 2**31 and dtype in _KERNEL_DTYPES
    return has_kernel and layout.is_on_one_device and fits


def processors_for_products(interpret: bool) -> int:
    """How many blocks of the product kernel run at once."""
    if not interpret:
        return getattr(jax.local_devices()[0], "core_count", 132)
    mesh = jax.sharding.get_abstract_mesh()
    # The interpreter runs each warpgroup on a thread of XLA's, and with too few would hang.
    threads = max(len(os.sched_getaffinity(0)), jax.local_device_count())
    if threads < 8 or (not mesh.empty and mesh.size > 1):
        raise ValueError(
            "implementation='pallas' cannot interpret the kernel for 16-bit matrix products "
            f"on a mesh, or with fewer than 8 threads, and XLA has {threads}. Set "
            "JAX_NUM_CPU_DEVICES=8 and use one of them, or pass implementation='auto'."
        )
    return 4


def kernel_for(implementation: str, target: Target) -> str | None:
    """The kernel, `"cuda"` or `"tpu"`, for a program that is being lowered. `None` is lax.

    A program can turn out to be for other devices than those that tracing saw.
    """
    device = local_device()
    if target.platform is None or (implementation, target.platform) == ("pallas_tpu", "cuda"):
        obstacle = "there is no such kernel for the platform that the arrays are on"
    elif target.platform == "cuda" and not HAS_GPU_KERNEL:
        obstacle = _OLD_JAX
    elif target.platform == "cuda" and device.platform == "gpu" and device.capability < 9.0:
        obstacle = f"the GPU kernel needs an NVIDIA Hopper or later, and this is {device.kind}"
    elif target.partitioned:
        obstacle = "the program spans several devices, and needs shardings="
    else:
        return target.platform if implementation != "auto" or target.platform == "cuda" else None
    if implementation == "auto":
        return None
    raise ValueError(
        f"implementation={implementation!r} cannot run: {obstacle}. "
        "With implementation='auto', lax takes over."
    )


def interpreted_kernel(implementation: str) -> str | None:
    """The kernel to interpret, if one is asked for on a machine that has only CPUs."""
    if implementation == "auto" or local_device().platform != "cpu":
        return None
    return "cuda" if HAS_GPU_KERNEL and implementation == "pallas" else "tpu"
