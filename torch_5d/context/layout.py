"""Which tokens each rank holds: zig-zag order, begun anew at each document that leaves the work uneven.

Within a document a token's cost grows evenly with its place, so a zig-zag over it gives every rank the same
work, at every turn of the ring. Only the longest documents get one of their own, and only as many as it
takes: a document that all ranks share sends its keys to all, and one that a rank holds whole sends none.
"""

import heapq
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, islice, pairwise

import torch
from torch import Tensor

from torch_5d.context import zigzag
from torch_5d.context.costs import TokenCosts, WorkSums
from torch_5d.kernels.attention.masks import Documents

_TOLERANCE = 0.02  # of the mean work, by which the busiest rank may pass it
_LONGEST = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # How many documents are tried. Each adds to the planning.


class TokenLayout:
    """`inner` neighbours hold one of the ring's `shares` together, and cut it in zig-zag order."""

    def __init__(
        self,
        documents: Documents,
        local: int,
        size: int,
        inner: int,
        costs: TokenCosts | None,
        balanced: bool,
    ) -> None:
        self.local, self.size, self.inner = local, size, inner
        self._documents, self._costs = documents, costs
        self.shares = [zigzag.spans(local * inner, size // inner, rank) for rank in range(size // inner)]
        if balanced and costs is not None and len(self.shares) > 1 and documents.ids is not None:
            self.shares = self._balanced({window for window in costs.windows if window})

    def _balanced(self, windows: set[int]) -> list[list[range]]:
        ranks, total = len(self.shares), self.local * self.size
        runs = [(run, row, i) for row in self._documents.rows for run, i in row.queries.within(range(total))]
        longest, step = [], 2 * ranks
        for run, row, document in heapq.nlargest(_LONGEST[-1], runs, key=lambda one: len(one[0])):
            full = [row.origin(document) + window for window in windows]  # From here on the cost is flat.
            longest.append([run.start, run.stop, *(place for place in full if place in run)])
        tried, chunks = [], torch.arange(step + 1, device="cpu")
        for count in _LONGEST:
            cuts = sorted(
                {0, total, *(round(edge / step) * step for edges in longest[:count] for edge in edges)}
            )
            ends = torch.tensor(cuts, device="cpu")[:, None]
            work = self._sums.between(ends[:-1] + ends.diff(dim=0) // step * chunks).sum(0)
            tried.append((int((work + work.flip(0)).max()), count, cuts))
            if tried[-1][0] * ranks <= (1 + _TOLERANCE) * int(work.sum()) or count >= len(longest):
                break
        parts = [range(*ends) for ends in pairwise(min(tried)[2])]
        return [_zigzags(parts, ranks, rank) for rank in range(ranks)] if len(parts) > 1 else self.shares

    @cached_property
    def _sums(self) -> WorkSums:
        assert self._costs is not None
        return WorkSums(self._documents, self._costs, self.local * self.size)

    @cached_property
    def work(self) -> list[float]:
        """Each rank's, in the unit of `TokenCosts`, for a mean row. Nothing, if there are no costs."""
        if self._costs is None:
            return []
        shared = self.inner * len(self._documents.rows)
        ends = torch.tensor([(x.start, x.stop) for share in self.shares for x in share], device="cpu")
        work = iter(self._sums.between(ends).flatten().tolist())
        totals = [sum(islice(work, len(share))) for share in self.shares]
        return [total / shared for total in totals for _ in range(self.inner)]

    @cached_property
    def held(self) -> list[list[range]]:
        """Each rank's positions, as ascending runs."""
        lanes = [zigzag.spans(self.local, self.inner, lane) for lane in range(self.inner)]
        return [_at(share, places) for share in self.shares for places in lanes]

    def positions(self, rank: int) -> Tensor:
        return torch.cat([torch.arange(span.start, span.stop, device="cpu") for span in self.held[rank]])

    @cached_property
    def order(self) -> Tensor:
        """For each position, its place among all ranks' tokens, laid end to end."""
        return torch.cat([torch.arange(at, at + count, device="cpu") for at, count in self._in_order])

    @cached_property
    def _in_order(self) -> list[tuple[int, int]]:
        spans = [span for held in self.held for span in held]
        placed = zip(spans, accumulate(map(len, spans), initial=0), strict=False)
        return [(at, len(span)) for span, at in sorted(placed, key=lambda pair: pair[0].start)]

    def share(self, x: Tensor, rank: int, dim: int) -> Tensor:
        """[..., s, ...] in natural order, with its padding -> a copy of the rank's [..., s/cp, ...]"""
        return torch.cat([x.narrow(dim, span.start, len(span)) for span in self.held[rank]], dim)

    def join(self, shares: Sequence[Tensor], dim: int) -> Tensor:
        """Every rank's [..., s/cp, ...] -> [..., s, ...] in natural order"""
        local = self.local
        return torch.cat([shares[at // local].narrow(dim, at % local, n) for at, n in self._in_order], dim)


def _at(spans: list[range], places: list[range]) -> list[range]:
    """The positions at these places of a tensor that holds `spans`."""
    placed = list(zip(spans, accumulate(map(len, spans), initial=0), strict=False))
    parts = (span[max(part.start - at, 0) : max(part.stop - at, 0)] for part in places for span, at in placed)
    return [part for part in parts if part]


def _zigzags(parts: list[range], size: int, rank: int) -> list[range]:
    """The rank's positions if each part has a zig-zag of its own. Chunks that touch are joined."""
    spans: list[range] = []
    for part in parts:
        for places in zigzag.spans(len(part) // size, size, rank):
            chunk = part[places.start : places.stop]
            start = spans.pop().start if spans and spans[-1].stop == chunk.start else chunk.start
            spans.append(range(start, chunk.stop))
    return spans
