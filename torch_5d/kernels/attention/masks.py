"""Who sees whom: runs of queries see ranges of keys (`Documents`), within a `Band` around each query.

Every kernel's calls are planned from this, on the host. Only a tile's mask is ever built.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.core import host

HIDDEN = -1  # The document of a token that takes no part.


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def hull(ranges: list[range]) -> range:
    """The shortest range that holds them all."""
    filled = [r for r in ranges if r]
    return range(min(r.start for r in filled), max(r.stop for r in filled)) if filled else range(0)


class Band(NamedTuple):
    """Query i sees keys i - before to i + after, at most."""

    before: int
    after: int

    @classmethod
    def of(cls, length: int, causal: bool, window: int | None) -> "Band":
        before = length if window is None else min(window - 1, length)
        return cls(before, 0 if causal else before)

    def seen_by_any(self, queries: range) -> range:
        return range(queries.start - self.before, queries.stop + self.after)

    def seen_by_all(self, queries: range) -> range:
        return range(queries.stop - 1 - self.before, queries.start + self.after + 1)

    def seeing(self, keys: range) -> range:
        return range(keys.start - self.after, keys.stop + self.before)

    def bias(self, queries: range, keys: range, like: Tensor) -> Tensor:
        """[queries, keys]: 0 where seen, and -inf elsewhere."""
        shape, diagonal = (len(queries), len(keys)), queries.start - keys.start
        bias = like.new_full(shape, -math.inf).triu_(diagonal + self.after + 1)
        if keys.start < self.seen_by_all(queries).start:
            bias += like.new_full(shape, -math.inf).tril_(diagonal - self.before - 1)
        return bias


class Runs:
    """A row of document ids, as runs of equal ones."""

    def __init__(self, starts: list[int], ids: list[int]) -> None:
        self.starts, self.ids = starts, ids  # `starts` ends with the row's length.

    @classmethod
    def of(cls, row: list[int]) -> "Runs":
        runs = cls([0], [])
        for document, tokens in groupby(row):
            runs.starts.append(runs.starts[-1] + len(list(tokens)))
            runs.ids.append(max(document, HIDDEN))
        return runs

    def within(self, span: range) -> Iterator[tuple[range, int]]:
        """The parts of runs that lie in `span` and are not hidden, with their documents."""
        last = min(bisect_left(self.starts, span.stop), len(self.ids))
        for i in range(bisect_right(self.starts, span.start) - 1, last):
            if self.ids[i] != HIDDEN:
                yield overlap(span, range(self.starts[i], self.starts[i + 1])), self.ids[i]

    def only(self, span: range) -> int | None:
        """The document of `span`, if it lies within one run."""
        i = bisect_right(self.starts, span.start) - 1
        return self.ids[i] if span.stop <= self.starts[i + 1] else None


class RowDocuments:
    """One sequence's documents, as its queries and as its keys have them."""

    def __init__(self, queries: Runs, keys: Runs) -> None:
        self.queries, self.keys = queries, keys
        # The ranges of keys that each document's queries see, in order.
        self.seen: dict[int, list[range]] = {document: [] for document in (*queries.ids, *keys.ids)}
        for document, start, stop in zip(keys.ids, keys.starts, keys.starts[1:], strict=False):
            self.seen[document].append(range(start, stop))
        counts = Counter(queries.ids)
        self.runs = max((max(counts[i], len(x)) for i, x in self.seen.items() if i != HIDDEN), default=0)

    def reach(self, queries: range, document: int, band: Band) -> range:
        """A range that holds every key which these queries of one document see."""
        seen = self.seen[document]
        return overlap(range(seen[0].start, seen[-1].stop), band.seen_by_any(queries)) if seen else range(0)


class Documents:
    """The documents and padding of a batch. Without either, one row stands for all."""

    def __init__(self, length: int, documents: Tensor | None, padding: Tensor | None) -> None:
        self._given = (documents, padding)
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}
        whole = Runs([0, length], [0])
        ids = None if documents is None else documents.tolist()
        hides = None if padding is None else padding.tolist()
        self.rows = []
        for i in range(len(ids or hides or [whole])):
            queries = keys = Runs.of(ids[i]) if ids else whole
            if hides and any(hides[i]):
                pairs = zip(ids[i] if ids else [0] * length, hides[i], strict=True)
                keys = Runs.of([HIDDEN if hidden else document for document, hidden in pairs])
            self.rows.append(RowDocuments(queries, keys))
        self.runs = max(row.runs for row in self.rows)  # The most pieces that a document is in.

    def reach(self, queries: range, band: Band) -> range:
        """A range that holds every key which these queries see, in any row."""
        return hull([row.reach(*run, band) for row in self.rows for run in row.queries.within(queries)])

    def hidden(self, rows: slice, queries: range, keys: range, device: torch.device) -> Tensor:
        """[rows, queries, keys], true where the documents differ or the key is hidden."""
        if device not in self._on_device:
            self._on_device[device] = self._ids(device)
        query_ids, key_ids = self._on_device[device]
        mine = query_ids[rows, queries.start : queries.stop, None]
        return mine != key_ids[rows, None, keys.start : keys.stop]

    def _ids(self, device: torch.device) -> tuple[Tensor, Tensor]:
        documents, padding = (x if x is None else host.send(x, device) for x in self._given)
        if documents is None:
            assert padding is not None
            documents = torch.zeros_like(padding, dtype=torch.int8)
        elif not documents.dtype.is_signed:
            documents = documents.long()
        hidden = documents < 0 if padding is None else (documents < 0) | padding
        # Hidden keys and hidden queries get different ids, so that they do not see each other.
        return documents.clamp(min=HIDDEN), documents.masked_fill(hidden, HIDDEN - 1)
