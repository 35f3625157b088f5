"""Tensors that wait on the host together, each storage once.

Only our references to them are replaced. A tensor that something else still holds stays valid, and stays on
the device.
"""

import weakref
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import compat, host_link
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending
from torch_5d.core.host_link import Event, HostLink

_ALIGNMENT = 256  # bytes. What is no larger stays


@dataclass(eq=False)
class _Storage:
    data: Tensor | None  # its bytes, while they are on the device
    size: int  # of what travels
    gathered_over: ProcessGroup | None  # If so, only this rank's part travels, and is gathered again.
    arriving: Pending | None = None


class _View(NamedTuple):
    storage: _Storage
    dtype: torch.dtype
    place: tuple[Any, ...]  # the arguments of `as_strided`


def unpack(packed: Any) -> Any:
    if type(packed) is tuple:
        return tuple(map(unpack, packed))
    if not isinstance(packed, _View):
        return packed
    storage = packed.storage
    if storage.arriving is not None:
        storage.arriving.wait()
    assert storage.data is not None
    return storage.data.view(packed.dtype).as_strided(*packed.place).detach()


class Stash:
    """`pack`, `send`, `fetch` and `open`, in that order. `unpack` then gives each tensor back."""

    def __init__(self, link: HostLink, staying: Iterable[Any] = ()) -> None:
        self.link, self.nbytes = link, 0
        self._staying = {compat.storage_id(x) for x in staying if isinstance(x, Tensor)}
        # A graph that is dropped before `send` takes its tensors with it.
        self._storages: MutableMapping[int, _Storage] = weakref.WeakValueDictionary()
        self._pages: list[Tensor] = []
        self._pieces: list[tuple[_Storage, slice, Tensor]] = []  # a range of its bytes, and their place
        self._event: Event = None
        self._fetched = False
        # Also if no backward pass ever comes.
        self._free_pages = weakref.finalize(self, link.pages.extend, self._pages)

    def pack(self, x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(self.pack, x))
        if type(x) is not Tensor or x.device.type != self.link.device.type or x.layout != torch.strided:
            return x
        # A weight's storage, and that of an operator's token, carry state.
        state, size = vars(x.untyped_storage()), x.untyped_storage().nbytes()
        key, group = compat.storage_id(x), state.get(collectives.GATHERED_OVER)
        odd = size <= _ALIGNMENT or size % x.itemsize or x.is_complex()
        if odd or key in self._staying or len(state) > (group is not None):
            return x.detach()  # Or an output would keep its own graph alive.
        if (storage := self._storages.get(key)) is None:
            data = x.detach().as_strided([size // x.itemsize], [1], 0).view(torch.uint8)
            storage = self._storages[key] = _Storage(data, size // (group.size() if group else 1), group)
        return _View(storage, x.dtype, (x.shape, x.stride(), x.storage_offset()))

    def send(self) -> None:
        """Lays the storages end to end over pages, so that any size fits the buffers that are free."""
        copies, free = [], 0
        for storage in self._storages.values():
            assert storage.data is not None
            group, at = storage.gathered_over, 0
            source = storage.data.chunk(group.size())[group.rank()] if group else storage.data
            while at < storage.size:
                if not free:
                    self._pages.append(self.link.page())
                    free = len(self._pages[-1])
                span, place = slice(at, at + free), self._pages[-1][-free:][: storage.size - at]
                self._pieces.append((storage, span, place))
                copies.append((place, source[span]))
                at, free = at + len(place), (free - len(place)) // _ALIGNMENT * _ALIGNMENT
            storage.data, self.nbytes = None, self.nbytes + storage.size
        self._event = self.link.store(copies)

    def fetch(self) -> None:
        if self._fetched:
            return
        for storage in self._storages.values():
            storage.data = torch.empty(storage.size, dtype=torch.uint8, device=self.link.device)
        copies = [(x.data[span], place) for x, span, place in self._pieces if x.data is not None]
        self._event = self.link.fetch(lambda: [host_link.to_device(*copy) for copy in copies], self._event)
        self._fetched = True

    def open(self) -> None:
        """Has the computation wait for the copy, and starts the all-gathers. Tensor ranks do so in step."""
        self.fetch()
        self.link.wait(self._event)
        for storage in self._storages.values():
            if storage.gathered_over is not None and storage.data is not None:
                storage.data, storage.arriving = collectives.start_gather(storage.data, storage.gathered_over)
        self._storages, self._pieces = {}, []  # Each is now freed with its last use.
        self._free_pages()
