"""Checksums of the records that a stream has consumed, which must be the same when it resumes.

They are of the records' content, in the order of reading, so a file of any format may move and grow.
"""

import json
import math
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch_5d.train.data.messages import present
from torch_5d.train.data.order import Place
from torch_5d.train.data.sources import START, BadRecord, Record, Text
from torch_5d.train.data.sources.arrays import TokenFile

CHECKED_BYTES = 2**25  # Of an epoch, in equal shares from the start of each checked shard.
CHECKED_SHARDS = 256


class Consumed:
    """Covers this epoch and the last, which holds the records that this one has not reached."""

    def __init__(
        self, fields: Collection[str], shards: int, shuffled: bool, state: list[list[int]], at: Place | None
    ) -> None:
        self._fields, self._shuffled = fields, shuffled
        self._stride = math.ceil(max(shards, 1) / CHECKED_SHARDS)
        self._share = CHECKED_BYTES // (1 if shuffled else min(max(shards, 1), CHECKED_SHARDS))
        self._sums = {(epoch, group): (size, crc) for epoch, group, size, crc in state}
        self._at = (at.epoch, at.group) if at else None

    def state(self) -> list[list[int]]:
        return [[*where, *value] for where, value in self._sums.items()]

    def add(self, record: Record, place: Place) -> None:
        # Lines that are added to a file reorder a window that has been read, so only the first is checked,
        # and only until another begins.
        if self._shuffled and (place.group or any(mark != START for mark in place.marks)):
            self._sums = {}
            return
        if (where := (place.epoch, place.group)) != self._at:
            if self._at and place.epoch != self._at[0]:
                self._sums = {key: x for key, x in self._sums.items() if key[0] == self._at[0]}
            self._at = where
            if place.group % self._stride == 0:
                self._sums[where] = 0, 0
        size, crc = self._sums.get(where, (self._share, 0))
        if size < self._share:
            content = self._content(record)
            self._sums[where] = size + len(content), zlib.crc32(content, crc)

    def is_unchanged(self, read: Callable[[Place], Iterator[tuple[Record, Place]]]) -> bool:
        """`read` gives an epoch's records from a place."""
        added = dict.fromkeys((epoch for epoch, _ in self._sums), 0)  # Files, among those that were read.
        for (epoch, group), (size, crc) in self._sums.items():
            while self._crc(read(Place(epoch, group + added[epoch])), size) != crc:
                added[epoch] += 1
                if self._shuffled or added[epoch] > CHECKED_SHARDS:
                    return False
        return True

    def _crc(self, records: Iterator[tuple[Record, Place]], left: int) -> int | None:
        crc = 0
        while left:
            if (found := next(records, None)) is None:
                return None
            try:
                content = self._content(found[0])[:left]
            except BadRecord:
                return None
            left, crc = left - len(content), zlib.crc32(content, crc)
        return crc

    def _content(self, record: Record) -> bytes:
        value: Any = record.value()
        if isinstance(value, TokenFile):
            return value.ids.tobytes()
        if isinstance(value, Mapping):
            read = {name: x for name, x in present(value).items() if name in self._fields}
            return json.dumps(read, sort_keys=True, default=str).encode()
        return str(value.text if isinstance(value, Text) else value).encode(errors="surrogatepass")
