"""Each example and benchmark runs, at a small size."""

import importlib
import json
import os
import re
import subprocess
import sys
import time
from pydoc_data.topics import topics

import pytest
from support import ROOT, python

from examples.benchmarks.cases import BASIC

pytest.importorskip("flax")
pytestmark = pytest.mark.slow

TINY = ["--width", 32, "--layers", 1, "--context", 16]


def losses(output):
    return [tuple(map(float, pair)) for pair in re.findall(r"loss (\S+) -> ([\d.]+)", output)]


def test_language_model_trains_and_survives_a_kill(tmp_path):
    def command(folder):
        options = ["--steps", 300, "--save-every", 20, "--batch", 8, "--out", tmp_path / folder]
        return ["-m", "examples.language_model", *map(str, TINY + options)]

    def final_checkpoint(folder):
        return (tmp_path / folder / "packed16/300/losses/metadata").read_text()

    # On a GPU, the model's own gradients vary from run to run.
    cpu = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    output = python(*command("whole"), **cpu)
    (first, ours), (_, theirs) = losses(output)
    assert ours < first / 1.5 and ours == pytest.approx(theirs, abs=0.03)
    assert "swapped in the cooldown" in output and output.count("compile count 1") == 2
    assert (tmp_path / "whole/loss.png").stat().st_size

    arguments = [*command("killed"), "--optimizers", "packed16"]
    saved = tmp_path / "killed/packed16"
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=os.environ | cpu) as process:
        while process.poll() is None and not any(
            p.name.isdigit() and int(p.name) > 150 for p in saved.glob("*")
        ):
            time.sleep(0.01)
        process.kill()
    output = python(*arguments, **cpu)
    assert 150 < int(re.search(r"resumed at step (\d+)", output)[1]) < 300
    assert "compile count 1" in output
    assert final_checkpoint("killed") == final_checkpoint("whole")


def test_language_model_with_muon(tmp_path):
    options = ["--steps", 60, "--batch", 8, "--out", tmp_path, "--optimizer", "muon", "optax-muon"]
    output = python("-m", "examples.language_model", *TINY, *options, JAX_PLATFORMS="cpu")
    (first, ours), (_, theirs) = losses(output)
    assert ours < first / 1.3 and ours == pytest.approx(theirs, abs=0.03)


@pytest.mark.download
@pytest.mark.optimized
@pytest.mark.parametrize("options, megabytes", [([], 820), (["--lora", 4, "--rate", 1e-3], 3)])
def test_finetune_gpt2(options, megabytes, tmp_path):
    text, saved = tmp_path / "manual.txt", tmp_path / "tuned.msgpack"
    text.write_text(" ".join(topics["specialnames"].split()), encoding="utf-8")
    options = [*options, "--model", "distilbert/distilgpt2", "--steps", 3, "--context", 32]
    options += ["--ema", 0.5, "--save", saved]
    # Long enough for a slow mirror. An inherited timeout of over 24 days overflows the client.
    output = python("-m", "examples.finetune_gpt2", text, *options, HF_HUB_ETAG_TIMEOUT="600")
    ((before, after),) = losses(output)
    # Untrained weights would give 10.8.
    assert after < before < 6
    assert f"average: {megabytes} MB" in output and saved.stat().st_size > 3e8


@pytest.mark.parametrize("options", [[], ["--float16"]])
def test_fsdp(options):
    output = python("-m", "examples.fsdp", "--cpu-devices", 4, "--steps", 60, *TINY, *options)
    ((first, last),) = losses(output)
    assert last < first - 1
    local, whole = map(int, re.search(r"(\d+) kB of (\d+) kB", output).groups())
    assert local < whole / 3
    assert ("skipped 0 steps" in output) == (not options)


@pytest.mark.parametrize(
    "name, options, column",
    [
        ("speed", ["--trees", "mlp", "--peers", "--cases", *BASIC[::3]], "x optax"),
        ("train_step", ["--small", "--cases", "packed16/bf16/Optimizer"], "GiB"),
        ("quality", ["--small", "--variants", "packed16+stochastic+sum+average"], "loss"),
        ("race", ["--small", "--steps", 20], "loss"),
        ("small_models", ["--steps", 2], "wall us a step"),
    ],
)
def test_benchmarks(name, options, column, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, options), f"--json={tmp_path}/results.json"])
    importlib.import_module(f"examples.benchmarks.{name}").main()
    results = json.loads((tmp_path / "results.json").read_text())
    rows = results["rows"] if isinstance(results, dict) else results
    assert rows and all(row[column] > 0 for row in rows)


def test_charts(tmp_path):
    row = {"tree": "llama1b", "case": "packed16/bf16/step", "wall ms": 1.0}
    speed, quality = tmp_path / "speed.json", tmp_path / "quality.json"
    speed.write_text(json.dumps({"machine": "cpu", "rows": [row]}))
    quality.write_text(json.dumps([{"rule": "lion", "variant": "float8", "loss - float32": 0.1}]))
    row = {"optimizer": "muon", "rate": 0.1, "loss": 1.0, "losses": [2, 1], "seconds": [1, 2]}
    (race := tmp_path / "race.json").write_text(json.dumps({"machine": "cpu", "rows": [row]}))
    options = ["--speed", speed, "--quality", quality, "--race", race, "--out", tmp_path]
    python("-m", "examples.benchmarks.charts", *options)
    assert {file.stem for file in tmp_path.glob("*.png")} == {"speed", "quality", "race"}
