"""Calls a kernel in a way that is safe on any platform and under any transformation.

Tracing knows neither the platform nor the number of devices, but lowering does. So the
call picks its backend when it is lowered, and no kernel is traced for a platform that
will not run it.
"""

import abc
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
class Backends(abc.ABC):
    """One piece of work, on whichever backend suits a target."""

    implementation: str

    @abc.abstractmethod
    def on(self, kernel: str | None, **options: Any) -> Callable[..., Any]:
        """The work on the `"cuda"` or the `"tpu"` kernel, or for `None` on lax."""

    def interpreted(self, kernel: str) -> Callable[..., Any]:
        return self.on(kernel, interpret=True)

    def __call__(self, target: unstable.Target) -> Callable[..., Any]:
        return self.on(routing.kernel_for(self.implementation, target))


@dataclasses.dataclass(frozen=True)
class _ForTasks(Backends):
    tasks: tuple[Task, ...] = dataclasses.field(repr=False)

    def on(self, kernel: str | None, **options: Any) -> Callable[..., Results]:
        # Pallas is slow to import, and most processes never need both kernels.
        backend = importlib.import_module(f"optax_fused._backends.{_MODULES[kernel]}")
        return functools.partial(backend.run, self.tasks, **options)

    def interpreted(self, kernel: str) -> Callable[..., Results]:
        # XLA runs the interpreters.
        tasks = tuple(task._replace(program=task.program.for_xla()) for task in self.tasks)
        return _ForTasks(self.implementation, tasks).on(kernel, interpret=True)


def _axes(is_batched: Any) -> Any:
    return jax.tree.map(lambda flag: 0 if flag else None, is_batched)


def _batched_results(function: Callable[..., Any], axes: Any, args: Any) -> Any:
    """Which results depend on a batched argument. A caller may ask for the others unbatched."""
    found = []

    @jax.custom_batching.custom_vmap
    def look(results: Any) -> Any:
        return results

    @look.def_vmap
    def record(size: int, is_batched: Any, results: Any) -> tuple[Any, Any]:
        found.extend(is_batched)
        return results, is_batched[0]

    jax.eval_shape(jax.vmap(lambda *xs: look((function(*xs), xs)), axes), *args)
    return found[0][0]


def call(backends: Backends, *args: Any) -> Any:
    """Calls a kernel. Under `vmap`, `auto` batches the reference instead."""
    reference, implementation = backends.on(None), backends.implementation

    @jax.custom_batching.custom_vmap
    def unbatched(*args: Any) -> Any:
        compiled = functools.partial(unstable.call_when_lowered, backends, reference)
        if (kernel := routing.interpreted_kernel(implementation)) is None:
            return compiled(*args)
        # Like the kernels, the interpreters refuse the types of a `shard_map`.
        interpreted = functools.partial(
            unstable.call_untyped, backends.interpreted(kernel), reference
        )
        return lax.platform_dependent(*args, cpu=interpreted, default=compiled)

    @unbatched.def_vmap
    def batched(size: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        varies = _batched_results(reference, _axes(is_batched), args)
        if implementation == "auto" or not size:
            return jax.vmap(reference, _axes(is_batched), _axes(varies))(*args), varies
        whole = jax.tree.map(
            lambda x, flag: x if flag else lax.broadcast(x, (size,)), list(args), is_batched
        )
        results = lax.map(lambda one: unbatched(*one), whole)
        return jax.tree.map(lambda x, flag: x if flag else x[0], results, varies), varies

    return unbatched(*args)


def run(tasks: tuple[Task, ...], implementation: str, table: Table, leaves: list[Leaf]) -> Results:
    """Runs the tasks through a kernel."""
    return call(_ForTasks(implementation, tasks), table, leaves)  # type: ignore[no-any-return]
