"""Reads records ahead of the rows that need them, and measures them.

Packing needs only lengths. So the ranks measure a share of the records each and add up what they found, and
then each tokenises the records of its own rows.
"""

import enum
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_5d.core.shard_spec import even
from torch_5d.recipe.errors import InputError, Interruption
from torch_5d.train.data.encoder import IGNORED, EncodedRecord
from torch_5d.train.data.order import Place
from torch_5d.train.data.sources import Record, held

_AHEAD_RECORDS = 2**16
_AHEAD_IMAGES = 2  # Records for each reader.


class Readers(NamedTuple):
    """The processes that follow a stream together."""

    rank: int = 0
    size: int = 1
    total: Callable[[list[int]], list[int]] = list  # Each number's sum over the readers.
    share: Callable[[Any], Any] = lambda value: value  # The first rank's value.

    def from_first(self, work: Callable[[], Any]) -> Any:
        """What `work` gives or raises on the first rank, which alone does it."""
        outcome = None
        if self.rank == 0:
            try:
                outcome = work()
            except (InputError, Interruption) as error:
                outcome = error
        if isinstance(outcome := self.share(outcome), Exception):
            raise outcome
        return outcome


ALONE = Readers()


class Kind(enum.IntFlag):
    BAD = enum.auto()
    WHOLE = enum.auto()  # It takes a new row rather than be split.
    PROMPTED = enum.auto()  # It is never split.
    CLOSED = enum.auto()  # Its last token ends a document.
    DIVIDED = enum.auto()  # So does another.
    SHORTENED = enum.auto()  # The chat template left out reasoning.
    IMAGES = enum.auto()


@dataclass
class Item:
    record: Record
    place: Place
    length: int = 0  # The tokens that go into rows.
    lost: int = 0  # And those that do not.
    kind: int = 0
    typical: int = 0  # If it is divided, the mean over its tokens of their documents' lengths.
    tokens: EncodedRecord | None = None
    checksum: int | None = None

    def measure(self, tokens: EncodedRecord, row: int) -> None:
        """A record with a prompt keeps its beginning, or is left out if nothing there counts.

        No image is cut.
        """
        self.length, prompted = len(tokens.ids), tokens.prompted
        if prompted:
            self.length = min(self.length, row) if (tokens.labels[1:row] != IGNORED).any() else 0
        if tokens.images and tokens.images.end > row:
            self.length = 0
        self.lost = len(tokens.ids) - self.length
        facts = {
            Kind.WHOLE: tokens.whole,
            Kind.PROMPTED: prompted,
            Kind.CLOSED: prompted or tokens.ends[-1:].any(),
            Kind.DIVIDED: tokens.ends[:-1].any(),
            Kind.SHORTENED: tokens.shortened,
            Kind.IMAGES: tokens.images is not None,
        }
        self.kind = sum(kind for kind, holds in facts.items() if holds)
        if self.kind & Kind.DIVIDED:
            lengths = np.diff(np.flatnonzero(tokens.ends[:-1]) + 1, prepend=0, append=len(tokens.ids))
            self.typical = int((lengths**2).sum()) // len(tokens.ids)


class Feed:
    """All readers make the same calls, and get the same items."""

    def __init__(
        self,
        records: Iterator[tuple[Record, Place]],
        encode: Callable[[Record], EncodedRecord],
        row: int,
        readers: Readers,
        streamed: bool,
        images: bool = False,
    ) -> None:
        """If the `records` are `streamed`, only the first rank's are read. They may have `images`."""
        self._records, self._encode, self._row = records, encode, row
        self._readers, self._streamed = readers, streamed and readers.size > 1
        self._ahead: deque[Item] = deque()
        # A record with an image is short, and costly to measure.
        self._most = readers.size if images else _AHEAD_RECORDS

    def next(self, ahead: int) -> Item | None:
        """When it must read, it reads about `ahead` characters."""
        if not self._ahead:
            self._ahead.extend(self._measured(self.read(ahead)))
        if not self._ahead:
            return None
        item = self._ahead.popleft()
        if item.kind & Kind.BAD:
            self.tokens(item)  # Raises on every rank what the one that measured it met.
            raise InputError(f"{item.record.where()}: some ranks cannot read this, and others can.")
        return item

    def put_back(self, items: list[Item]) -> None:
        """Items that were `read`."""
        self._ahead.extend(self._measured(items))

    def tokens(self, item: Item) -> EncodedRecord:
        if item.tokens is None:
            item.tokens = self._encode(item.record)
        return item.tokens

    def read(self, size: int) -> list[Item]:
        if not self._streamed:
            return self._read(size)
        sent = self._readers.from_first(
            lambda: [(x.record.value(), x.record.where(), x.place) for x in self._read(size)]
        )
        return [Item(held(value, where), place) for value, where, place in sent]

    def _read(self, size: int) -> list[Item]:
        items = []
        for record, place in itertools.islice(self._records, self._most):
            items.append(Item(record, place))
            if (size := size - max(record.size, 1)) <= 0:
                break
        return items

    def _measured(self, items: list[Item]) -> list[Item]:
        for index in even(len(items), self._readers.size, self._readers.rank):
            try:
                items[index].measure(self.tokens(items[index]), self._row)
            except InputError:
                items[index].kind = int(Kind.BAD)
        if items:
            totals = self._readers.total([n for x in items for n in (x.length, x.lost, x.kind, x.typical)])
            for index, item in enumerate(items):
                item.length, item.lost, item.kind, item.typical = totals[4 * index : 4 * index + 4]
        if any(item.kind & Kind.IMAGES for item in items):
            self._most = _AHEAD_IMAGES * self._readers.size
        else:
            self._most = min(2 * self._most, _AHEAD_RECORDS)
        return items
