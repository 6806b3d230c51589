"""Which elements of which leaves go into each launch of a GPU kernel."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

#: The threads of a block, and so the least tile.
LANES = 128


@dataclasses.dataclass(frozen=True)
class Tuning:
    #: Elements for each block, where a leaf has that many.
    tile: int = 1024
    #: Each leaf adds a branch to the kernel and pointers to its 4 KB of arguments.
    most_leaves: int = 32
    #: A launch waits for all of its gradients, which keeps their memory alive. At this
    #: many elements its fixed cost is down to a hundredth.
    most_elements: int = 2**26


class Span(NamedTuple):
    """A run of whole tiles in a flat leaf of `size` elements."""

    size: int
    start: int
    tiles: int


class Launch(NamedTuple):
    tile: int
    leaves: tuple[int, ...]
    spans: tuple[Span, ...]


def _spans(size: int, wide: int) -> Iterator[tuple[int, Span]]:
    """Covers all but `size % LANES` elements: wide tiles first, then the least ones."""
    # A short leaf is not worth a place in two launches.
    tiles = size // wide if size % wide < LANES or size > 16 * wide else 0
    if tiles:
        yield wide, Span(size, 0, tiles)
    if rest := (size - tiles * wide) // LANES:
        yield LANES, Span(size, tiles * wide, rest)


def _deal(tile: int, members: dict[Span, list[int]], tuning: Tuning) -> Iterator[Launch]:
    """Splits leaves into launches, as many as possible alike, so that few are compiled."""

    def launch(taken: Sequence[tuple[Span, int]]) -> Launch:
        spans, leaves = zip(*taken, strict=True)
        return Launch(tile, leaves, spans)

    def fits(spans: Sequence[Span]) -> bool:
        elements = tile * sum(span.tiles for span in spans)
        return len(spans) <= 1 or (
            len(spans) <= tuning.most_leaves and elements <= tuning.most_elements
        )

    def share(parts: int) -> list[Span]:
        return [span for span in sorted(members) for _ in range(len(members[span]) // parts)]

    parts = next(parts for parts in itertools.count(1) if fits(share(parts)))
    queues = {span: iter(leaves) for span, leaves in members.items()}
    if alike := share(parts):
        for _ in range(parts):
            yield launch([(span, next(queues[span])) for span in alike])

    taken: list[tuple[Span, int]] = []
    for span in sorted(members):
        for leaf in queues[span]:
            if not fits([*(s for s, _ in taken), span]):
                yield launch(taken)
                taken = []
            taken.append((span, leaf))
    if taken:
        yield launch(taken)


def schedule(kinds: Sequence[Hashable], sizes: Sequence[int], tuning: Tuning) -> Iterator[Launch]:
    """The launches for leaves of these sizes. Only leaves of one kind share a launch."""
    classes: dict[tuple[Hashable, int], dict[Span, list[int]]]
    classes = collections.defaultdict(lambda: collections.defaultdict(list))
    for leaf, (kind, size) in enumerate(zip(kinds, sizes, strict=True)):
        for tile, span in _spans(size, tuning.tile):
            classes[kind, tile][span].append(leaf)
    for (_, tile), members in classes.items():
        yield from _deal(tile, members, tuning)
