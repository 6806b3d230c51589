"""Times one optimizer step beside its peers: `python -m examples.benchmarks.speed`."""

import argparse
import functools
import json
import math
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax

from examples.benchmarks import cases, peers, timing
from examples.benchmarks.trees import TREES

Row = dict[str, Any]
#: Muon's cases compile for longer.
_CASES_A_PROCESS, _MUON_CASES_A_PROCESS = 4, 1
_CPU_TREES = ["llama40m", "resnet50", "equal", "tiny"]


def _bytes(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _placed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """An offloaded array needs a sharding that says so."""
    if jax.typeof(x).memory_space != jax.memory.Space.Host:
        return x
    host = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    return x.update(sharding=host)


def _prepare(tree: str, name: str) -> Callable[[], Row]:
    """Compiles a case, and returns the function that times it."""
    case, shapes = cases.parse(name), TREES[tree]
    params = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in shapes]
    interface, state = case.interface, jax.eval_shape(case.tx.init, params)
    carried = jax.tree.map(_placed, jax.eval_shape(interface.start, params))
    step = timing.compile_fresh(interface.step, (0,), carried, params)
    size, cycle = sum(map(math.prod, shapes)), cases.CYCLE if "+accumulate" in name else 1

    def run() -> Row:
        def draw(seed: int) -> list[jax.Array]:
            return [timing.random_array(seed + i, s, case.dtype) for i, s in enumerate(shapes)]

        def advance(carry: Any) -> Any:
            return step.function(carry, grads)

        start, grads = draw(0), draw(len(shapes))
        wall, carry = timing.wall_ms(advance, interface.start(start), cycle=cycle)
        device, launches = timing.device_ms(advance, carry)
        return {
            "tree": tree,
            "case": name,
            "baseline": case.baseline,
            "device ms": device,
            "launches": launches,
            "wall ms": wall,
            "compile s": step.seconds,
            "state B": _bytes(state) / size,
            "temp B": step.function.memory_analysis().temp_size_in_bytes / size,
            "moved B": case.gradient_reads
            and (2 * _bytes(state) + (2 + case.gradient_reads) * _bytes(params)) / size,
        }

    return run


def _time_tree(tree: str, names: list[str], compiled: Any, turn: Any) -> list[Row]:
    try:
        runs = [_prepare(tree, name) for name in names]
        for shape in set(TREES[tree]):
            for dtype in {cases.parse(name).dtype for name in names}:
                timing.random_array(0, shape, dtype)
    finally:
        compiled.wait()
    with turn:
        rows = [run() for run in runs]
        # A long run shows what it has so far.
        timing.print_table(rows)
    return rows


def _time_machine(trees: list[str]) -> tuple[str, float, list[Row]]:
    machine, rate = jax.devices()[0].device_kind, timing.copy_rate()
    rows = [
        {"tree": tree, "case": name, "baseline": baseline, "wall ms": wall}
        for tree in trees
        for name, baseline, wall in peers.time_peers(TREES[tree])
    ]
    return machine, rate, rows


def _compare(rows: list[Row], rate: float) -> None:
    """Adds each row's speed as a multiple of Optax's, and its share of the copy rate."""
    by_name = {(row["tree"], row["case"]): row for row in rows}
    for row in rows:
        # Waits on the host are part of what accumulation and offload cost.
        clock = "device ms" if row.get("device ms") and row["moved B"] else "wall ms"
        baseline = row.pop("baseline")
        for dtype, column in ("f32", "x optax"), ("bf16", "x optax bf16"):
            if other := by_name.get((row["tree"], baseline.replace("f32", dtype))):
                row[column] = other[clock] / row[clock]
        if row.get("moved B"):
            moved = row["moved B"] * sum(map(math.prod, TREES[row["tree"]]))
            row["% copy"] = 100 * moved / (row[clock] / 1e3) / rate


def _workers(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trees", nargs="+", choices=TREES, help="default: what suits the device")
    parser.add_argument("--cases", nargs="+", help=cases.__doc__)
    parser.add_argument("--suite", choices=cases.SUITES, default="main", help="trees and cases")
    parser.add_argument("--peers", nargs="*", choices=TREES, help="trees to time PyTorch on")
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes that compile at once, on a GPU"
    )
    parser.add_argument("--json", type=Path, help="where to write the results")
    args = parser.parse_args()

    # Every few cases have a process of their own, and this one stays off the device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    suite, is_muon = cases.SUITES[args.suite], args.suite == "muon"
    trees = args.trees or list(suite)
    if not args.trees and args.suite == "main":
        with _workers(1) as pool:
            trees = _CPU_TREES if pool.submit(jax.default_backend).result() == "cpu" else trees

    each = _MUON_CASES_A_PROCESS if is_muon else _CASES_A_PROCESS
    batches = [
        (tree, names[first : first + each])
        for tree in trees
        for names in [args.cases or suite.get(tree, [*suite.values()][-1])]
        for first in range(0, len(names), each)
    ]
    rows: list[Row] = []
    with multiprocessing.get_context("spawn").Manager() as manager:
        for first in range(0, len(batches), args.jobs):
            wave = batches[first : first + args.jobs]
            work = functools.partial(
                _time_tree, compiled=manager.Barrier(len(wave)), turn=manager.Lock()
            )
            with _workers(len(wave)) as pool:
                rows += [row for part in pool.map(work, *zip(*wave, strict=True)) for row in part]
    with _workers(1) as pool:
        peer_trees = trees[:1] if args.peers is None else args.peers
        machine, rate, peer_rows = pool.submit(_time_machine, peer_trees).result()
    rows += peer_rows

    _compare(rows, rate)
    print(f"{machine}, jax {jax.__version__}, copy rate {rate / 1e9:.0f} GB/s. B: a parameter.")
    timing.print_table(rows)
    if args.json:
        results = {"machine": machine, "jax": jax.__version__, "copy rate": rate, "rows": rows}
        args.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
