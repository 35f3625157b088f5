"""What a mask shows of a block, as ranges of keys for ranges of queries.

Ranges here are places in the tensors, which hold spans of the sequence side by side. Slices share no pair,
so each can go to another call of a kernel.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torch_5d.kernels.attention.masks import hull, meeting, overlap
from torch_5d.kernels.attention.regions import Mask, MaskRegion


class MaskSlice(NamedTuple):
    """Query i sees those of `keys` from i + low to i + high. Each query and each key is in a pair."""

    row: int
    queries: range
    keys: range
    low: int
    high: int

    @property
    def has_lower_edge(self) -> bool:
        return self.low > self.keys.start - self.queries[-1]

    @property
    def has_upper_edge(self) -> bool:
        return self.high < self.keys[-1] - self.queries.start

    @property
    def pairs(self) -> int:
        return self._pairs_up_to(self.high) - self._pairs_up_to(self.low - 1)

    def _pairs_up_to(self, high: int) -> int:
        side, queries, keys = self.queries.stop + high - self.keys.start, len(self.queries), len(self.keys)
        corners = _triangle(side) - _triangle(side - queries)
        return corners - _triangle(side - keys) + _triangle(side - queries - keys)

    def part(self, queries: range, keys: range) -> list["MaskSlice"]:
        return trimmed(
            self.row, overlap(self.queries, queries), overlap(self.keys, keys), self.low, self.high
        )

    def flattened(self, queries: int, keys: int) -> "MaskSlice":
        """The same pairs, where rows of so many queries and keys lie end to end."""
        q_at, k_at = self.row * queries, self.row * keys
        edges = self.low + k_at - q_at, self.high + k_at - q_at
        return MaskSlice(0, _moved(self.queries, q_at), _moved(self.keys, k_at), *edges)


def _triangle(side: int) -> int:
    return side * (side + 1) // 2 if side > 0 else 0


def trimmed(row: int, queries: range, keys: range, low: int, high: int) -> list[MaskSlice]:
    """The slice of these pairs, if there are any."""
    queries = overlap(queries, range(keys.start - high, keys.stop - low))
    keys = overlap(keys, range(queries.start + low, queries.stop + high))
    if not queries or not keys:
        return []
    return [
        MaskSlice(row, queries, keys, max(low, keys.start - queries[-1]), min(high, keys[-1] - queries[0]))
    ]


def find(queries: list[range], keys: list[range], mask: Mask) -> list[MaskSlice]:
    """The slices between a tensor that holds the spans `queries` and one that holds the spans `keys`."""
    found, query_shifts, key_shifts = [], list(_shifts(queries)), list(_shifts(keys))

    def add(pieces: list[MaskSlice], index: int, region: MaskRegion, q_shift: int) -> None:
        for k_span, k_shift in map(key_shifts.__getitem__, meeting(keys, region.keys)):
            if seen := overlap(region.keys, k_span):
                q, k, diagonal = _moved(region.queries, q_shift), _moved(seen, k_shift), k_shift - q_shift
                for piece in trimmed(
                    index, q, k, diagonal - region.band.before, diagonal + region.band.after
                ):
                    _push(pieces, piece)

    for index, (row, regions) in enumerate(zip(mask.documents.rows, mask.regions, strict=True)):
        joinable: dict[int | MaskRegion, list[MaskSlice]] = {}  # By document, or by region.
        for q_span, q_shift in query_shifts:
            for run, document in row.queries.within(q_span):
                for seen in row.seen[document]:
                    add(joinable.setdefault(document, []), index, MaskRegion(run, seen, mask.band), q_shift)
        for region in regions:
            for q_span, q_shift in map(query_shifts.__getitem__, meeting(queries, region.queries)):
                part = MaskRegion(overlap(region.queries, q_span), region.keys, region.band)
                add(joinable.setdefault(region, []), index, part, q_shift)
        found += [piece for pieces in joinable.values() for piece in pieces]
    return found


def extent(ranges: list[range], total: int) -> slice:
    """What a call takes of `total` tokens. If that is most, taking all spares a copy of its result."""
    span = hull(ranges)
    return slice(0, total) if 4 * len(span) > 3 * total else slice(span.start, span.stop)


def _shifts(spans: list[range]) -> Iterator[tuple[range, int]]:
    """Each span, and what turns its positions into places."""
    for span, at in zip(spans, accumulate(map(len, spans), initial=0), strict=False):
        yield span, at - span.start


def _moved(span: range, shift: int) -> range:
    return range(span.start + shift, span.stop + shift)


def _around(a: range, b: range) -> range:
    return range(min(a.start, b.start), max(a.stop, b.stop))


def _push(pieces: list[MaskSlice], piece: MaskSlice) -> None:
    """Joins slices wherever one can stand for two, as for the two chunks of a zig-zag."""
    while pieces:
        last = pieces[-1]
        queries, keys = _around(last.queries, piece.queries), _around(last.keys, piece.keys)
        both = MaskSlice(piece.row, queries, keys, min(last.low, piece.low), max(last.high, piece.high))
        if both.pairs != last.pairs + piece.pairs:  # It holds both, so it then holds more.
            break
        pieces.pop()
        piece = both
    pieces.append(piece)
