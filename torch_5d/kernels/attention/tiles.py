"""Cuts what a mask shows of a block into tiles: rectangles that one kernel call each computes.

Large tiles need no mask, or only one over their keys. Dense masks go to thin strips along the edges of
the band, and to strips of documents that are too short for a call of their own.
"""

import enum
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch_5d.kernels.attention.masks import Band, RowDocuments, hull, overlap
from torch_5d.kernels.attention.regions import Mask


class TileMask(enum.Flag):
    """What hides pairs within a tile."""

    NONE = 0
    CAUSAL = enum.auto()  # The kernel's own triangle, on a square. It comes alone.
    BAND = enum.auto()  # The band's edge.
    KEYS = enum.auto()  # Some keys, from all queries alike.
    DOCUMENTS = enum.auto()  # Ids, pair by pair.


class Grain(NamedTuple):
    """The sizes of tiles that suit a kernel."""

    strip: int  # Most queries under a dense mask.
    width: int  # Most keys under a dense mask. Unless bounded, at least core + 2 x strip.
    core: int  # Fewest keys that are worth parting from a masked tile.
    triangle: int  # The largest causal square that the kernel computes with little waste.
    bounded: bool = False  # Whether every tile is at most strip x width, because its scores are stored.


class Tile(NamedTuple):
    rows: slice
    queries: range  # Positions in the sequence.
    keys: range
    mask: TileMask
    band: Band
    q: slice  # The same tokens, as places in this rank's queries and in the block.
    k: slice


Rectangle = tuple[range, range, TileMask]


def plan_tiles(queries: list[range], keys: list[range], mask: Mask, grain: Grain) -> list[Tile]:
    """The tiles between a tensor that holds the spans `queries` and one that holds the spans `keys`."""
    tiles = []
    for q_span, q_at in zip(queries, accumulate(map(len, queries), initial=0), strict=False):
        reach = hull(mask.reach(q_span))
        for k_span, k_at in zip(keys, accumulate(map(len, keys), initial=0), strict=False):
            if not overlap(k_span, reach):
                continue
            found = _of_batch(q_span, k_span, mask.documents.rows, mask.band, grain)
            banded = [(rows, rectangle, mask.band) for rows, rectangle in found]
            for rows, (q, k, kind), band in [*banded, *_of_regions(q_span, k_span, mask, grain)]:
                places = _place(q, q_at - q_span.start), _place(k, k_at - k_span.start)
                tiles.append(Tile(rows, q, k, kind, band, *places))
    return tiles


def _of_regions(
    queries: range, keys: range, mask: Mask, grain: Grain
) -> Iterator[tuple[slice, Rectangle, Band]]:
    alike = all(regions == mask.regions[0] for regions in mask.regions)
    for i, regions in enumerate(mask.regions[:1] if alike else mask.regions):
        for q, k, band in regions:
            for rectangle in _of_band(overlap(q, queries), overlap(k, keys), _no_holes, band, grain):
                yield slice(None) if alike else slice(i, i + 1), rectangle, band


def _no_holes(keys: range) -> TileMask:
    return TileMask.NONE


def _holes(row: RowDocuments, document: int, keys: range) -> TileMask | None:
    """None if the document has none of these keys."""
    owner = row.keys.only(keys)
    return TileMask.KEYS if owner is None else TileMask.NONE if owner == document else None


def _place(span: range, shift: int) -> slice:
    return slice(span.start + shift, span.stop + shift)


def _of_batch(
    queries: range, keys: range, rows: list[RowDocuments], band: Band, grain: Grain
) -> Iterator[tuple[slice, Rectangle]]:
    by_row = [list(_of_row(queries, keys, row, band, grain)) for row in rows]
    found = [rectangle for row in by_row for rectangle in row]
    q, k = hull([r[0] for r in found]), hull([r[1] for r in found])
    if all(row == by_row[0] for row in by_row):
        yield from ((slice(None), rectangle) for rectangle in by_row[0])
    elif max(len(q), len(k)) <= grain.strip:
        yield slice(None), (q, k, TileMask.BAND | TileMask.DOCUMENTS)
    else:
        for i, row in enumerate(by_row):
            yield from ((slice(i, i + 1), rectangle) for rectangle in row)


def _of_row(queries: range, keys: range, row: RowDocuments, band: Band, grain: Grain) -> Iterator[Rectangle]:
    for runs in _strips(queries, keys, row, band, grain):
        q, k = hull([run[0] for run in runs]), hull([run[1] for run in runs])
        if len(runs) == 1:
            yield from _of_band(q, k, partial(_holes, row, runs[0][2]), band, grain)
        else:
            edge = TileMask.NONE if overlap(k, band.seen_by_all(q)) == k else TileMask.BAND
            yield from ((q, part, TileMask.DOCUMENTS | edge) for part in _pieces(k, grain.width))


def _strips(
    queries: range, keys: range, row: RowDocuments, band: Band, grain: Grain
) -> Iterator[list[tuple[range, range, int]]]:
    """Runs of queries with their keys and document, gathered for as long as they fit in one strip."""
    strip: list[tuple[range, range, int]] = []
    for run, document in row.queries.within(queries):
        if seen := overlap(keys, row.reach(run, document, band)):
            if strip and run.stop - strip[0][0].start > grain.strip:
                yield strip
                strip = []
            strip.append((run, seen, document))
    if strip:
        yield strip


def _of_band(
    queries: range, keys: range, holes_in: Callable[[range], TileMask | None], band: Band, grain: Grain
) -> Iterator[Rectangle]:
    q, k = overlap(queries, band.seeing(keys)), overlap(keys, band.seen_by_any(queries))
    if not q or not k or (holes := holes_in(k)) is None:
        return
    core = overlap(k, band.seen_by_all(q))
    triangle = q == k and band.after == 0 and band.before >= len(q) - 1 and not holes
    if core == k and grain.bounded:
        yield from ((a, b, holes) for a in _pieces(q, grain.strip) for b in _pieces(k, grain.width))
    elif core == k:
        yield q, k, holes
    elif triangle and len(q) <= grain.triangle:
        yield q, k, TileMask.CAUSAL
    elif len(core) > grain.core:
        # The core's last key goes to the edge, which makes a causal edge a square.
        stop = core.stop - (core.stop < k.stop)
        for part in (range(k.start, core.start), range(core.start, stop), range(stop, k.stop)):
            yield from _of_band(q, part, holes_in, band, grain) if part else ()
    elif len(q) > grain.strip:
        half = -(-len(q) // (2 * grain.strip)) * grain.strip
        for part in (q[:half], q[half:]):
            yield from _of_band(part, k, holes_in, band, grain)
    else:
        yield from ((q, part, TileMask.BAND | holes) for part in _pieces(k, grain.width))


def _pieces(span: range, size: int) -> list[range]:
    return [span[i : i + size] for i in range(0, len(span), size)]
