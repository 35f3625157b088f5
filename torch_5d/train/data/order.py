"""The order of a corpus's records, and places in it from which reading can go on.

Shuffling permutes the shards, reads them in *groups*, and permutes each *window* of a group's records. All of
it follows from the seed and a `Place`, so going on costs one window, and nothing read is ever saved. Without
shuffling a group is one shard, and a window one record.
"""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch_5d.train.data.sources import START, Mark, Record, Shard

GROUP = 16  # Shards.
WINDOW_RECORDS, WINDOW_SIZE = 2**16, 2**24


class Place(NamedTuple):
    epoch: int = 0
    group: int = 0
    marks: tuple[Mark, ...] = ()  # Of the group's shards, where the window begins.
    turn: int = 0  # In the window.
    part: int = 0  # Of a long record, from 1.


def records(
    shards: Sequence[Shard],
    start: Place,
    *,
    seed: int | None = None,
    unordered: bool = False,
    repeat: bool = False,
) -> Iterator[tuple[Record, Place]]:
    """From the record at `start`, each with its own place. A `seed` shuffles."""
    width = 1 if seed is None else GROUP
    while True:
        order, found = list(shards), start != Place(start.epoch)
        if seed is not None or unordered:
            random.Random(start.epoch if seed is None else f"{seed} {start.epoch}").shuffle(order)
        for first in range(start.group * width, len(order), width):
            for entry in _group(order[first : first + width], start, seed):
                found = True
                yield entry
            start = Place(start.epoch, start.group + 1)
        if not (repeat and found):
            return
        start = Place(start.epoch + 1)


def in_parts(
    whole: Iterator[tuple[Record, Place]], parts_of: Callable[[Record], list[Record]], first: int
) -> Iterator[tuple[Record, Place]]:
    """With its parts in place of a record that has some. The first goes from part `first`, or whole if 0."""
    for record, place in whole:
        if not (parts := parts_of(record) if first else []):
            yield record, place
        for number, part in enumerate(parts[first - 1 :], first):
            yield part, place._replace(part=number)
        first = 1


def _group(shards: Sequence[Shard], start: Place, seed: int | None) -> Iterator[tuple[Record, Place]]:
    marks = list(start.marks) if len(start.marks) == len(shards) else [START] * len(shards)
    readers = [shard(mark) for shard, mark in zip(shards, marks, strict=True)]
    for skipped in itertools.chain([start.turn], itertools.repeat(0)):
        at = tuple(marks)
        if not (window := _window(readers, marks, 1 if seed is None else WINDOW_RECORDS)):
            return
        if seed is not None:
            random.Random(f"{seed} {start.epoch} {start.group} {at}").shuffle(window)
        for turn in range(skipped, len(window)):
            yield window[turn], Place(start.epoch, start.group, at, turn)


def _window(readers: list[Iterator[tuple[Record, Mark]]], marks: list[Mark], most: int) -> list[Record]:
    """Takes a record of each reader in turn, and moves `marks` on."""
    window: list[Record] = []
    size, waiting = 0, deque(range(len(readers)))
    while waiting and len(window) < most and size < WINDOW_SIZE:
        index = waiting.popleft()
        if entry := next(readers[index], None):
            record, marks[index] = entry
            window.append(record)
            size += record.size
            waiting.append(index)
    return window
