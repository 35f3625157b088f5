"""Cuts a data rank's batch into microbatches. No collective happens here."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.core.shard_spec import even
from torch_5d.runtime.batch import IGNORED, CheckedBatch, GivenBatch, blank


@dataclass
class Predictions:
    """An entry for each counted label. Several may be predicted by one token."""

    row: Tensor  # the token that predicts it, in the microbatch
    place: Tensor
    index: Tensor  # that token in `source`, flattened
    source: CheckedBatch  # rows as given, with their targets, weights and extras
    offset: int  # the places before `source` in the given batch

    @classmethod
    def of(cls, rows: CheckedBatch, offset: int) -> "Predictions":
        index, length = (rows.targets != IGNORED).flatten().nonzero().flatten(), rows.ids.size(1)
        row = index // length
        return cls(row, index.sub(row, alpha=length), index, rows, offset)

    def __getitem__(self, kept: Tensor) -> "Predictions":
        return Predictions(self.row[kept], self.place[kept], self.index[kept], self.source, self.offset)

    def take(self, x: Tensor) -> Tensor:
        """A tensor of `source`: [rows, length, ...] -> [predictions, ...]"""
        return x[self.index // x.size(1), self.index % x.size(1)]

    @property
    def origin(self) -> Tensor:
        """Each label's own place in the given batch, flattened."""
        return self.offset + self.index + self.source.task.shift


class GivenTokens(NamedTuple):
    """An entry for each real token of the rows as given. Several may be computed as one."""

    token: Tensor  # its place in the microbatch, flattened
    row: Tensor  # the row that it was given in, numbered from 0
    counted: Tensor  # for each such row, its labels

    @classmethod
    def of(cls, rows: CheckedBatch, real: bool) -> "GivenTokens":
        there = torch.full_like(rows.ids, real, dtype=torch.bool) if rows.padding is None else ~rows.padding
        token = there.flatten().nonzero().flatten()
        return cls(token, token // rows.ids.size(1), (rows.targets != IGNORED).sum(1))


@dataclass
class Piece:
    """One microbatch, before context and tensor ranks share its tokens out.

    The other fields are those of a repacked one, whose `rows` have no targets: `predictions` has its labels.
    """

    rows: CheckedBatch
    predictions: Predictions
    real: bool = True
    origin: Tensor | None = None  # each token's place in `predictions.source`, flattened, or -1 for filler
    parents: Tensor | None = None  # as `Tokens` takes them, if its documents fork
    given: GivenTokens | None = None  # if the model has experts
    work: int | None = None  # in the unit of `TokenCosts`

    @classmethod
    def blank(cls, rows: int = 1, length: int = 1) -> "Piece":
        """It counts for nothing, and keeps a rank in step with the others."""
        empty = blank(rows, length)
        return cls(empty, Predictions.of(empty, 0), real=False)


def shares(rows: CheckedBatch, count: int) -> list[range]:
    return [even(len(rows), count, i) for i in range(count)]


def cut(given: GivenBatch, count: int) -> list[Piece]:
    """The user's own microbatches if the batch was a list, and else `count` even shares of its rows."""
    parts = given.parts
    if not given.listed:
        parts = [parts[0][r.start : r.stop] for r in shares(parts[0], count)]
    offsets = accumulate((rows.ids.numel() for rows in parts), initial=0)
    return [
        Piece(rows, Predictions.of(rows, offset)) if len(rows) else Piece.blank()
        for rows, offset in zip(parts, offsets, strict=False)
    ]


def restore(given: GivenBatch, flat: Tensor) -> Tensor | list[Tensor]:
    """Values at their labels' `origin`, in the shapes that the user passed."""
    shaped = [
        x.view(rows.ids.shape).sum(1).to(x.dtype) if rows.task.by_row else x.view(rows.ids.shape)
        for rows, x in zip(given.parts, flat.split([rows.ids.numel() for rows in given.parts]), strict=True)
    ]
    return shaped if given.listed else shaped[0].contiguous()
