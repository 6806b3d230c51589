"""Which elements of which leaves go into each launch of a GPU kernel."""

import collections
import dataclasses
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

#: The threads of a block, and so the least tile.
LANES = 128
#: The side of a tile of a symmetric product.
PRODUCT_TILE = 256
#: Enough blocks to fill a GPU a few times over.
_ENOUGH_BLOCKS = 4096
#: A leaf of more tiles than this is long.
_LONG = 16
#: More than `_FEW` branches slow every block, and pay only up to this many elements.
_BRIEF, _FEW = 2**23, 32


@dataclasses.dataclass(frozen=True)
class Tuning:
    #: Elements that a block holds in registers, where a leaf has that many.
    tile: int = 1024
    #: Tiles that a block takes in turn, where a launch has blocks to spare.
    most_turns: int = 1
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
    """The shape of one launch. Equal ones share a compiled kernel."""

    tile: int
    turns: int
    #: One for each leaf, which has that *slot* in the kernel.
    spans: tuple[Span, ...]

    def blocks(self, span: Span) -> int:
        return -(-span.tiles // self.turns)

    @property
    def grid(self) -> int:
        return sum(map(self.blocks, self.spans))


#: A launch, and the leaf in each of its slots.
Assigned = tuple[Launch, tuple[int, ...]]


def _spans(size: int, wide: int, beside_long: bool) -> Iterator[tuple[int, Span]]:
    """Covers all but `size % LANES` elements: wide tiles first, then the least ones."""
    # A short leaf is worth neither a place in two launches, nor a wide kernel of its own.
    is_wide = size > _LONG * wide or (beside_long and size % wide < LANES)
    tiles = size // wide if is_wide else 0
    if tiles:
        yield wide, Span(size, 0, tiles)
    if rest := (size - tiles * wide) // LANES:
        yield LANES, Span(size, tiles * wide, rest)


def _deal(tile: int, members: dict[Span, list[int]], tuning: Tuning) -> Iterator[Assigned]:
    """Splits leaves into launches, as many as possible alike, so that few are compiled."""

    def launch(taken: Sequence[tuple[Span, int]]) -> Assigned:
        spans, leaves = zip(*taken, strict=True)
        turns = sum(span.tiles for span in spans) // _ENOUGH_BLOCKS
        return Launch(tile, max(min(turns, tuning.most_turns), 1), spans), leaves

    def fits(spans: Sequence[Span]) -> bool:
        elements = tile * sum(span.tiles for span in spans)
        most = tuning.most_leaves if elements <= _BRIEF else min(tuning.most_leaves, _FEW)
        return len(spans) <= 1 or (len(spans) <= most and elements <= tuning.most_elements)

    def share(parts: int) -> list[Span]:
        return [span for span in sorted(members) for _ in range(len(members[span]) // parts)]

    parts = next(parts for parts in itertools.count(1) if fits(share(parts)))
    queues = {span: iter(leaves) for span, leaves in members.items()}
    if alike := share(parts):
        for _ in range(min(len(members[span]) // alike.count(span) for span in alike)):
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


def schedule(leaves: Iterable[tuple[Hashable, int, Tuning]]) -> Iterator[Assigned]:
    """The launches for leaves of `(kind, size, tuning)`. Only one kind shares a launch."""
    classes: dict[tuple[Hashable, int, Tuning], dict[Span, list[int]]]
    classes = collections.defaultdict(lambda: collections.defaultdict(list))
    leaves = list(leaves)
    long_kinds = {kind for kind, size, tuning in leaves if size > _LONG * tuning.tile}
    for leaf, (kind, size, tuning) in enumerate(leaves):
        for tile, span in _spans(size, tuning.tile, kind in long_kinds):
            classes[kind, tile, tuning][span].append(leaf)
    for (_, tile, tuning), members in classes.items():
        yield from _deal(tile, members, tuning)
