"""Real text with no download: the sources of Python's own library, byte by byte."""

import sysconfig
from pathlib import Path

import numpy as np


def python_sources() -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return np.frombuffer(b"".join(file.read_bytes() for file in files), np.uint8)


def batch(tokens: np.ndarray, step: int, rows: int, context: int) -> np.ndarray:
    """Rows of `context + 1` tokens. They depend on `step` alone, so a resumed run repeats."""
    starts = np.random.default_rng(step).integers(len(tokens) - context, size=(rows, 1))
    return tokens[starts + np.arange(context + 1)].astype(np.int32)
