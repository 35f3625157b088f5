"""Packs documents into rows, and deals the rows to data ranks.

All ranks follow one stream of rows, so a step's global batch does not depend on the layout, and a bad line
stops all ranks at the same step. Packing needs only lengths. So the ranks measure a share of the records each
and add up what they found, and then each tokenises the records of its own rows.
"""

import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_5d.core.layout import even
from torch_5d.train.data import order
from torch_5d.train.data.corpus import Corpus
from torch_5d.train.data.encoder import IGNORED, Encoder, Tokens
from torch_5d.train.data.order import Place
from torch_5d.train.data.sources import Record
from torch_5d.train.data.tokenizer import Tokenizer
from torch_5d.train.errors import InputError

Batch = dict[str, Tensor]
_AHEAD_SIZE = 4  # Characters that are read ahead for each token that a batch needs.
_AHEAD_RECORDS = 2**16
_BAD = -1


class DataChanged(InputError):
    """A checkpoint's place in the data no longer holds what it held."""


class Team(NamedTuple):
    """The processes that follow a stream together."""

    rank: int = 0
    size: int = 1
    total: Callable[[list[int]], list[int]] = list  # Each number's sum over the team.


ALONE = Team()


@dataclass(frozen=True)
class Data:
    name: str
    corpus: Corpus
    encoder: Encoder
    length: int
    repeat: bool
    seed: int | None = None  # Shuffles.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.tokenizer

    @property
    def vocab_size(self) -> int:
        return self.encoder.vocab_size

    def batches(self, rows: int, rank: int = 0, size: int = 1, team: Team = ALONE) -> Iterator[Batch]:
        """Batches of `rows` rows for one of `size` data ranks. The last may have fewer, or none."""
        stream = Stream(self, team)
        return iter(lambda: stream.take(rows * size, rank, size), None)

    def check(self, tokens: int) -> None:
        """Reads at most one pass over the first `tokens` tokens as stored, to fail before a run does."""
        shards, longest = self.corpus.shards(None), 0
        for record, _ in order.records(shards, Place(), seed=None, unordered=False, repeat=False):
            length = len(self.encoder(record).ids)
            tokens, longest = tokens - length, max(longest, length)
            if tokens <= 0 and longest > 1:
                return
        if longest < 2:
            raise InputError(f"The {self.name} data holds no text.")


@dataclass
class _Item:
    record: Record
    place: Place
    length: int = 0
    whole: bool = False
    tokens: Tokens | None = None


class _Span(NamedTuple):
    item: _Item
    part: slice


