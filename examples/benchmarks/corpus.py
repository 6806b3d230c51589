"""Tokens of the installed packages' Python sources: common words are tokens, the rest bytes."""

import functools
import multiprocessing
import random
import re
import sysconfig
from collections import Counter
from itertools import chain
from pathlib import Path

import numpy as np

_WORD = re.compile(rb" ?[A-Z]?[a-z]+| ?[A-Z]+| ?[^\w\s]+|\s+|.")


def _words(files: list[Path]) -> list[bytes]:
    return _WORD.findall(b"".join(file.read_bytes()[:20000] for file in files))


def _encode(codes: dict[bytes, list[int]], files: list[Path]) -> np.ndarray:
    words = _words(files)
    return np.fromiter(chain.from_iterable(map(codes.get, words, words)), np.int32)


def load(vocabulary: int, most_files: int | None) -> np.ndarray:
    files = sorted(Path(sysconfig.get_path("purelib")).rglob("*.py"))
    random.Random(0).shuffle(files)
    files = files[:most_files]
    common = Counter(_words(files[:2000])).most_common(vocabulary - 256)
    codes = {word: [256 + rank] for rank, (word, _) in enumerate(common)}
    parts = [files[first : first + 500] for first in range(0, len(files), 500)]
    with multiprocessing.get_context("spawn").Pool(min(len(parts), 8)) as pool:
        return np.concatenate(pool.map(functools.partial(_encode, codes), parts))
