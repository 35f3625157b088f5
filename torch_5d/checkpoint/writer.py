"""Writes one rank's tiles. A tile is a box of an original tensor."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from torch_5d.weights import safetensors_io
from torch_5d.weights.tiled import Tiled


def tile_key(key: str, start: Iterable[int]) -> str:
    return f"{key}@{','.join(map(str, start))}"


def write(path: Path, tensors: Mapping[str, Tiled]) -> tuple[int, str]:
    """Writes this rank's file, and returns its size and seal."""
    tiles = {
        tile_key(key, (side.start for side in box)): values
        for key, tensor in tensors.items()
        for box, values in tensor.tiles
    }
    return safetensors_io.write_shard(path, tiles)
