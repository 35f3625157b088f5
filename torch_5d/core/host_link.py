"""Copies between a device and its host's memory, on a stream for each direction, beside the computation."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core import memory

PAGE = 2**24  # bytes. A power of two, which pinned memory is rounded up to
Event = Any  # None where copies are done when they return


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from while it computes."""
    if device.type != "cuda":
        return memory.empty(shape, dtype, "cpu")
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=True)


def to_host(target: Tensor, source: Tensor) -> None:
    target.copy_(source, non_blocking=True)


def to_device(target: Tensor, source: Tensor) -> Tensor:
    return target.copy_(source, non_blocking=True)


class _Leaving(NamedTuple):
    since: int
    event: Event
    sources: list[Tensor]


class HostLink:
    """A copy's source is held until the computation has been made to wait for it, and no longer.

    `record_stream` would instead hold it until the device has got that far, so that a host that runs ahead
    would reserve new memory for each one.
    """

    def __init__(self, device: torch.device, is_due: Callable[[int, int], bool] = lambda *_: True) -> None:
        """`is_due(age, bytes)` says when the oldest copy must be over, from its age in calls of `tick`."""
        self.device, self.is_due = device, is_due
        self.pages: list[Tensor] = []  # those that are free. They are kept from step to step
        self._leaving: deque[_Leaving] = deque()
        self._clock, self._used = 0, False

    @cached_property
    def _module(self) -> Any:
        return torch.get_device_module(self.device)

    @cached_property
    def _streams(self) -> tuple[Any, Any]:
        return self._module.Stream(), self._module.Stream()

    @contextlib.contextmanager
    def _behind_computation(self, stream: Any) -> Iterator[None]:
        """That orders a copy after the making of its source, and after the last use of its target."""
        self._used = True
        stream.wait_stream(self._module.current_stream())
        with self._module.stream(stream):
            yield

    def page(self) -> Tensor:
        return self.pages.pop() if self.pages else empty([PAGE], torch.uint8, self.device)

    def store(self, copies: Sequence[tuple[Tensor, Tensor]]) -> Event:
        """Starts to copy each (host tensor, device tensor) to the host."""
        with self._behind_computation(stream := self._streams[0]):
            for target, source in copies:
                to_host(target, source)
        self._leaving.append(_Leaving(self._clock, stream.record_event(), [x for _, x in copies]))
        return self._leaving[-1].event

    def fetch(self, work: Callable[[], object], after: Event = None) -> Event:
        """Runs `work`, which copies to the device, on the other stream. Allocate its targets beforehand."""
        stream = self._streams[1]
        if after is not None:
            stream.wait_event(after)
        with self._behind_computation(stream):
            work()
        return stream.record_event()

    def wait(self, event: Event) -> None:
        """The computation waits, and the host goes on."""
        if event is not None:
            self._module.current_stream().wait_event(event)

    def tick(self) -> None:
        """Has the computation wait for the copies that are due, which frees their sources."""
        self._clock, leaving = self._clock + 1, self._leaving
        while leaving and self.is_due(
            self._clock - leaving[0].since, sum(x.nbytes for one in leaving for x in one.sources)
        ):
            self.wait(leaving.popleft().event)

    def close(self, host_waits: bool = False) -> None:
        """Ends all copies: for the computation, or also so that the host may read and write its tensors."""
        for stream in self._streams if self._used else ():
            self._module.current_stream().wait_stream(stream)
            if host_waits and self.device.type == "cuda":
                stream.synchronize()
        self._leaving.clear()
        self._used = False
