"""Checks a step's arguments against the state, and lists what to do with each leaf."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_fused._backends.base import Leaf
from optax_fused._backends.routing import Tree
from optax_fused._common import paths
from optax_fused._common.checks import FLOAT32, is_narrow, is_traced, is_trainable
from optax_fused._common.owners import owners
from optax_fused._common.paths import Path
from optax_fused._pipeline.program import AVERAGE, GRAD, GRAD_SUM, PARAM
from optax_fused._rules.matrices import Matrices
from optax_fused._sharding import host, placement
from optax_fused._sharding import layout as layouts
from optax_fused._sharding.layout import Layout
from optax_fused._state import settings
from optax_fused._state.init import is_offloaded
from optax_fused._state.options import Options
from optax_fused._state.setup import Group, Setup
from optax_fused._state.state import FusedState, rows_key, rows_of, stored

_SAME_TREE = "Pass gradients, parameters and a state that all come from one tree."
_CONVERT = "Use optax_fused.convert_state to turn it into this optimizer's state."
_PARTIAL = "If the trained leaves have changed, use optax_fused.convert_state(..., partial=True)."


@dataclasses.dataclass(frozen=True)
class LeafPlan:
    """Everything static about one leaf's step."""

    path: Path
    #: The leaf's position in the state's vectors. One that has no arrays is past their end.
    number: int
    id: int
    group: Group
    shape: tuple[int, ...]
    grad_dtype: np.dtype
    #: `None` if `update` was given no parameters.
    param_dtype: np.dtype | None
    #: The dtype of the arithmetic.
    dtype: np.dtype
    layout: Layout
    tree: Tree
    #: False where zeros stand in for a gradient of `None`.
    has_gradient: bool = True
    offloaded: bool = False
    #: For a rule that works on whole matrices, unless the leaf is empty.
    matrices: Matrices | None = None
    #: Whether Optax, too, would add a multiple of the parameter, whatever happens at run time.
    surely_decays: bool = False


@dataclasses.dataclass(frozen=True)
class Plan:
    setup: Setup
    #: The leaves that take part, in the order of the state's vectors.
    leaves: tuple[LeafPlan, ...]
    #: The id and the group's number of each entry of the state's vectors.
    ids: tuple[int, ...]
    groups: tuple[int, ...]

    def surely(self, flags: Any) -> np.ndarray:
        """For each leaf, whether tracing shows that its flag is set. `None` sets them all."""
        return np.broadcast_to(flags is None or (not is_traced(flags) and flags), len(self.leaves))

    def with_decay(self, options: Options, mask: Any) -> "Plan":
        """The plan, with what tracing shows of the weight decay, and of its mask if it has one."""

        def decays(group: Group) -> bool:
            # Optax leaves out a decay that is a plain zero.
            rate = options.values[group.name].get("weight_decay", 0)
            return group.rule.decays_in_optax and not (isinstance(rate, int | float) and rate == 0)

        leaves = (
            dataclasses.replace(leaf, surely_decays=bool(flag) and decays(leaf.group))
            for leaf, flag in zip(self.leaves, self.surely(mask), strict=True)
        )
        return dataclasses.replace(self, leaves=tuple(leaves))

    @property
    def numbers(self) -> list[int]:
        return [leaf.number for leaf in self.leaves]

    @property
    def real_dtype(self) -> np.dtype:
        """The dtype of the scalars."""
        reals = (jnp.finfo(leaf.dtype).dtype for leaf in self.leaves)
        return max((FLOAT32, *reals), key=lambda dtype: dtype.itemsize)


def is_absent(grad: Any) -> bool:
    return paths.is_hole(grad) or getattr(grad, "dtype", None) == jax.dtypes.float0


def check_state(setup: Setup, state: Any) -> None:
    if not isinstance(state, FusedState):
        raise TypeError(
            f"state is a {type(state).__name__}, not this optimizer's state. Pass what "
            f"init returned, or if it is from another optimizer: {_CONVERT}"
        )
    found = settings.names(state.settings)
    wanted = {group.name: list(group.hyperparams) for group in setup.groups}
    if found != wanted:
        raise ValueError(
            f"The state has the hyperparameters {found}, but this optimizer {wanted}. {_CONVERT}"
        )
    if list(state.counters) != [setup.key]:
        raise ValueError(
            f"The state has the layout {', '.join(state.counters)}, but this optimizer "
            f"{setup.key}. {_CONVERT}"
        )


def _same_tree(setup: Setup) -> str:
    outside = (
        " A transformation whose gradients are unlike the parameters, such as lookahead or "
        "differentially_private_aggregate, goes outside optax_fused.chain."
    )
    return _SAME_TREE + outside * (setup.member_dtype is not None)


