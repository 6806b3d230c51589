"""Many leaves share a launch, and each element is in exactly one."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from examples.benchmarks.trees import TREES
from optax_fused._backends.gpu.launches import LANES, Tuning, schedule

sizes = st.one_of(st.integers(0, 40_000), st.integers(0, 2**33), st.sampled_from([128, 2**16]))


@settings(max_examples=100)
@given(st.lists(st.tuples(st.booleans(), sizes), max_size=100))
def test_launches_cover_each_whole_tile_once(leaves):
    tuning, runs = Tuning(most_turns=8), [[] for _ in leaves]
    for launch, members in schedule((kind, size, tuning) for kind, size in leaves):
        assert len({leaves[i][0] for i in members}) == 1
        assert len(members) <= tuning.most_leaves
        for i, span in zip(members, launch.spans, strict=True):
            runs[i].append((span.start, span.start + span.tiles * launch.tile))
    for (_, size), own in zip(leaves, runs, strict=True):
        edges = [0, *(edge for run in sorted(own) for edge in run), size - size % LANES]
        assert edges[::2] == edges[1::2]


@pytest.mark.parametrize("tree", ["lora", "tiny", "gpt2"])
@pytest.mark.parametrize("copies", [1, 10])
def test_few_launches_and_fewer_kernels(tree, copies):
    leaves = [(None, math.prod(shape), Tuning()) for shape in TREES[tree] * copies]
    launches = [launch for launch, _ in schedule(leaves)]
    assert len(launches) <= len(leaves) / 15
    assert len(set(launches)) <= 10
