"""Finds the documents of a batch, and the tokens of each that must be computed."""

import dataclasses
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.runtime.batch import IGNORED, CheckedBatch
from torch_5d.runtime.repack.limits import KeptTokens


@dataclass
class NeededTokens:
    """Each document is a range of one stream of tokens: those of `source`, flattened, less any holes."""

    source: CheckedBatch
    places: Tensor | None  # of the stream's tokens in `source`, unless they are all there
    counted: Tensor  # the stream's tokens that predict a label, in order
    padded: bool  # whether a document holds padding
    starts: Tensor  # for each document that is needed at all
    stops: Tensor
    rows: Tensor  # as given, numbered through the parts of a list
    given: tuple[Tensor, Tensor]  # the length and the row of every document, as it was passed

    def in_source(self, index: Tensor) -> Tensor:
        return index if self.places is None else self.places[index]

    def counted_within(self, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor]:
        """For ranges of the stream, the first of `counted` in each and how many it has."""
        first = torch.searchsorted(self.counted, starts)
        return first, torch.searchsorted(self.counted, stops) - first


def find(parts: list[CheckedBatch], kept: KeptTokens) -> NeededTokens:
    starts, rows = _starts(parts)
    source = parts[0] if len(parts) == 1 else _joined(parts, starts)
    stops = F.pad(starts[1:], (0, 1), value=source.ids.numel())
    given = stops - starts, rows
    predicts = (source.targets != IGNORED).flatten()
    counted, places, padded = _where(predicts), None, False
    if not kept.tails:
        # A span's tokens see those after them, and an image that no label needs gives the tower zeros.
        wanted = _where(predicts | source.images.marked.flatten()) if source.images else counted
        earlier = torch.searchsorted(wanted, stops)
        stops = (wanted[earlier - 1] + 1) * (earlier > 0) if len(wanted) else earlier
    if source.padding is not None:
        padding = source.padding.flatten()
        live = ~padding | predicts  # A label after padding is predicted by the padding.
        first, stops, holes = _trimmed(live, starts, stops)
        padded = bool((padding & predicts).any()) or kept.left_padding or (holes and kept.holes)
        starts = starts if kept.left_padding else first
        if holes and not kept.holes:
            places = _where(live)
            starts, stops, counted = (torch.searchsorted(places, x) for x in (starts, stops, counted))
    needed = stops > starts
    return NeededTokens(source, places, counted, padded, starts[needed], stops[needed], rows[needed], given)


def _where(x: Tensor) -> Tensor:
    return x.nonzero().view(-1)


def _starts(parts: list[CheckedBatch]) -> tuple[Tensor, Tensor]:
    """Each document's first place among all parts' tokens, and its row."""
    starts, rows, above = [], [], 0
    for part, offset in zip(parts, accumulate((x.ids.numel() for x in parts), initial=0), strict=False):
        length = part.ids.size(1)
        own = torch.arange(len(part), device="cpu") * length
        if part.documents is not None:  # Each row numbers them from 1.
            numbers = torch.arange(1, int(part.documents[:, -1].max()) + 1, device="cpu")
            places = torch.searchsorted(part.documents.contiguous(), numbers.repeat(len(part), 1))
            own = (own[:, None] + places)[places < length]
        starts.append(own + offset)
        rows.append(own // length + above)
        above += len(part)
    return torch.cat(starts), torch.cat(rows)


def _trimmed(live: Tensor, starts: Tensor, stops: Tensor) -> tuple[Tensor, Tensor, bool]:
    """Ranges from their first `live` token to their last, and whether any has others in between."""
    framed = F.pad(live, (1, 1))
    begins, ends = _where(framed[1:] != framed[:-1]).view(-1, 2).T.contiguous()  # of the live runs
    first, after = torch.searchsorted(ends, starts, right=True), torch.searchsorted(begins, stops)
    starts = torch.maximum(starts, F.pad(begins, (0, 1), value=len(live))[first])
    stops = torch.minimum(stops, F.pad(ends, (1, 0))[after])
    return starts, stops, bool((after - first > 1).any())


def can_join(parts: list[CheckedBatch]) -> bool:
    """Whether their labels carry the same things, and none so large that a copy would cost memory."""

    def form(part: CheckedBatch) -> Any:
        tensors = part.extras | ({} if part.weights is None else {"": part.weights})
        return {key: (x.dtype, x.device) for key, x in tensors.items()}

    small = all(x.ndim == 2 for part in parts for x in part.extras.values())
    small = small and all(part.values is None and part.images is None for part in parts)
    return small and all(form(part) == form(parts[0]) for part in parts)


def _joined(parts: list[CheckedBatch], starts: Tensor) -> CheckedBatch:
    """As one row, in which each token keeps its flat place."""

    def row(tensors: Any) -> Tensor:
        return torch.cat([x.reshape(1, -1) for x in tensors], 1)

    paddings = (torch.zeros_like(x.ids, dtype=torch.bool) if x.padding is None else x.padding for x in parts)
    return dataclasses.replace(
        parts[0],
        ids=(ids := row(x.ids for x in parts)),
        positions=row(x.positions for x in parts),
        documents=torch.zeros_like(ids).index_fill_(1, starts, 1).cumsum_(1),
        padding=row(paddings) if any(x.padding is not None for x in parts) else None,
        targets=row(x.targets for x in parts),
        weights=None if parts[0].weights is None else row(x.weights for x in parts),
        extras={key: row(x.extras[key] for x in parts) for key in parts[0].extras},
    )
