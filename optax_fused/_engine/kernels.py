"""Calls a kernel in a way that is safe on any platform and under any transformation.

Tracing knows neither the platform nor the number of devices, but lowering does. So the
call is a primitive that picks its backend when it is lowered, and no kernel is traced
for a platform that will not run it.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from optax_fused._backends import lax as reference
from optax_fused._engine.routing import HAS_GPU_KERNEL

_MODULES = {
    ("update", "cuda"): "gpu",
    ("measure", "cuda"): "gpu_survey",
    ("update", "tpu"): "tpu",
    # XLA reads a TPU's gradients: its launches cost next to nothing there.
    ("measure", "tpu"): None,
}


@dataclasses.dataclass(frozen=True)
class Job:
    """A backend function by name, `"update"` or `"measure"`, with its static argument."""

    name: str
    static: Hashable = dataclasses.field(repr=False)
    implementation: str

    def on(self, platform: str | None, **options: Any) -> Callable[..., Any]:
        """The function for a platform's kernel, or for lax."""
        module = _MODULES.get((self.name, platform))  # type: ignore[arg-type]
        if module is None:
            return functools.partial(getattr(reference, self.name), self.static)
        # Pallas is slow to import, and most processes never need both backends.
        backend = importlib.import_module(f"optax_fused._backends.{module}")
        return functools.partial(getattr(backend, self.name), self.static, **options)


def _obstacle(job: Job, platform: str | None, axes: Any) -> str:
    if platform is None or (job.implementation, platform) == ("pallas_tpu", "cuda"):
        return "there is no such kernel for the platform that the arrays are on"
    if platform == "cuda" and not HAS_GPU_KERNEL:
        return f"the GPU kernel needs jax 0.11.2 or newer, and this is {jax.__version__}"
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    else:
        partitioned = axes.num_devices > 1
    return "the program spans several devices, and needs shardings=" if partitioned else ""


def _plain(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _lower(platform: str | None, ctx: Any, *flat: Any, job: Job, tree: Any, out: Any) -> Any:
    del out
    if obstacle := _obstacle(job, platform, ctx.module_context.axis_context):
        if job.implementation != "auto":
            raise ValueError(
                f"implementation={job.implementation!r} cannot run: {obstacle}. "
                "With implementation='auto', lax takes over."
            )
        platform = None
    function = job.on(platform)
    # Kernels refuse the types of a `shard_map`'s values, which no longer matter here.
    avals_in, avals_out = [*map(_plain, ctx.avals_in)], [*map(_plain, ctx.avals_out)]
    rule = mlir.lower_fun(lambda *flat: jax.tree.leaves(function(*tree.unflatten(flat))))
    return rule(ctx.replace(avals_in=avals_in, avals_out=avals_out), *flat)


def _run_eagerly(*flat: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_kernel_p.bind, **params))(*flat)


_kernel_p = Primitive("optax_fused_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_run_eagerly)
_kernel_p.def_abstract_eval(lambda *_, job, tree, out: out)
mlir.register_lowering(_kernel_p, functools.partial(_lower, None))
for _platform in ("cuda", "tpu"):
    mlir.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_platform)

_retype_p = Primitive("optax_fused_retype")
_retype_p.def_impl(lambda x, to: x)
_retype_p.def_abstract_eval(lambda x, to: to)
mlir.register_lowering(_retype_p, lambda ctx, x, to: [x])


def _result_types(job: Job, *args: Any) -> Any:
    jaxpr, shapes = jax.make_jaxpr(job.on(None), return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr.out_avals)


def _compiled(job: Job, *args: Any) -> Any:
    flat, tree = jax.tree.flatten(args)
    types, results = jax.tree.flatten(_result_types(job, *args))
    return jax.tree.unflatten(results, _kernel_p.bind(*flat, job=job, tree=tree, out=tuple(types)))


def _interpreted(job: Job, *args: Any) -> Any:
    use_gpu = HAS_GPU_KERNEL and job.implementation == "pallas"
    # Like the kernels, their interpreters refuse the types of a `shard_map`'s values.
    plain = jax.tree.map(lambda x: _retype_p.bind(x, to=_plain(jax.typeof(x))), args)
    results = job.on("cuda" if use_gpu else "tpu", interpret=True)(*plain)
    return jax.tree.map(lambda x, to: _retype_p.bind(x, to=to), results, _result_types(job, *args))


def call(job: Job, *args: Any) -> Any:
    """Runs the job through a kernel. Under `vmap`, `auto` batches the reference instead."""

    @jax.custom_batching.custom_vmap
    def run(*args: Any) -> Any:
        compiled = functools.partial(_compiled, job)
        if job.implementation == "auto" or jax.default_backend() != "cpu":
            return compiled(*args)
        interpreted = functools.partial(_interpreted, job)
        return lax.platform_dependent(*args, cpu=interpreted, default=compiled)

    @run.def_vmap
    def run_batched(size: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        whole = jax.tree.map(
            lambda x, is_batched: x if is_batched else lax.broadcast(x, (size,)),
            list(args),
            batched,
        )
        if job.implementation == "auto":
            results = jax.vmap(job.on(None))(*whole)
        else:
            results = lax.map(lambda one: run(*one), whole)
        return results, jax.tree.map(lambda _: True, results)

    return run(*args)
