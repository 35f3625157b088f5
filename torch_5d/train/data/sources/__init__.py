"""The formats of data.

A corpus is a list of *shards*: files, or parts of files. A shard yields *records*, each with the *mark* from
which reading goes on after it. Every rank reads every record, so the costly work waits in `Record.value`,
which only the ranks that need the record call.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Mark = tuple[int, int]
START: Mark = (0, 0)


class BadRecord(ValueError):
    """Says what is wrong. Whoever catches it adds where."""


class Record(NamedTuple):
    """A document, or a part of one too long to hold."""

    value: Callable[[], Any]  # Text, a dict of fields, or `Tokens`.
    size: int  # Roughly in characters.
    where: Callable[[], str]
    first: bool = True
    last: bool = True


Shard = Callable[[Mark], Iterator[tuple[Record, Mark]]]


def held(value: Any, where: str) -> Record:
    """The record of a value that has been read already."""
    parts = value.values() if isinstance(value, dict) else [value]
    size = sum(len(part if isinstance(part, str) else repr(part)) for part in parts)
    return Record(lambda: value, size, lambda: where)
