"""Several data sets as one stream, weighted by tokens.

Each row comes from the set that is furthest behind its share. No random number decides that, so the shares
hold within a row at every step, and the state is the sets' own and a count for each.
"""

import zlib
from dataclasses import asdict, astuple, dataclass, replace
from datetime import date
from functools import cached_property
from typing import Any

from torch_5d.train.data.feed import ALONE, Readers
from torch_5d.train.data.rows import RowPart, Rows, tokens_in
from torch_5d.train.data.statistics import DataStatistics
from torch_5d.train.data.stream import RESTORE, Data, DataChanged


@dataclass(frozen=True)
class MixedData(Data):
    """Its own `corpus` and `encoder` are those of the first set. An epoch has as many tokens as all sets."""

    sets: tuple[Data, ...] = ()
    shares: tuple[float, ...] = ()

    @staticmethod
    def of(sets: list[Data], weights: list[float]) -> "MixedData":
        shares = tuple(weight / sum(weights) for weight in weights)
        return MixedData(**vars(sets[0]), sets=tuple(sets), shares=shares)

    @property
    def parts(self) -> list[Data]:
        return [replace(x.like(self), name=f"training ({n})") for n, x in enumerate(self.sets, 1)]

    @cached_property
    def fingerprint(self) -> str:
        return "+".join(x.fingerprint for x in self.sets)

    def checksum(self) -> int:
        return zlib.crc32(repr([x.checksum() for x in self.sets]).encode())

    def describe(self) -> str:
        pairs = zip(self.parts, self.shares, strict=True)
        return "\n".join(f"{x.describe()}. Its share of the tokens is {share:.1%}." for x, share in pairs)

    def stream(self, readers: Readers = ALONE, state: dict[str, Any] | None = None) -> Rows:
        if state and len(state.get("sets", ())) != len(self.sets):
            then = len(state.get("sets", [state]))
            raise DataChanged(f"The run had {then} data sets, and now has {len(self.sets)}. {RESTORE}")
        return Mixture(self, readers, state)

    def sized(self, readers: Readers) -> Data:
        return replace(self, epoch_tokens=self.count_tokens(readers)) if self.epochs else self

    def count_tokens(self, readers: Readers) -> int:
        return sum(x.count_tokens(readers) for x in self.parts)


class Mixture(Rows):
    def __init__(self, data: MixedData, readers: Readers, state: dict[str, Any] | None) -> None:
        self.shares, zeros = list(data.shares), [0] * len(data.sets)
        places = state["sets"] if state else [None] * len(zeros)
        # A set that has not been read yet takes the run's date too.
        parts = (data.dated(date.fromisoformat(state["date"])) if state else data).parts
        self.streams = [x.stream(readers, place) for x, place in zip(parts, places, strict=True)]
        self.data = data.like(self.streams[0].data)
        self.tokens: list[int] = list(state["tokens"]) if state else zeros
        # New weights hold from here on, and do not make up for the tokens before.
        same = state and state["shares"] == self.shares
        self.before: list[int] = list(state["before"] if state and same else self.tokens)

    @property
    def statistics(self) -> DataStatistics:  # type: ignore[override]
        return DataStatistics(*map(sum, zip(*(astuple(x.statistics) for x in self.streams), strict=True)))

    def row(self, ahead: int) -> list[RowPart]:
        if self.data.epochs and sum(self.tokens) >= self.data.epochs * self.data.epoch_tokens:
            return []
        # With half a row added, a set of little weight does not get a row in the first step.
        half = self.data.length / 2
        due = [(n - old + half) / x for n, old, x in zip(self.tokens, self.before, self.shares, strict=True)]
        index = due.index(min(due))
        row = self.streams[index].row(int(ahead * self.shares[index]))
        self.tokens[index] += tokens_in(row)
        return row

    def state(self) -> dict[str, Any]:
        return {
            "sets": [x.state() for x in self.streams],
            "shares": self.shares,
            "tokens": list(self.tokens),
            "before": self.before,
            "date": self.data.encoder.day.isoformat(),
        }

    def notes(self) -> list[str]:
        return list(dict.fromkeys(note for x in self.streams for note in x.notes()))

    def totals(self) -> str:
        return "\n".join(
            f"{x.totals()}; {n:,} tokens" for x, n in zip(self.streams, self.tokens, strict=True)
        )

    def summary(self) -> dict[str, Any]:
        sets: list[dict[str, Any]] = [
            x.summary() | {"tokens": n} for x, n in zip(self.streams, self.tokens, strict=True)
        ]
        files, epoch = [name for x in sets for name in x["files"]], min(x["epoch"] for x in sets)
        return {"files": files, "epoch": epoch, **asdict(self.statistics), "mixture": sets}
