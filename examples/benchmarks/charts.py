"""Draws the manual's charts from the `--json` results of `speed`, `quality` and `race`."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from examples.benchmarks.quality import VARIANTS

#: The cases of the speed chart, with their moments and parameters.
BARS = {
    "torch fused/f32": "PyTorch fused: float32, float32",
    "optax/f32/update": "Optax: float32, float32",
    "flashoptim/bf16": "flashoptim: 8-bit, bfloat16",
    "optax/bf16/update": "Optax: bfloat16, bfloat16 (to nearest)",
    "float32/f32/step": "optax_fused: float32, float32",
    "packed16/f32/step": "optax_fused: packed16, float32",
    "packed16/bf16/step": "optax_fused: packed16, bfloat16",
}


def speed_chart(results: dict[str, Any]) -> Figure:
    times = {row["case"]: row["wall ms"] for row in results["rows"] if row["tree"] == "llama1b"}
    shown = {label: times[case] for case, label in BARS.items() if case in times}
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if label.startswith("optax_fused") else "silver" for label in shown]
    axes.bar_label(axes.barh([*shown], [*shown.values()], color=colors), fmt="%.1f", padding=3)
    axes.set(xlabel="wall time of a step (ms)", ylabel="moments, parameters")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    figure.suptitle(f"AdamW on Llama-1B's parameters, {results['machine']}")
    return figure


def quality_chart(rows: list[dict[str, Any]]) -> Figure:
    baselines = {(rule, variants[0]) for rule, variants in VARIANTS.items()}
    others = (row for row in rows if (row["rule"], row["variant"]) not in baselines)
    shown = {f"{row['rule']}: {row['variant']}": row["loss - float32"] for row in others}
    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([*shown], [*shown.values()]), fmt="%+.4f", padding=3)
    axes.set(xlabel="validation loss minus float32's")
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.axvline(0, color="black", linewidth=0.8)
    return figure


def race_chart(results: dict[str, Any]) -> Figure:
    """Each optimizer at the rate that ends lowest."""
    ranked = sorted(results["rows"], key=lambda row: -row["loss"])
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for name, row in sorted({row["optimizer"]: row for row in ranked}.items()):
        axes.plot(row["seconds"], row["losses"], ".-", label=f"{name}, rate {row['rate']:g}")
    axes.set(xlabel=f"wall time on one {results['machine']} (s)", ylabel="training loss")
    axes.legend()
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=Path)
    parser.add_argument("--quality", type=Path, nargs="+", help="one for each rule")
    parser.add_argument("--race", type=Path)
    parser.add_argument("--out", type=Path, default=Path("docs"))
    args = parser.parse_args()
    if args.speed:
        speed_chart(json.loads(args.speed.read_text())).savefig(args.out / "speed.png")
    if args.quality:
        rows = [row for file in args.quality for row in json.loads(file.read_text())]
        quality_chart(rows).savefig(args.out / "quality.png")
    if args.race:
        race_chart(json.loads(args.race.read_text())).savefig(args.out / "race.png")


if __name__ == "__main__":
    main()
