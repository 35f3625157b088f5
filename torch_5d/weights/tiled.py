"""A tensor as the boxes of it that one rank holds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_5d.core.shard_spec import Box, corner


@dataclass
class Tiled:
    """A tensor of the checkpoint, with those of its tiles that this rank writes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    tiles: list[tuple[Box, Tensor]]

    @staticmethod
    def whole(x: Tensor, writes: bool) -> "Tiled":
        return Tiled(x.dtype, tuple(x.shape), [(corner(x.shape), x)] if writes and x.numel() else [])


def as_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
