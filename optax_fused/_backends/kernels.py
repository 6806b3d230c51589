"""Calls a kernel in a way that is safe on any platform and under any transformation.

Tracing knows neither the platform nor the number of devices, but lowering does. So the
call picks its backend when it is lowered, and no kernel is traced for a platform that
will not run it.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from optax_fused._backends import routing
from optax_fused._backends.base import Leaf, Results, Table, Task
from optax_fused._common import unstable

_MODULES = {"cuda": "gpu.leaves", "tpu": "tpu", None: "lax"}


@dataclasses.dataclass(frozen=True)
class _Backends:
    """The tasks, on whichever backend suits a target."""

    tasks: tuple[Task, ...] = dataclasses.field(repr=False)
    implementation: str

    def on(self, kernel: str | None, **options: Any) -> Callable[..., Results]:
        # Pallas is slow to import, and most processes never need both kernels.
        backend = importlib.import_module(f"optax_fused._backends.{_MODULES[kernel]}")
        return functools.partial(backend.run, self.tasks, **options)

    def __call__(self, target: unstable.Target) -> Callable[..., Results]:
        return self.on(routing.kernel_for(self.implementation, target))


def run(tasks: tuple[Task, ...], implementation: str, table: Table, leaves: list[Leaf]) -> Results:
    """Runs the tasks through a kernel. Under `vmap`, `auto` batches the reference instead."""
    backends = _Backends(tasks, implementation)
    reference = backends.on(None)

    @jax.custom_batching.custom_vmap
    def call(*args: Any) -> Any:
        compiled = functools.partial(unstable.call_when_lowered, backends, reference)
        if (kernel := routing.interpreted_kernel(implementation)) is None:
            return compiled(*args)
        # XLA runs the interpreters. Like the kernels, they refuse the types of a `shard_map`.
        for_xla = tuple(task._replace(program=task.program.for_xla()) for task in tasks)
        interpreter = _Backends(for_xla, implementation).on(kernel, interpret=True)
        interpreted = functools.partial(unstable.call_untyped, interpreter, reference)
        return lax.platform_dependent(*args, cpu=interpreted, default=compiled)

    @call.def_vmap
    def call_batched(size: int, batched: Any, *args: Any) -> tuple[Any, Any]:
        whole = jax.tree.map(
            lambda x, is_batched: x if is_batched else lax.broadcast(x, (size,)),
            list(args),
            batched,
        )
        if implementation == "auto":
            results = jax.vmap(reference)(*whole)
        else:
            results = lax.map(lambda one: call(*one), whole)
        return results, jax.tree.map(lambda _: True, results)

    return call(table, leaves)  # type: ignore[no-any-return]
