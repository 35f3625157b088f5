"""Marks where a rank waits for others, so that a hang has a name and a slow rank stands out."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
from torch.distributed import ProcessGroup


class Waits:
    """A rank's record. Another thread may read `now` and `count` at any time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.now: Wait | None = None
        self.failed: Wait | None = None
        self.count = 0  # grows whenever the rank advances
        self.limit: timedelta | None = None  # for gloo's sends and receives, if not their group's first
        self.spans: list[tuple[Any, Any]] = []
        self.opened: Any = None  # the stamp at the start of the outermost wait that the host is in
        self._seconds = 0.0

    def stamp(self) -> Any:
        """An accelerator's waits hold up its stream and not the host, so they are timed there."""
        if self.device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self.device, enable_timing=True)
        event.record()
        return event

    def holds_device(self) -> bool:
        """Whether an accelerator's stream has come to the start of a wait, and not to its end."""
        opened = self.opened
        inside = (_is_reached(start) and not _is_reached(end) for start, end in list(self.spans))
        return any(inside) or (opened is not None and _is_reached(opened))

    def seconds(self) -> float:
        """Spent waiting so far. A wait that the device has not come through yet counts later."""
        spans, self.spans = self.spans, []
        for start, end in spans:
            if _is_reached(end):
                self._seconds += between(start, end)
            else:
                self.spans.append((start, end))
        return self._seconds


def _is_reached(stamp: Any) -> bool:
    return isinstance(stamp, float) or bool(stamp.query())


def between(start: Any, end: Any) -> float:
    """The seconds from one stamp to another. It waits for the device to reach the second."""
    if isinstance(end, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


RECORD: ContextVar[Waits | None] = ContextVar("waits", default=None)


class Wait:
    """`with Wait("all-reduce", group):` around what may block. `peers` are ranks within the group.

    Starting a collective holds up no stream, so it is worth no events, and is not `timed`.
    """

    def __init__(
        self, what: str, group: ProcessGroup | None, peers: Sequence[int] = (), *, timed: bool = True
    ) -> None:
        self.what, self.group, self.peers, self.timed = what, group, peers, timed

    @property
    def limit(self) -> timedelta | None:
        return self._record.limit if self._record else None

    def __enter__(self) -> "Wait":
        self._record = record = RECORD.get()
        if record:
            self._outer, record.now, record.failed = record.now, self, None
            if self.timed and not self._outer:
                record.opened = record.stamp()
            record.count += 1
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if record := self._record:
            record.now, self._outer, start = self._outer, None, None
            if record.now is None:
                start, record.opened = record.opened, None
            if kind:
                record.failed = record.failed or self
                return
            record.count += 1
            if start is not None:
                record.spans.append((start, record.stamp()))
