"""The formats of data.

A corpus is a list of *shards*: files, or parts of files. A shard yields *records*, each with the *mark* from
which reading goes on after it. Every rank reads every record, so the costly work waits in `Record.value`,
which only the ranks that need the record call.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Mark = tuple[int, int]
START: Mark = (0, 0)
CONTEXT = 256  # Characters on either side that may bear on how a part of a text is tokenised.


class BadRecord(ValueError):
    """Says what is wrong. Whoever catches it adds where."""


class Text(NamedTuple):
    """A document, or a part of one too long to hold."""

    text: str
    first: bool = True
    last: bool = True
    before: str = ""  # The document's text on either side, up to `CONTEXT`.
    after: str = ""


class Part(Text):
    """Of a long record's text. Shuffling never parts it from the text around it."""


class Record(NamedTuple):
    value: Callable[[], Any]  # `Text`, a string, a dict of fields, or stored tokens.
    size: int  # Roughly in characters.
    where: Callable[[], str]


Shard = Callable[[Mark], Iterator[tuple[Record, Mark]]]


def held(value: Any, where: str) -> Record:
    """The record of a value that has been read already."""
    parts = value.values() if isinstance(value, dict) else [value]
    size = sum(len(part if isinstance(part, str) else repr(part)) for part in parts)
    return Record(lambda: value, size, lambda: where)
