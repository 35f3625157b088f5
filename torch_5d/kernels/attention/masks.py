"""Who sees whom: runs of queries see ranges of keys (`Documents`), within a `Band` around each query.

In a tree of shared prefixes each branch is a document. What it sees of its ancestors, and what a span sees
ahead of itself, `regions` adds. Every kernel's calls are planned from this, on the host. Only a tile's mask
is ever built.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import host

HIDDEN = -1  # The document of a token that takes no part.
# What a span's tokens see of each other: no more than others do; all but what lies behind the window; all.
SPANS = (None, "windowed", "whole")
_START, _STOP = attrgetter("start"), attrgetter("stop")


def overlap(a: range, b: range) -> range:
    # Planning calls this most of all, and `max` and `min` would double its time.
    return range(a.start if a.start > b.start else b.start, a.stop if a.stop < b.stop else b.stop)


def hull(ranges: list[range]) -> range:
    """The shortest range that holds them all."""
    filled = [r for r in ranges if r]
    return range(min(r.start for r in filled), max(r.stop for r in filled)) if filled else range(0)


def meeting(spans: list[range], other: range) -> range:
    """The indices of those `spans`, which rise and are apart, that reach into `other`."""
    return range(bisect_right(spans, other.start, key=_STOP), bisect_left(spans, other.stop, key=_START))


class Band(NamedTuple):
    """Query i sees keys i - before to i + after, at most. It is a layer's part in the mask."""

    before: int
    after: int
    chunk: int = 0  # If not 0, documents are cut into chunks of this length, which do not see each other.
    spans: int = 0  # Its index in `SPANS`.

    @classmethod
    def of(
        cls, length: int, causal: bool, window: int | None, chunk: int | None = None, spans: int = 1
    ) -> "Band":
        before = length if window is None else min(window - 1, length)
        chunk = chunk if chunk and chunk < length else 0
        return cls(before, 0 if causal else before, chunk, spans if causal else 0)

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
    def of(cls, row: Tensor) -> "Runs":
        ids, counts = row.clamp(min=HIDDEN).unique_consecutive(return_counts=True)
        return cls([0, *counts.cumsum(0).tolist()], ids.tolist())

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


class Branch(NamedTuple):
    """A run of tokens in a tree, each the parent of the next."""

    tokens: range
    parent: int  # The place of its first token's, or -1.
    above: int  # The branch that holds that parent.
    origin: int  # A token's place minus its depth.


def _branches(parents: Tensor, starts: Tensor) -> list[Branch]:
    places = starts.nonzero().flatten()
    edges, found = [*places.tolist(), len(parents)], list[Branch]()
    for start, stop, parent in zip(edges, edges[1:], parents[places].tolist(), strict=False):
        if not -1 <= parent < start:
            raise ValueError(f"Token {start} has the parent {parent}. Use an earlier place, or -1 for none.")
        above = bisect_right(edges, parent) - 1
        depth = 0 if parent < 0 else parent - found[above].origin + 1
        found.append(Branch(range(start, stop), parent, above, start - depth))
    return found


class RowDocuments:
    """One sequence's documents, as its queries and as its keys have them."""

    def __init__(self, queries: Runs, keys: Runs) -> None:
        self.queries, self.keys = queries, keys
        self.branches: list[Branch] = []  # In a tree, by their documents' ids.
        # The ranges of keys that each document's queries see, in order.
        self.seen: dict[int, list[range]] = {document: [] for document in (*queries.ids, *keys.ids)}
        for document, start, stop in zip(keys.ids, keys.starts, keys.starts[1:], strict=False):
            self.seen[document].append(range(start, stop))
        counts = Counter(queries.ids)
        self.runs = max((max(counts[i], len(x)) for i, x in self.seen.items() if i != HIDDEN), default=0)

    def origin(self, document: int) -> int:
        """The place from which the document's depths count. Padding on its left has none."""
        if self.branches:
            return self.branches[document].origin
        return seen[0].start if (seen := self.seen[document]) else 0

    def reach(self, queries: range, document: int, band: Band) -> range:
        """A range that holds every key which these queries of one document see."""
        seen = self.seen[document]
        return overlap(range(seen[0].start, seen[-1].stop), band.seen_by_any(queries)) if seen else range(0)


class Documents:
    """What `Tokens` is told of a batch. If that is nothing, one row stands for all."""

    def __init__(
        self,
        length: int,
        documents: Tensor | None = None,
        padding: Tensor | None = None,
        parents: Tensor | None = None,
        spans: Tensor | None = None,
    ) -> None:
        if documents is not None and not documents.dtype.is_signed:
            documents = documents.long()
        trees = []
        if parents is not None:
            starts = F.pad(
                parents[:, 1:] != torch.arange(length - 1, device=parents.device), (1, 0), value=True
            )
            trees = list(map(_branches, parents, starts))
            numbers = starts.cumsum(1) - 1
            documents = numbers if documents is None else numbers.masked_fill(documents < 0, HIDDEN)
        self.length, self.ids, self.padding = length, documents, padding
        self.parents, self.spans = parents, spans
        self._on_device: dict[torch.device, tuple[Tensor, Tensor]] = {}
        self.rows = []
        for i in range(max((len(x) for x in (documents, padding, spans) if x is not None), default=1)):
            ids = None if documents is None else documents[i]
            queries = keys = Runs([0, length], [0]) if ids is None else Runs.of(ids)
            if padding is not None and padding[i].any():
                keys = Runs.of(torch.where(padding[i].bool(), HIDDEN, 0 if ids is None else ids))
            self.rows.append(RowDocuments(queries, keys))
            self.rows[-1].branches = trees[i] if trees else []
        self.runs = max(row.runs for row in self.rows)  # The most pieces that a document is in.

    def _by_token(self, of_document: Callable[[RowDocuments, int], int]) -> Tensor:
        rows = []
        for row in self.rows:
            runs = row.queries
            values = torch.tensor([of_document(row, document) for document in runs.ids], device="cpu")
            rows.append(values.repeat_interleave(torch.tensor(runs.starts, device="cpu").diff()))
        return torch.stack(rows)

    def depths(self) -> Tensor:
        """[rows, length]: how far each token is from the first of its sequence. A hidden one's is -1."""
        origins = self._by_token(lambda row, i: self.length if i == HIDDEN else row.origin(i))
        return (torch.arange(self.length, device="cpu") - origins).clamp_(min=-1)

    def chunked(self, size: int) -> "Documents":
        """Each chunk of `size` tokens as a document of its own."""
        numbers: dict[int, int] = {HIDDEN: HIDDEN}  # Ids may be too large to multiply.
        documents = self._by_token(lambda _, i: numbers.setdefault(i, len(numbers)))
        chunks = documents * (self.length // size + 1) + self.depths().clamp_(min=0) // size
        padding = None if self.padding is None else self.padding.cpu()
        return Documents(self.length, chunks, padding)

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
        documents, padding = (x if x is None else host.send(x, device) for x in (self.ids, self.padding))
        if documents is None:
            documents = torch.zeros(len(self.rows), self.length, dtype=torch.int8, device=device)
        hidden = documents < 0 if padding is None else (documents < 0) | padding
        # Hidden keys and hidden queries get different ids, so that they do not see each other.
        return documents.clamp(min=HIDDEN), documents.masked_fill(hidden, HIDDEN - 1)