class Stream:
    """The rows of some data, from its start or from a `state()`. All of the team make the same calls."""

    def __init__(self, data: Data, team: Team = ALONE, state: dict[str, Any] | None = None) -> None:
        self.data, self.team = data, team
        shards = data.corpus.shards(None if data.seed is None else data.length)
        self._order = None if data.seed is None else [data.seed, len(shards)]
        place = _place_of(state)
        self._records = order.records(
            shards, place, seed=data.seed, unordered=data.corpus.unordered, repeat=data.repeat
        )
        self._ahead: deque[_Item] = deque()
        self._item: _Item | None = None
        self._taken = 0  # Of the item's tokens.
        self._fruitful = place.epoch  # The last epoch that gave a token.
        if state:
            self._go_on(state)

    @property
    def epoch(self) -> int:
        return self._item.place.epoch if self._item else 0

    def take(self, rows: int, rank: int = 0, size: int = 1) -> Batch | None:
        """One of `size` data ranks' share of the next `rows` rows, or None at the end."""
        ahead = _AHEAD_SIZE * rows * self.data.length
        packed = list(itertools.islice(iter(lambda: self._row(ahead), []), rows))
        mine = even(len(packed), size, rank)
        return self._batch(packed[mine.start : mine.stop]) if packed else None

    def state(self) -> dict[str, Any] | None:
        """The place in the data, as JSON values. It is the same on every rank, and on every layout."""
        if self._item is None:
            return None
        epoch, group, marks, turn = self._item.place
        return {
            "place": [epoch, group, [list(mark) for mark in marks], turn],
            "taken": self._taken,
            "order": self._order,
            "checksum": zlib.crc32(self._tokens(self._item).ids.tobytes()),
        }

    def _go_on(self, state: dict[str, Any]) -> None:
        """Only the record at the place must be the same, so later lines can be mended, or files added."""
        cause = ""
        try:
            self._item, self._taken = _Item(*next(self._records)), state["taken"]
            tokens = self._tokens(self._item)
            self._item.length, self._item.whole = len(tokens.ids), tokens.whole
            if self.state() == state:
                return
        except StopIteration:
            pass
        except InputError as error:
            cause = f" ({str(error).rstrip('.')})"
        raise DataChanged(
            f"The checkpoint's place in the {self.data.name} data no longer holds what it held{cause}. The "
            "files, the tokenizer or the shuffling have changed. Restore them, or read the data from its "
            "start with --checkpoint.exclude_from_loading dataloader."
        )

    def _row(self, ahead: int) -> list[_Span]:
        spans: list[_Span] = []
        room = self.data.length
        while room and (item := self._unfinished(ahead)):
            if item.whole and spans and item.length > room:
                break
            count = min(item.length - self._taken, room)
            spans.append(_Span(item, slice(self._taken, self._taken + count)))
            self._taken, room = self._taken + count, room - count
        return spans

    def _unfinished(self, ahead: int) -> _Item | None:
        while self._item is None or self._taken == self._item.length:
            if not self._ahead and not self._measure(ahead):
                return None
            item = self._ahead.popleft()
            if item.length == _BAD:
                self._tokens(item)  # Raises on every rank what the one that measured it met.
                raise InputError(f"{item.record.where()}: some ranks cannot read this, and others can.")
            if item.length:
                self._item, self._taken, self._fruitful = item, 0, item.place.epoch
            elif item.place.epoch > self._fruitful + 1:
                raise InputError(f"The {self.data.name} data holds no text.")
        return self._item

    def _measure(self, size: int) -> bool:
        items = []
        for record, place in itertools.islice(self._records, _AHEAD_RECORDS):
            items.append(_Item(record, place))
            if (size := size - max(record.size, 1)) <= 0:
                break
        if not items:
            if self.data.repeat:
                raise InputError(f"The {self.data.name} data holds no text.")
            return False
        numbers = [0] * len(items)
        for index in even(len(items), self.team.size, self.team.rank):
            try:
                tokens = self._tokens(items[index])
                numbers[index] = 2 * len(tokens.ids) + tokens.whole
            except InputError:
                numbers[index] = 2 * _BAD
        for item, number in zip(items, self.team.total(numbers), strict=True):
            item.length, item.whole = number // 2, bool(number % 2)
        self._ahead.extend(items)
        return True

    def _tokens(self, item: _Item) -> Tokens:
        if item.tokens is None:
            item.tokens = self.data.encoder(item.record, alone=self.data.seed is not None)
        return item.tokens

    def _batch(self, rows: list[list[_Span]]) -> Batch:
        shape = len(rows), self.data.length
        ids, labels, ends = (
            np.zeros(shape, np.int64),
            np.full(shape, IGNORED, np.int64),
            np.zeros(shape, bool),
        )
        for index, spans in enumerate(rows):
            end = 0
            for item, part in spans:
                tokens = self._tokens(item)
                if len(tokens.ids) != item.length:
                    raise InputError(f"{item.record.where()}: the ranks see different data here.")
                start, end = end, end + part.stop - part.start
                for target, source in ((ids, tokens.ids), (labels, tokens.labels), (ends, tokens.ends)):
                    target[index, start:end] = source[part]
            ends[index, end - 1] = True  # Padding is one more document, with no labels.
        places = np.arange(shape[1])
        positions = places - np.maximum.accumulate(places * np.roll(ends, 1, axis=1), axis=1)
        labels[positions == 0] = IGNORED
        batch = {"input_ids": ids, "position_ids": positions, "labels": labels}
        return {key: torch.from_numpy(value) for key, value in batch.items()}


def _place_of(state: dict[str, Any] | None) -> Place:
    if not state:
        return Place()
    epoch, group, marks, turn = state["place"]
    return Place(epoch, group, tuple((offset, number) for offset, number in marks), turn)
