"""Every use of JAX's interfaces that may change between versions, Pallas apart.

They serve two needs: choosing code when a program is lowered, and finding our optimizers
in the traced program of a chain or a wrapper, which hides them from Python.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir


class Target(NamedTuple):
    """What lowering knows, and tracing does not."""

    #: `"cuda"`, `"tpu"`, or `None` for any other.
    platform: str | None
    #: Whether the compiler will split the code over several devices.
    partitioned: bool


def _plain(aval: Any) -> Any:
    return jax.core.ShapedArray(aval.shape, aval.dtype)


def _lower(platform: str | None, ctx: Any, *flat: Any, choose: Any, tree: Any, out: Any) -> Any:
    del out
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        partitioned = any(n > 1 for a, n in axes.mesh.shape.items() if a not in axes.manual_axes)
    else:
        partitioned = axes.num_devices > 1
    function = choose(Target(platform, partitioned))
    # Kernels refuse the types of a `shard_map`'s values, which no longer matter here.
    avals_in, avals_out = [*map(_plain, ctx.avals_in)], [*map(_plain, ctx.avals_out)]
    rule = mlir.lower_fun(lambda *flat: jax.tree.leaves(function(*tree.unflatten(flat))))
    # JAX's check takes the references that any kernel's branches close over for leaks.
    with jax.check_tracer_leaks(False):
        return rule(ctx.replace(avals_in=avals_in, avals_out=avals_out), *flat)


def _run_eagerly(*flat: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_late_p.bind, **params))(*flat)


_late_p = core.Primitive("optax_fused_kernel")
_late_p.multiple_results = True
_late_p.def_impl(_run_eagerly)
_late_p.def_abstract_eval(lambda *_, choose, tree, out: out)
mlir.register_lowering(_late_p, functools.partial(_lower, None))
for _platform in ("cuda", "tpu"):
    mlir.register_lowering(_late_p, functools.partial(_lower, _platform), platform=_platform)

_retype_p = core.Primitive("optax_fused_retype")
_retype_p.def_impl(lambda x, to: x)
_retype_p.def_abstract_eval(lambda x, to: to)
mlir.register_lowering(_retype_p, lambda ctx, x, to: [x])


def _result_types(model: Callable[..., Any], *args: Any) -> tuple[list[Any], Any]:
    jaxpr, shapes = jax.make_jaxpr(model, return_shape=True)(*args)
    return jaxpr.out_avals, jax.tree.structure(shapes)


def call_when_lowered(choose: Hashable, model: Callable[..., Any], *args: Any) -> Any:
    """`choose(target)(*args)`, whose results have the types of `model(*args)`."""
    flat, tree = jax.tree.flatten(args)
    types, results = _result_types(model, *args)
    return results.unflatten(_late_p.bind(*flat, choose=choose, tree=tree, out=tuple(types)))


def call_untyped(function: Callable[..., Any], model: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, with the mesh hidden from it, and typed like `model(*args)`."""
    plain = jax.tree.map(lambda x: _retype_p.bind(x, to=_plain(jax.typeof(x))), args)
    types, results = _result_types(model, *args)
    pairs = zip(jax.tree.leaves(function(*plain)), types, strict=True)
    return results.unflatten([_retype_p.bind(x, to=to) for x, to in pairs])


def _transformed(*_: Any, note: Any) -> tuple[list[Any], list[Any]]:
    """Under `vmap` or `grad`, a note stays, but its values are no longer the same."""
    return _note_p.bind(note=note), []


_note_p = core.Primitive("optax_fused_note")
_note_p.multiple_results = True
_note_p.def_impl(lambda *_, note: [])
_note_p.def_abstract_eval(lambda *_, note: [])
mlir.register_lowering(_note_p, lambda ctx, *_, note: [])
ad.primitive_jvps[_note_p] = _transformed
batching.fancy_primitive_batchers[_note_p] = _transformed


def leave_note(note: Hashable, *values: Any) -> None:
    """Leaves `note` in the program that is being traced. It compiles to nothing."""
    _note_p.bind(*values, note=note)


def _notes(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if equation.primitive is _note_p:
            yield equation.params["note"]
        for inner in core.jaxprs_in_params(equation.params):
            yield from _notes(inner)


class Recording:
    """The traced program of a function from arrays to a list of arrays.

    Its values are opaque names, which are equal for the very same value.
    """

    def __init__(self, function: Callable[..., Sequence[Any]], *args: Any) -> None:
        closed = jax.make_jaxpr(function)(*args)
        self._jaxpr, self._waiting = closed.jaxpr, closed.jaxpr.eqns
        inputs = *self._jaxpr.constvars, *self._jaxpr.invars
        self._known = dict(zip(inputs, (*closed.consts, *jax.tree.leaves(args)), strict=True))
        self._atoms: dict[int, Any] = {}
        self.outputs = self._names(self._jaxpr.outvars)

    def _names(self, atoms: Sequence[Any]) -> list[int]:
        self._atoms |= {id(atom): atom for atom in atoms}
        return [*map(id, atoms)]

    def notes(self) -> list[Any]:
        """Every note, however deep in other functions."""
        return list(_notes(self._jaxpr))

    def outer_notes(self) -> list[tuple[Any, list[int]]]:
        """The notes that are inside no `jit`, loop or branch, each with its values."""
        found = (e for e in self._jaxpr.eqns if e.primitive is _note_p)
        return [(e.params["note"], self._names(e.invars)) for e in found]

    def is_read(self, values: Collection[int]) -> bool:
        """Whether the program computes anything from one of these values."""
        equations = (e for e in self._jaxpr.eqns if e.primitive is not _note_p)
        return any(id(atom) in values for e in equations for atom in e.invars)

    def run(self, wanted: Sequence[int], without: Collection[int] = ()) -> dict[int, Any]:
        """The wanted values, leaving out whatever computes those in `without`."""
        equations = [
            e
            for e in self._jaxpr.eqns
            if not any(id(atom) in without for atom in (*e.invars, *e.outvars))
        ]
        outputs = [self._atoms[name] for name in wanted]
        found = self._evaluate(equations, self._known, outputs)
        return dict(zip(wanted, found, strict=True))

    def run_further(self, wanted: Sequence[int] | None, arguments: Mapping[int, Any]) -> list[Any]:
        """Runs only what the wanted values need and no earlier call has run, or else all the rest.

        `arguments` replace the function's own, by position, from now on.
        """
        self._known |= {self._jaxpr.invars[number]: x for number, x in arguments.items()}
        outputs = [self._atoms[name] for name in (self.outputs if wanted is None else wanted)]
        needed, now, later = {*map(id, outputs)}, [], []
        for equation in reversed(self._waiting):
            if wanted is None or any(id(atom) in needed for atom in equation.outvars):
                now.append(equation)
                needed.update(map(id, equation.invars))
            else:
                later.append(equation)
        self._waiting = later[::-1]
        made = [x for e in now for x in e.outvars if not isinstance(x, core.DropVar)]
        read = {x: value for x, value in self._known.items() if id(x) in needed}
        found = self._evaluate(now[::-1], read, [*made, *outputs])
        self._known |= zip(made, found, strict=False)
        return found[len(made) :]

    def _evaluate(
        self, equations: list[Any], known: dict[Any, Any], outputs: list[Any]
    ) -> list[Any]:
        jaxpr = core.Jaxpr(
            [], [*known], outputs, equations, debug_info=self._jaxpr.debug_info.with_unknown_names()
        )
        return jax.core.eval_jaxpr(jaxpr, [], *known.values())  # type: ignore[no-any-return]
