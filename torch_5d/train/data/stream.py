"""Packs documents into rows.

All ranks follow one stream of rows, so a step's global batch does not depend on the layout, and a bad line
stops all ranks at the same step.
"""

import hashlib
import itertools
import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Any

import numpy as np

from torch_5d.model import inputs_of
from torch_5d.recipe.errors import InputError
from torch_5d.runtime.batch import InputSpec
from torch_5d.train.data import migration, order
from torch_5d.train.data.consumed import Consumed
from torch_5d.train.data.corpus import Corpus, Files
from torch_5d.train.data.encoder import EncodedRecord, Encoder, fields_of
from torch_5d.train.data.feed import ALONE, Feed, Item, Kind, Readers
from torch_5d.train.data.files import few
from torch_5d.train.data.order import Place
from torch_5d.train.data.rows import Batch, RowPart, Rows
from torch_5d.train.data.sources import BadRecord, Record
from torch_5d.train.data.statistics import DataStatistics
from torch_5d.train.data.tokenizer import Tokenizer

VERSION = 2  # Of a state. The first had no such key.
_LONG_RECORD = 2**21  # Characters.
_IMAGE_WORK = 2**15  # Tokens that take as long to make as a record's pixels.
RESTORE = (
    "Restore them, start anew with another job.dump_folder, or go on from the data's start with "
    "--checkpoint.exclude_from_loading dataloader."
)


class DataChanged(InputError):
    """A checkpoint's place in the data no longer holds what it held."""


@dataclass(frozen=True)
class Data:
    name: str
    corpus: Corpus
    encoder: Encoder
    length: int
    repeat: bool
    seed: int | None = None  # Shuffles.
    packing: bool | None = None  # None packs, unless `for_model` finds that the model cannot take it.
    epochs: float | None = None  # After which data that repeats ends.
    epoch_tokens: int = 0  # Of one pass, where `sized` finds that `epochs` needs them.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.encoder.tokenizer

    @property
    def vocab_size(self) -> int:
        return self.encoder.vocab_size

    @property
    def parts(self) -> list["Data"]:
        """The data sets that it is made of."""
        return [self]

    @cached_property
    def fingerprint(self) -> str:
        """Of its first record. So it may move, have later lines mended, and gain files."""
        value: Any = self.corpus.names
        if not self.corpus.streamed:
            value = next((record.value() for record in self.records()), None)
        text = json.dumps(
            value, sort_keys=True, default=lambda x: x.tolist() if isinstance(x, np.ndarray) else str(x)
        )
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def checksum(self) -> int | None:
        """Of all that it holds now, if it is files."""
        return self.corpus.checksum() if isinstance(self.corpus, Files) else None

    def for_model(self, model: Any) -> "Data":
        """For what `parallelize` returned."""
        return self.within(inputs_of(model))

    def within(self, inputs: InputSpec) -> "Data":
        if inputs.takes_documents and inputs.takes_positions and inputs.counts_from_zero:
            return self
        if self.packing:
            raise InputError(
                "torch_5d.packing = true, but this model cannot keep the documents of a row apart. Leave the "
                "key out, and each document gets a row."
            )
        return replace(self, packing=False)

    def like(self, other: "Data") -> "Data":
        """With the other's packing, and its date."""
        return replace(self, packing=other.packing).dated(other.encoder.day)

    def dated(self, day: date) -> "Data":
        return replace(self, encoder=replace(self.encoder, day=day))

    def describe(self) -> str:
        names, corpus = self.corpus.names, self.corpus
        count = f"{len(names):,} files: " * (len(names) > 1)
        line = f"{self.name.capitalize()} data: {count}{few(names, 8)}"
        if isinstance(corpus, Files) and corpus.left_out:
            line += f". Left out: {few([f'{path} ({reason})' for path, reason in corpus.left_out], 8)}"
        return line

    def stream(self, readers: Readers = ALONE, state: dict[str, Any] | None = None) -> Rows:
        if state and "place" not in state:
            raise DataChanged(f"The checkpoint was trained on a mixture of data sets. {RESTORE}")
        return Stream(self, readers, state)

    def sized(self, readers: Readers) -> "Data":
        """A part of an epoch is a share of its tokens, so these are counted."""
        return replace(self, epoch_tokens=self.count_tokens(readers)) if (self.epochs or 0) % 1 else self

    def count_tokens(self, readers: Readers) -> int:
        return replace(self, repeat=False, epochs=None).stream(readers).count()[1]

    def batches(self, rows: int, rank: int = 0, size: int = 1, readers: Readers = ALONE) -> Iterator[Batch]:
        """Batches of `rows` rows for one of `size` data ranks. The last may have fewer, or none."""
        stream = self.stream(readers)
        return iter(lambda: stream.take(rows * size, rank, size), None)

    def records(self) -> Iterator[Record]:
        """One pass, as stored."""
        yield from (record for record, _ in order.records(self.corpus.shards(None), Place()))

    def check(self, tokens: int) -> None:
        """Reads at most one pass over the first `tokens` tokens as stored, to fail before a run does."""
        has_tokens, lost = False, None
        for record in (part for x in self.records() for part in self.encoder.parts(x) or [x]):
            if record.size > _LONG_RECORD:  # Tokenising it twice would only delay the first step.
                return
            item = Item(record, Place())
            item.measure(self.encoder(record), self.length)
            tokens, has_tokens = tokens - item.length - item.lost, has_tokens or item.length > 1
            tokens -= _IMAGE_WORK * bool(item.kind & Kind.IMAGES)
            lost = lost or (item if item.lost else None)
            if tokens <= 0 and has_tokens:
                return
        if not has_tokens and lost:
            raise InputError(
                f"No record of the {self.name} data has a token that counts within its first "
                f"{self.length:,}. {lost.record.where()} has {lost.lost:,} tokens. Raise "
                f"{self.name}.seq_len, or mend the labels."
            )
        if not has_tokens:
            raise InputError(f"The {self.name} data holds no text.")


