"""Deals a stream's rows to data ranks, as batches."""

import abc
import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_5d.context.costs import TokenCosts
from torch_5d.recipe.errors import InputError, RecordError
from torch_5d.train.data.dealing import deal
from torch_5d.train.data.encoder import IGNORED
from torch_5d.train.data.feed import Feed, Item
from torch_5d.train.data.processor import BatchImages
from torch_5d.train.data.sources import BadRecord
from torch_5d.train.data.statistics import DataStatistics

if TYPE_CHECKING:
    from torch_5d.train.data.stream import Data

Batch = dict[str, Tensor]
_AHEAD_SIZE = 4  # Characters that are read ahead for each token that a batch needs.
_AHEAD_TO_COUNT = 2**22  # Characters.


class RowPart(NamedTuple):
    """A record's tokens in one row."""

    item: Item
    part: slice
    feed: Feed


class Rows(abc.ABC):
    """The rows of some data, from its start or from a `state()`. All readers make the same calls."""

    data: "Data"
    statistics: DataStatistics
    dealt = 0  # The rows of the last `take`, over all data ranks.
    with_pixels = True  # A count or a preview needs none.

    @abc.abstractmethod
    def row(self, ahead: int) -> list[RowPart]:
        """The next, or nothing at the end. When it must read, it reads about `ahead` characters."""

    @abc.abstractmethod
    def state(self) -> dict[str, Any] | None:
        """The place in the data, as JSON values. It is the same on every rank, and on every layout."""

    @abc.abstractmethod
    def notes(self) -> list[str]:
        """What the user should hear of, since the last call."""

    @abc.abstractmethod
    def totals(self) -> str: ...

    @abc.abstractmethod
    def summary(self) -> dict[str, Any]: ...

    def take(self, rows: int, rank: int = 0, size: int = 1, costs: TokenCosts | None = None) -> Batch | None:
        """One of `size` data ranks' share of the next `rows` rows, even by `costs`. None at the end."""
        ahead = _AHEAD_SIZE * rows * self.data.length
        packed = list(itertools.islice(iter(lambda: self.row(ahead), []), rows))
        self.dealt, mine = len(packed), deal(packed, size, costs)[rank]
        return self._batch([packed[index] for index in mine]) if packed else None

    def count(self) -> tuple[int, int]:
        """Reads to the end, and gives the rows and the tokens that were left."""
        rows = tokens = 0
        # Data that repeats would be read far past its end if it is small.
        while row := self.row(min(tokens + self.data.length, _AHEAD_TO_COUNT)):
            rows, tokens = rows + 1, tokens + tokens_in(row)
        return rows, tokens

    def _batch(self, rows: list[list[RowPart]]) -> Batch:
        shape = len(rows), self.data.length
        ids, labels = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
        ends, real = np.zeros(shape, bool), np.zeros(shape, np.int64)
        images, texts = BatchImages(shape, self.with_pixels), []
        for index, spans in enumerate(rows):
            end = 0
            for item, part, feed in spans:
                tokens = feed.tokens(item)
                if len(tokens.ids) != item.length + item.lost:
                    raise InputError(f"{item.record.where()}: the ranks see different data here.")
                start, end = end, end + part.stop - part.start
                for target, source in ((ids, tokens.ids), (labels, tokens.labels), (ends, tokens.ends)):
                    target[index, start:end] = source[part]
                if tokens.images is None:
                    texts.append((item, tokens.ids[part]))
                    continue
                try:
                    images.add(tokens.images, index, start, part)
                except BadRecord as problem:
                    raise RecordError(f"{item.record.where()}: {problem}") from None
            ends[index, end - 1], real[index, :end] = True, 1  # Padding is one more document, with no labels.
        places = np.arange(shape[1])
        positions = places - np.maximum.accumulate(places * np.roll(ends, 1, axis=1), axis=1)
        labels[positions == 0] = IGNORED
        layout = {"attention_mask": real} if self.data.packing is False else {"position_ids": positions}
        batch = {"input_ids": ids, **layout, "labels": labels}
        for item, own in texts if images.pixels else ():
            if (processor := self.data.encoder.processor) and processor.token in own:
                raise RecordError(f"{item.record.where()}: the record has an image's token, and no image.")
        return {key: torch.from_numpy(value) for key, value in batch.items()} | images.tensors()


def tokens_in(row: list[RowPart]) -> int:
    return sum(x.part.stop - x.part.start for x in row)
