"""A copy in host memory, from which a save goes on while training does."""

import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from torch_5d.core import memory
from torch_5d.weights.tiled import Tiled

_SLAB = 2**28  # a power of two, which pinned memory is rounded up to
_ALIGNMENT = 64

# A model keeps its copies from save to save: touching fresh memory costs several times as much as copying.
_KEPT: weakref.WeakKeyDictionary[nn.Module, dict[tuple[str, int], Tensor]] = weakref.WeakKeyDictionary()


def take(tensors: Mapping[str, Tiled], model: nn.Module, device: torch.device) -> None:
    """Replaces every tile with a copy. The model's last snapshot must be done with."""
    tiles = {(key, i): x for key, tiled in tensors.items() for i, (_, x) in enumerate(tiled.tiles)}
    copies = {
        place: copy
        for place, copy in _KEPT.pop(model, {}).items()
        if (x := tiles.get(place)) is not None and x.dtype == copy.dtype and x.shape == copy.shape
    }
    new = [place for place in tiles if place not in copies]
    copies.update(zip(new, _allocate([tiles[place] for place in new], device), strict=True))
    for (key, i), x in tiles.items():
        among = tensors[key].tiles
        among[i] = among[i][0], copies[key, i].copy_(x, non_blocking=True)
    _KEPT[model] = copies
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _allocate(likes: Sequence[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Packed into slabs, which are large enough for huge pages."""
    sizes = [x.nbytes + -x.nbytes % _ALIGNMENT for x in likes]
    left, free = sum(sizes), torch.empty(0, device="cpu")
    for x, size in zip(likes, sizes, strict=True):
        if size > len(free):
            free = _slab(max(size, min(left, _SLAB)), device)
        yield free[: x.nbytes].view(x.dtype).view(x.shape)
        left, free = left - size, free[size:]


def _slab(size: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return memory.empty([size], torch.uint8, "cpu")
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
