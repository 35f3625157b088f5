"""Buffers for attention's messages, which every turn and every layer uses again.

NCCL marks a buffer that it sends or receives as in use by its own stream, and the allocator then holds it
back until the GPU has got that far. A host that runs ahead would reserve new memory for each message. After
a message's `wait`, though, the current stream is ordered behind it, so the buffer itself is safe to reuse.
"""

import math
import weakref

import torch
from torch import Tensor
from torch.distributed import ProcessGroup


class MessageBuffers:
    def __init__(self) -> None:
        self._free: dict[tuple[torch.dtype, torch.device, bool], list[Tensor]] = {}
        self._taken: dict[int, tuple[Tensor, list[Tensor]]] = {}

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for free in self._free.values() for buffer in free)

    def take(self, shape: tuple[int, ...], like: Tensor, capacity: int = 0) -> Tensor:
        """An empty tensor, from a buffer of at least `capacity` numbers."""
        count = math.prod(shape)
        if not count:
            return like.new_empty(shape)
        # What is made in inference mode cannot be written outside it.
        free = self._free.setdefault((like.dtype, like.device, torch.is_inference_mode_enabled()), [])
        free.sort(key=Tensor.numel)
        fitting = next((i for i, buffer in enumerate(free) if buffer.numel() >= max(count, capacity)), None)
        if fitting is None:
            del free[-1:]  # The new one takes its place, so there are never more than were once in use.
        buffer = like.new_empty(max(count, capacity)) if fitting is None else free.pop(fitting)
        x = buffer[:count].view(shape)
        self._taken[id(x)] = buffer, free
        return x

    def give(self, *tensors: Tensor) -> None:
        """Takes back tensors whose messages have been waited for, and whose readers have been launched."""
        for x in tensors:
            if x.numel():
                buffer, free = self._taken.pop(id(x))
                free.append(buffer)


_SHARED: "weakref.WeakValueDictionary[int, MessageBuffers]" = weakref.WeakValueDictionary()


def shared_by(group: ProcessGroup | None) -> MessageBuffers:
    """The same for all microbatches of a group, and freed with the last of them."""
    return _SHARED.setdefault(id(group), MessageBuffers())
