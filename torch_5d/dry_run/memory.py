"""Tracks live storages, and can say what the peak was made of."""

import contextlib
import weakref
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from torch import Tensor, UntypedStorage

from torch_5d.core import compat

BLOCK = 512  # CUDA's caching allocator rounds up to this.
WEIGHTS, OPTIMIZER, GRADIENTS = "weights", "optimizer", "gradients"
COMPUTE, STAGING, ACTIVATIONS = "compute_weights", "staging", "activations"
ITEMS = (WEIGHTS, OPTIMIZER, GRADIENTS, COMPUTE, STAGING, ACTIVATIONS)


@dataclass(slots=True)
class _Entry:
    """One storage. What it is for may be learnt only after the peak has passed."""

    item: str
    watcher: object = None
    size: int = 0
    since: int = 0  # the tick at which it took this size


class StorageTracker:
    def __init__(self) -> None:
        self.now = self.peak = 0
        self.high = 0  # the highest since a caller last set it
        self._entries: dict[int, _Entry] = {}
        self._tick = self._peak_tick = 0
        self._gone: list[tuple[_Entry, int]] = []  # what was there at the peak, and has been freed since
        self._item = ContextVar("item", default=ACTIVATIONS)

    def add(self, x: Tensor, item: str | None = None) -> None:
        """Counts the storage of `x`, once. With an `item`, it also says what the storage is for."""
        storage = compat.local(x).untyped_storage()
        if (entry := self._entries.get(key := id(storage))) is None:
            entry = self._entries[key] = _Entry(self._item.get())
            entry.watcher = weakref.ref(storage, partial(self._freed, key))
        entry.item = item or entry.item
        self._set(entry, storage.nbytes())

    def holds(self, x: Tensor) -> bool:
        return id(compat.local(x).untyped_storage()) in self._entries

    def resized(self, storage: UntypedStorage) -> None:
        if entry := self._entries.get(id(storage)):
            self._set(entry, storage.nbytes())

    def _freed(self, key: int, _: object) -> None:
        if entry := self._entries.pop(key, None):
            self._set(entry, 0)

    def _set(self, entry: _Entry, size: int) -> None:
        if (size := size + -size % BLOCK) == entry.size:
            return
        if entry.size and entry.since <= self._peak_tick:
            self._gone.append((entry, entry.size))
        self._tick += 1
        self.now += size - entry.size
        entry.size, entry.since = size, self._tick
        self.high = max(self.high, self.now)
        if self.now > self.peak:
            self.peak, self._peak_tick = self.now, self._tick
            self._gone.clear()

    @contextlib.contextmanager
    def making(self, item: str) -> Iterator[None]:
        token = self._item.set(item)
        try:
            yield
        finally:
            self._item.reset(token)

    def at_peak(self) -> dict[str, int]:
        sizes: Counter[str] = Counter()
        kept = [
            (entry, entry.size) for entry in list(self._entries.values()) if entry.since <= self._peak_tick
        ]
        for entry, size in (*kept, *self._gone):
            sizes[entry.item] += size
        return {item: sizes[item] for item in ITEMS}