class Stream(Rows):
    """The rows of one data set."""

    def __init__(self, data: Data, readers: Readers = ALONE, state: dict[str, Any] | None = None) -> None:
        self.readers, place = readers, _place_of(state)
        self._notes = ["Each document has a row of its own."] * (data.packing is False)
        self._item: Item | None = None
        self._taken = 0  # Of the item's tokens.
        self._begun = state.get("begun", 0) if state else 0  # The tokens of this epoch's records so far.
        self._ended = False
        self._last_nonempty = place.epoch  # The last epoch that gave a token.
        self.statistics = DataStatistics(**state.get("tally", {})) if state else DataStatistics()
        # The ranks' clocks may lie on either side of midnight.
        day = date.fromordinal(readers.total([data.encoder.day.toordinal() * (readers.rank == 0)])[0])
        self.data = data.dated(date.fromisoformat(state["date"]) if state and "date" in state else day)
        # The epoch that is read from the files that a state of version 1 was about.
        self._old_epoch = (state.get("old_epoch") if "version" in state else place.epoch) if state else None
        self._open(place, first_part=place.part if state else 1)
        self._consumed = Consumed(
            fields_of(data.encoder.keys),
            self._shards[0],
            data.seed is not None,
            state.get("consumed", []) if state else [],
            place if state else None,
        )
        try:
            if state:
                self._resume(state)
        except InputError as error:
            cause = "" if isinstance(error, DataChanged) else f" ({str(error).rstrip('.')})"
            raise DataChanged(
                f"The checkpoint's place in the {data.name} data no longer holds what it held{cause}. The "
                f"files, the tokenizer or the shuffling have changed. {RESTORE}"
            ) from None

    @property
    def epoch(self) -> int:
        return self._item.place.epoch if self._item else 0

    def notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        epochs = [note for note in notes if note.startswith("Epoch")]
        return [note for note in notes if note not in epochs[:-1]]

    def totals(self) -> str:
        return f"{self.data.name.capitalize()} data, in epoch {self.epoch + 1}: {self.statistics}"

    def summary(self) -> dict[str, Any]:
        return {"files": self.data.corpus.names, "epoch": self.epoch, **asdict(self.statistics)}

    def state(self) -> dict[str, Any] | None:
        if self._item is None:
            return None
        epoch, group, marks, turn, part = self._item.place
        return {
            "version": VERSION,
            "place": [epoch, group, [list(mark) for mark in marks], turn],
            "part": part,
            "taken": self._taken,
            "begun": self._begun,
            "order": self._order(epoch),
            "checksum": self._checksum(self._item),
            "consumed": self._consumed.state(),
            "date": self.data.encoder.day.isoformat(),
            "tally": asdict(self.statistics),
            "old_epoch": self._old_epoch if epoch == self._old_epoch else None,
        }

    def _open(self, place: Place, first_part: int) -> None:
        data, corpus = self.data, self.data.corpus
        piece = None if data.seed is None else data.length
        records: Iterator[tuple[Record, Place]] = iter(())
        ordered = partial(order.records, seed=data.seed, unordered=corpus.unordered)

        def count() -> tuple[int, int]:
            nonlocal records
            shards = corpus.shards(piece)
            old = migration.old_shards(corpus, piece) if self._old_epoch is not None else None
            records = ordered(shards, place, repeat=data.repeat)
            if old is not None:
                later = ordered(shards, Place(place.epoch + 1), repeat=True) if data.repeat else ()
                records = itertools.chain(ordered(old, place), later)
            records = order.in_parts(records, data.encoder.parts, first_part)
            return len(shards), len(shards if old is None else old)

        self._shards = self.readers.from_first(count) if corpus.streamed else count()
        sees = data.encoder.processor is not None
        self._feed = Feed(records, self._encode, data.length, self.readers, corpus.streamed, sees)

    def _encode(self, record: Record) -> EncodedRecord:
        return self.data.encoder(record, alone=self.data.seed is not None)

    def _order(self, epoch: int) -> list[int] | None:
        return None if self.data.seed is None else [self.data.seed, self._shards[epoch == self._old_epoch]]

    def _checksum(self, item: Item) -> int:
        if item.checksum is None:
            item.checksum = zlib.crc32(self._feed.tokens(item).ids.tobytes())
        return item.checksum

    def _resume(self, state: dict[str, Any]) -> None:
        """Only records up to the place must be the same, so later ones can be mended, or files added."""
        found, place = self._feed.read(1), _place_of(state)
        if not found or found[0].place != place or self._order(place.epoch) != state["order"]:
            raise DataChanged
        item, taken = found[0], state["taken"]
        if "version" not in state:
            item, taken = self._migrate(item, state)
        elif self._checksum(item) != state["checksum"]:
            raise DataChanged
        if state.get("consumed") and not self.data.corpus.streamed:
            self.readers.from_first(self._check_consumed)
        item.measure(self._feed.tokens(item), self.data.length)
        # The rest of a record with a prompt cannot begin a row, even if rows have grown.
        self._item, self._taken = (
            item,
            item.length if taken and item.kind & Kind.PROMPTED else min(taken, item.length),
        )

    def _check_consumed(self) -> None:
        data = self.data
        shards = data.corpus.shards(None if data.seed is None else data.length)

        def read(start: Place) -> Iterator[tuple[Record, Place]]:
            found = order.records(shards, start, seed=data.seed, unordered=data.corpus.unordered)
            return order.in_parts(found, data.encoder.parts, 1)

        if not self._consumed.is_unchanged(read):
            raise InputError("records that were trained on have changed")

    def _migrate(self, item: Item, state: dict[str, Any]) -> tuple[Item, int]:
        """Version 1 took a long line of text as one record, and kept no date."""
        items, taken = [item], state["taken"]
        while self.data.seed is None and migration.is_within_line(items[-1].record):
            items += self._feed.read(1)
        try:
            day = migration.day_of([x.record for x in items], self.data.encoder, state["checksum"])
        except BadRecord as problem:
            raise InputError(f"{item.record.where()}: {problem}") from None
        if day is None:
            raise DataChanged
        self.data = self.data.dated(day)
        self._notes += migration.notes(
            self.data.corpus, self.data.encoder, [x.record for x in items], self.data.records()
        )
        while len(items) > 1 and taken >= (length := len(self._feed.tokens(items[0]).ids)):
            items, taken = items[1:], taken - length
        self._feed.put_back(items[1:])
        return items[0], taken

    def row(self, ahead: int) -> list[RowPart]:
        spans: list[RowPart] = []
        room, packs = self.data.length, self.data.packing is not False
        while room and (item := self._unfinished(ahead)):
            if item.kind & Kind.WHOLE and spans and item.length > room:
                break
            count = min(item.length - self._taken, room)
            closes = bool(item.kind & Kind.CLOSED) and self._taken + count == item.length
            if not packs and item.kind & Kind.DIVIDED:
                ends = np.flatnonzero(self._feed.tokens(item).ends[self._taken : self._taken + count])
                count, closes = (int(ends[0]) + 1, True) if len(ends) else (count, closes)
            spans.append(RowPart(item, slice(self._taken, self._taken + count), self._feed))
            self._taken, room = self._taken + count, room - count
            if closes and not packs:
                break
        return spans

    def _unfinished(self, ahead: int) -> Item | None:
        read: list[Item] = []
        while self._item is None or self._taken == self._item.length:
            item = None if self._ended else self._feed.next(ahead)
            if self._ended or (item and self._item and self._is_past_end(item)):
                self._ended = True
                return None
            if self.data.repeat and (item is None or item.place.epoch > self._last_nonempty + 1):
                raise InputError(f"The {self.data.name} data holds no text.")
            if item is None:
                return None
            if item.length and item.place.epoch > self.epoch:
                self._notes.append(f"Epoch {item.place.epoch + 1}: the {self.data.name} data starts over.")
                self._begun = 0
            self._notes += self.statistics.count(item, self.data.length)
            read.append(item)
            if item.length:
                self._item, self._taken, self._last_nonempty = item, 0, item.place.epoch
                self._begun += item.length
        # Only now, since a longer run reads again the empty records that came just before the end.
        for item in read:
            if self.data.repeat and item.place.epoch != self._old_epoch:
                self._consumed.add(item.record, item.place)
        return self._item

    def _is_past_end(self, item: Item) -> bool:
        if self.data.epochs is None:
            return False
        whole, part = divmod(self.data.epochs, 1)
        begun = self._begun if item.place.epoch == self.epoch else 0
        return (item.place.epoch, begun) >= (whole, part * self.data.epoch_tokens)


def _place_of(state: dict[str, Any] | None) -> Place:
    if not state:
        return Place()
    epoch, group, marks, turn = state["place"]
    return Place(
        epoch, group, tuple((offset, number) for offset, number in marks), turn, state.get("part", 0)
    )