def _check_trees(grad_at: Mapping[Path, Any], param_at: Any, trained: Iterable[Path]) -> None:
    for path in trained:
        if param_at is not None and paths.is_hole(param_at.get(path)):
            raise ValueError(f"params lacks the leaf {paths.show(path)}. {_SAME_TREE}")
        owner = paths.nearest(path, grad_at)
        if owner is None or (owner != path and not is_absent(grad_at[owner])):
            raise ValueError(f"grads lacks the leaf {paths.show(path)}. {_SAME_TREE}")


def _groups(
    options: Options, model: Any, grad_at: Mapping[Path, Any], param_at: Any, held: Any
) -> dict[Path, Group]:
    """The group of each trained leaf, once the gradients are known to be for those."""
    _check_trees(grad_at, param_at, held)
    setup, present = options.setup, grad_at if param_at is None else param_at
    others = [p for p, grad in grad_at.items() if p not in held and not is_absent(grad)]
    # Without the parameters, a leaf with no gradient is not there to be labelled.
    known = [p for p in held if not paths.is_hole(present.get(p))]
    if any(group.frozen or not setup.is_listed(group, FLOAT32) for group in setup.groups):
        arrays = (p for p, x in present.items() if hasattr(x, "dtype") and is_trainable(x))
        known += [p for p in (*others, *arrays) if not paths.is_hole(present.get(p))]
    groups = options.groups_of(model, dict.fromkeys(known))

    for path in others:
        leaf, group = present.get(path), groups.get(path)
        if group is not None and group.frozen:
            continue
        if param_at and not paths.is_hole(leaf) and not is_trainable(leaf):
            raise TypeError(
                f"The parameter {paths.show(path)} is {getattr(leaf, 'dtype', repr(leaf))}, but "
                "has a gradient. Make it floating-point, freeze it, or pass None as its gradient."
            )
        if group is None or setup.is_listed(group, FLOAT32):
            raise ValueError(
                f"grads has the leaf {paths.show(path)}, but the state not. "
                f"{_same_tree(setup)} {_PARTIAL}"
            )
    for path in held:
        if path in groups and groups[path].frozen:
            raise ValueError(f"{paths.show(path)} is frozen, but the state trains it. {_PARTIAL}")
    unlisted = [p for p, g in groups.items() if p not in held and not g.frozen]
    _check_trees(grad_at, param_at, unlisted)
    return {path: group for path, group in groups.items() if not group.frozen}


def _arrays(setup: Setup, group: Group, path: Path, leaf: Leaf) -> tuple[Leaf, np.dtype]:
    """The leaf's arrays in the dtypes that the optimizer stores, and the arithmetic's dtype."""
    shapes = {name: np.shape(leaf[name]) for name in (GRAD, *leaf)}
    if len(set(shapes.values())) > 1:
        raise ValueError(f"The shapes at {paths.show(path)} differ: {shapes}. {_same_tree(setup)}")
    grad = jnp.result_type(leaf[GRAD])
    param = jnp.result_type(leaf.get(PARAM, leaf[GRAD]))
    if not is_trainable(leaf[GRAD]) or (grad.kind == "c" and param.kind != "c"):
        raise TypeError(
            f"The gradient of {paths.show(path)} is {grad}, and the parameter {param}. "
            "Pass a floating-point gradient, and a complex one only for a complex parameter."
        )
    asks_to_round = group.param_rounding not in (None, "nearest")
    if PARAM not in leaf and is_narrow(param) and asks_to_round and setup.member_dtype is None:
        raise ValueError(
            f"param_rounding={group.param_rounding!r} needs the value of {paths.show(path)}, "
            "but params is None. Call update(grads, state, params)."
        )

    found = {name: jnp.result_type(x) for name, x in leaf.items() if name not in (GRAD, PARAM)}
    # Without the parameter, only the state tells how wide the arithmetic is.
    widths = [param, *(d for d in found.values() if d.kind in "fc" and PARAM not in leaf)]
    dtype = max((FLOAT32, *widths), key=lambda d: (d.kind == "c", d.itemsize))
    wanted = setup.leaf_fields(group, path, param if PARAM in leaf else dtype)

    def fits(name: str) -> bool:
        # As in Optax, floats that a tool has cast are cast back.
        floats = (jnp.issubdtype(d[name], jnp.floating) for d in (found, wanted))
        return found[name] == wanted[name] or all(floats)

    if found.keys() != wanted.keys() or not all(map(fits, found)):
        has, needs = ({n: d.name for n, d in x.items()} for x in (found, wanted))
        raise ValueError(
            f"The state holds {paths.show(path)} as {has}, but this optimizer stores a "
            f"{param} parameter as {needs}. {_CONVERT}"
        )
    cast = {n: host.fetch(leaf[n]).astype(d) for n, d in wanted.items() if found[n] != d}
    return leaf | cast, max(
        (dtype, *(d for d in wanted.values() if d.kind in "fc")),
        key=lambda d: (d.kind == "c", d.itemsize),
    )


