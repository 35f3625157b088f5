"""A copy in host memory, from which a save goes on while training does."""

import weakref
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from torch_5d.checkpoint.writer import Tiled
from torch_5d.core import memory

_SLAB = 2**28  # a power of two, which pinned memory is rounded up to
_ALIGNMENT = 64

# A model keeps its slabs from save to save: touching fresh memory costs several times the copy.
_SLABS: weakref.WeakKeyDictionary[nn.Module, list[Tensor]] = weakref.WeakKeyDictionary()


def take(tensors: Mapping[str, Tiled], model: nn.Module, device: torch.device) -> None:
    """Replaces every tile with a copy. The model's last snapshot must be done with."""
    tiles = [(tiled.tiles, i) for tiled in tensors.values() for i in range(len(tiled.tiles))]
    places, sizes = [], [0]
    for among, i in tiles:
        size = -(-among[i][1].nbytes // _ALIGNMENT) * _ALIGNMENT
        if sizes[-1] and sizes[-1] + size > _SLAB:
            sizes.append(0)
        places.append((len(sizes) - 1, sizes[-1]))
        sizes[-1] += size
    slabs = _SLABS.setdefault(model, [])
    del slabs[len(sizes) :]
    for number, size in enumerate(sizes):
        if number == len(slabs) or len(slabs[number]) < size:
            slabs[number : number + 1] = [_allocate(size, device)]
    for (among, i), (number, start) in zip(tiles, places, strict=True):
        box, x = among[i]
        copy = slabs[number][start : start + x.nbytes].view(x.dtype).view(x.shape)
        among[i] = box, copy.copy_(x, non_blocking=True)
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _allocate(size: int, device: torch.device) -> Tensor:
    size += -size % 2**20  # with room for values whose size varies a little
    if device.type == "cpu":
        return memory.empty([size], torch.uint8, "cpu")
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
