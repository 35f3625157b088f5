"""A layer's whole mask: the documents under its band, and the regions that queries see besides.

A branch of a tree sees a region of each ancestor, and a span the triangle ahead of its tokens. No two
regions share a pair, and none shares one with the documents, so kernels compute them apart and merge.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch_5d.kernels.attention.masks import HIDDEN, SPANS, Band, Documents, RowDocuments, Runs, overlap


class MaskRegion(NamedTuple):
    """No token in it is hidden. Its band may lie wholly before or after the diagonal."""

    queries: range
    keys: range
    band: Band


class Mask:
    def __init__(self, documents: Documents, band: Band) -> None:
        if documents.parents is not None and band.after:
            raise ValueError("Only causal attention can share a prefix, which must not see what follows.")
        self.band = band
        self.documents = documents.chunked(band.chunk) if band.chunk else documents
        self.regions = [_of_ancestors(row, band) for row in documents.rows]  # For each row.
        if band.spans and documents.spans is not None:
            for i, spans in enumerate(map(Runs.of, documents.spans)):
                _check_branches(documents.rows[i], spans)
                self.regions[i] += _of_spans(self.documents.rows[i], spans, band, documents.length)

    def reach(self, queries: range) -> list[range]:
        """Ranges that hold every key which these queries see, in any row."""
        found = {self.documents.reach(queries, self.band)}
        for region in (region for row in self.regions for region in row):
            if part := overlap(region.queries, queries):
                found.add(overlap(region.keys, region.band.seen_by_any(part)))
        return list(found)


def _of_ancestors(row: RowDocuments, band: Band) -> list[MaskRegion]:
    """Neighbours that see all of the same keys, as the answers to a prompt do, are one region."""
    found: list[MaskRegion] = []
    whole: dict[tuple[range, int], int] = {}  # Regions with no edge, by their keys and their queries' end.
    for region in _by_branch(row, band):
        queries, keys, edges = region
        if edges.seen_by_all(queries).start > keys.start:
            found.append(region)
            continue
        index = whole.pop((keys, queries.start), len(found))
        start = found[index].queries.start if index < len(found) else queries.start
        found[index : index + 1] = [MaskRegion(range(start, queries.stop), keys, Band(queries.stop, 0))]
        whole[keys, queries.stop] = index
    return found


def _by_branch(row: RowDocuments, band: Band) -> Iterator[MaskRegion]:
    for branch in row.branches:
        if branch.parent < 0:
            continue
        queries, first = branch.tokens, branch.tokens.start - branch.origin
        least = first - band.before  # The least depth that any of its tokens sees.
        if band.chunk:
            least, queries = (
                max(least, first - first % band.chunk),
                queries[: band.chunk - first % band.chunk],
            )
        below = branch
        while below.parent >= 0 and below.tokens.start - below.origin > least:
            above = row.branches[below.above]
            keys = range(max(above.tokens.start, above.origin + least), below.parent + 1)
            # The tokens that lie between the two in the row are no part of their distance.
            edges = Band(band.before + branch.origin - above.origin, 0)
            for seen, _ in row.keys.within(keys):
                for run, _ in row.queries.within(overlap(queries, edges.seeing(seen))):
                    yield from [MaskRegion(run, seen, edges)] if run else ()
            below = above


def _of_spans(row: RowDocuments, spans: Runs, band: Band, length: int) -> Iterator[MaskRegion]:
    ahead, behind = Band(-1, length), Band(length, -band.before - 1)
    for span, _ in spans.within(range(length)):
        sides = (ahead, behind) if SPANS[band.spans] == "whole" and len(span) > band.before + 1 else (ahead,)
        for queries, document in row.queries.within(span):
            for keys, owner in row.keys.within(span):
                yield from (MaskRegion(queries, keys, side) for side in sides if owner == document)


def _check_branches(row: RowDocuments, spans: Runs) -> None:
    for branch in row.branches:
        if branch.parent >= 0 and (span := spans.only(range(branch.parent, branch.parent + 1))) != HIDDEN:
            goes_on = branch.parent + 1 < row.branches[branch.above].tokens.stop
            followers = [branch.tokens.start, *[branch.parent + 1] * goes_on]
            if any(spans.only(range(place, place + 1)) == span for place in followers):
                raise ValueError(
                    f"Token {branch.tokens.start} branches off within a span, at token {branch.parent}. A "
                    "span's tokens see each other, so share all of it or none."
                )