def _check_matrices(leaf: LeafPlan, rows: Mapping[str, Any]) -> None:
    if leaf.matrices is None:
        return
    name, group = paths.show(leaf.path), leaf.group
    split = {axis for axis, entry in enumerate(leaf.layout.outer) if entry}
    if split - set(() if group.keeps_rows else leaf.matrices.batch):
        raise ValueError(
            f"{name} is one shard of a leaf that your shard_map has split, but {group.rule.name} "
            "needs whole matrices, and with normalize_rows whole stacks. Step outside the "
            "shard_map, or if that splits only a stack's own axes, say so with shardings=. If "
            "each device has a model of its own, pass check_vma=False."
        )
    found = np.shape(rows.get(rows_key(leaf.id), ()))
    if group.keeps_rows and found != leaf.matrices.rows_shape:
        raise ValueError(
            f"The state holds the sizes of the outputs of {name} in the shape {found}, but this "
            f"optimizer in {leaf.matrices.rows_shape}. {_CONVERT}"
        )


def make(options: Options, grads: Any, state: FusedState, params: Any) -> tuple[Plan, list[Leaf]]:
    """The plan, and the arrays of each of its leaves."""
    setup, held = options.setup, stored(state)
    model = grads if params is None else params
    grad_at, param_at = paths.flatten(grads), None if params is None else paths.flatten(params)
    groups = _groups(options, model, grad_at, param_at, held)
    hints, ids = placement.hints(options.shardings, model, groups), paths.ids(held)
    everyone = ids | paths.ids(groups.keys() - held.keys())
    # These step even with no gradient: the sum may hold one, the average moves on, and a
    # chain's members need whole trees.
    needed = {path for path, fields in held.items() if fields.keys() & {GRAD_SUM, AVERAGE}}
    absent = {p for p in (*everyone, *grad_at) if is_absent(grad_at.get(p))}
    if absent and setup.member_dtype is not None:
        known = {*everyone, *(absent if param_at is None else ())}
        shapes = {path: np.shape((param_at or grad_at).get(path, 0)) for path in known}
        needed |= set(owners(state.members, shapes).values())
    if params is None and (missing := needed & absent):
        raise ValueError(
            f"The gradient of {paths.show(missing.pop())} is None, which accumulate= and chain "
            "allow only with the parameters. Call update(grads, state, params)."
        )

    rows = rows_of(state)
    tree = Tree.of(np.size(grad_at[path]) for path in everyone.keys() - absent)
    plans, leaves, matrices = [], [], options.matrices_of(model, groups)
    for number, (path, own_id) in enumerate(everyone.items()):
        has_gradient, fields = path not in absent, held.get(path, {})
        if not (has_gradient or path in needed):
            continue
        leaf = fields | ({} if param_at is None else {PARAM: param_at[path]})
        leaf[GRAD] = grad_at[path] if has_gradient else jnp.zeros_like(leaf[PARAM])
        leaf, dtype = _arrays(setup, groups[path], path, leaf)
        if is_offloaded(setup, hints[path]):
            leaf |= {name: host.offloaded(paths.show(path), leaf[name]) for name in fields}
        anchor = leaf[next(iter(fields), PARAM if PARAM in leaf else GRAD)]
        plans.append(
            LeafPlan(
                path,
                min(number, len(ids)),
                own_id,
                groups[path],
                np.shape(leaf[GRAD]),
                jnp.result_type(leaf[GRAD]),
                jnp.result_type(leaf[PARAM]) if PARAM in leaf else None,
                dtype,
                layouts.find(anchor, hints[path], state.count, setup.member_dtype is not None),
                tree,
                has_gradient,
                is_offloaded(setup, hints[path]),
                matrices.get(path) if np.size(leaf[GRAD]) else None,
            )
        )
        _check_matrices(plans[-1], rows)
        leaves.append(leaf)
    numbers = {group.name: number for number, group in enumerate(setup.groups)}
    group_numbers = tuple(numbers[groups[path].name] if path in groups else -1 for path in ids)
    return Plan(setup, tuple(plans), tuple(ids.values()), group_numbers), leaves
