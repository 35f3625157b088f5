"""Lays each microbatch's tree of documents out in a row, and ties its tokens to the rows as given."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import memory
from torch_5d.runtime.batch import IGNORED, CheckedBatch
from torch_5d.runtime.cut import GivenTokens, Piece, Predictions
from torch_5d.runtime.repack.documents import NeededTokens
from torch_5d.runtime.repack.prefixes import PrefixTree

_STEPS = 8  # lengths that a compiled block may see, from one power of two to the next
_SHORTEST = 16  # of those, and the least step


@dataclass
class _Layout:
    """Tables of ranges, for one microbatch after another. Each is flat, since torch reads that quickest."""

    # What is computed, in order: its start in the stream, its length, its place and its parent's, or -1.
    branches: list[int] = field(default_factory=list)
    # Where the documents' tokens went: the start in the stream, the length, the place and the document.
    runs: list[int] = field(default_factory=list)

    def add(self, tree: PrefixTree, starts: list[int], lengths: list[int]) -> tuple[int, bool]:
        """Returns the row's length, and whether any branch lies apart from its parent."""
        path: list[tuple[int, int]] = []  # The depth and the place of each run from the root to here.
        at, forks = 0, False
        for document, shared in zip(tree.order, tree.shared, strict=True):
            start, length = starts[document], lengths[document]
            while path and path[-1][0] >= shared:
                path.pop()
            if shared < length:
                parent = path[-1][1] + shared - path[-1][0] - 1 if path else -1
                self.branches += start + shared, length - shared, at, parent
                if not path or parent != at - 1:
                    forks |= bool(path)
                    path.append((shared, at))
                at += length - shared
            for depth, place in reversed(path):
                self.runs += start + depth, length - depth, place, document
                length = depth
        return at, forks


def _empty(size: int, dtype: torch.dtype = torch.long) -> Tensor:
    return memory.empty([size], dtype, torch.device("cpu"))


def _at(x: Tensor, index: Tensor) -> Tensor:
    return torch.index_select(x.reshape(-1), 0, index, out=_empty(len(index), x.dtype))


def _ramps(firsts: Tensor, counts: Tensor, step: int = 1) -> Tensor:
    """End to end, `counts` numbers from each of `firsts` on, in steps."""
    some = counts > 0
    firsts, counts = firsts[some], counts[some]
    ends = counts.cumsum(0)
    steps = _empty(int(counts.sum())).fill_(step)
    steps[ends - counts] = firsts - (firsts + step * (counts - 1)).roll(1) * (ends > counts)
    return steps.cumsum_(0)


def _columns(table: list[int]) -> Tensor:
    return torch.tensor(table, dtype=torch.long, device="cpu").view(-1, 4).T.contiguous()


def _sums(x: Tensor, edges: list[int]) -> list[int]:
    return F.pad(x.cumsum(0), (1, 0))[edges].diff().tolist()


def build(
    needed: NeededTokens, trees: Sequence[PrefixTree], offset: int, as_rows: bool, experts: bool
) -> list[Piece]:
    """With `as_rows`, documents of one length that share nothing stay rows, and attention needs no mask."""
    source, layout = needed.source, _Layout()
    starts, lengths = needed.starts.tolist(), (needed.stops - needed.starts).tolist()
    sizes, forked, edges = list[int](), list[bool](), [0]
    for tree in trees:
        size, forks = layout.add(tree, starts, lengths)
        sizes.append(size)
        forked.append(forks)
        edges.append(len(layout.runs) // 4)

    start, length, place, parent = _columns(layout.branches)
    origin = needed.in_source(_ramps(start, length))
    computed = {"ids": source.ids, "positions": source.positions}
    computed |= {"padding": source.padding} if needed.padded and source.padding is not None else {}
    columns = {name: _at(x, origin).split(sizes) for name, x in computed.items()}
    documents, origins = _ramps((parent < 0).cumsum(0), length, 0).split(sizes), origin.split(sizes)
    if any(forked):
        parents = _ramps(place - 1, length).index_put_((length.cumsum(0) - length,), parent).split(sizes)

    start, length, place, document = _columns(layout.runs)
    first, count = needed.counted_within(start, start + length)
    index, labels = _at(needed.counted, _ramps(first, count)), _sums(count, edges)
    places = _ramps(place - start, count, 0).add_(index).split(labels)
    indices = needed.in_source(index).split(labels)

    pieces = []
    for i, tree in enumerate(trees):
        if not tree.order:
            pieces.append(Piece.blank())
            continue
        alike = as_rows and not any(tree.shared) and len({lengths[x] for x in tree.order}) == 1
        rows = len(tree.order) if alike else 1
        own = {name: x[i].view(rows, -1) for name, x in columns.items()}
        width, padding = sizes[i] // rows, own.get("padding")
        packed = CheckedBatch(
            own["ids"],
            own["positions"],
            documents[i][None] if not alike and tree.shared.count(0) > 1 else None,
            padding if padding is not None and padding.any() else None,
            _filled(IGNORED, rows, width),
            placed=True,
            task=source.task,
            images=source.images and source.images.take(origins[i].view(rows, -1)),
        )
        at = (places[i] // width, places[i] % width) if rows > 1 else (_filled(0, labels[i]), places[i])
        predictions = Predictions(at[0], at[1], indices[i], source, offset)
        piece = Piece(packed, predictions, origin=origins[i].view(rows, -1))
        piece.parents = parents[i][None] if forked[i] else None
        if experts:
            runs = (x[edges[i] : edges[i + 1]] for x in (place, length, needed.rows[document], count))
            piece.given = _given_tokens(*runs, padding=packed.padding)
        pieces.append(piece)
    return pieces


def _filled(value: int, *shape: int) -> Tensor:
    return torch.full((), value, device="cpu").expand(shape)


def _given_tokens(*runs: Tensor, padding: Tensor | None) -> GivenTokens:
    place, length, row, counted = runs
    rows, row = row.unique(return_inverse=True)
    token, of_token = _ramps(place, length), _ramps(row, length, 0)
    if padding is not None:
        real = ~padding.flatten()[token]
        token, of_token = token[real], of_token[real]
    return GivenTokens(token, of_token, torch.zeros_like(rows).index_add_(0, row, counted))


def lengthened(piece: Piece, room: int) -> Piece:
    """To one of few lengths, for compiled blocks, by a document that counts for nothing."""
    rows, length = piece.rows, piece.rows.ids.size(1)
    step = max(2 ** (length.bit_length() - 1) // _STEPS, _SHORTEST)
    more = min(-length % step, room - length)
    if not piece.real:
        return Piece.blank(1, length + max(more, 0))
    if more <= 0:
        return piece
    documents = torch.zeros_like(rows.ids) if rows.documents is None else rows.documents
    longer: dict[str, Any] = {
        name: F.pad(x, (0, more))
        for name in ("ids", "positions", "padding")
        if (x := getattr(rows, name)) is not None
    }
    longer["documents"] = F.pad(documents, (0, more), value=int(documents[0, -1]) + 1)
    longer["images"] = rows.images and rows.images.lengthened(more)
    rows = dataclasses.replace(rows, **longer, targets=_filled(IGNORED, 1, length + more))
    assert piece.origin is not None
    piece = dataclasses.replace(piece, rows=rows, origin=F.pad(piece.origin, (0, more), value=-1))
    if piece.parents is not None:
        filler = torch.arange(length, length + more - 1, device="cpu")
        piece.parents = torch.cat([piece.parents, F.pad(filler, (1, 0), value=-1)[None]], 1)
    return piece
