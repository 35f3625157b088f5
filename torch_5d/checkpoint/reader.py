"""Reads any box of any tensor of a checkpoint, through torch.distributed.checkpoint's resharding."""

import functools
import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from torch_5d.checkpoint.manifest import Manifest, tile_key
from torch_5d.core.shard_spec import Box, corner
from torch_5d.weights.boxes import extent
from torch_5d.weights.errors import DamageError
from torch_5d.weights.safetensors_io import DTYPES, Form, Shard, raw

SLAB = 2**25  # bytes read at a time, unless one row is larger


class Reader(dcp.StorageReader):
    """A checkpoint as a `storage_reader`. The model's tensors are `model.NAME`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = Path(path)
        self.manifest = Manifest.read(self.folder)
        self._keys = {
            f"model.{name}": f"model.{first}" for name, first in self.manifest.first_names().items()
        }
        self._keys |= {key: key for key in self.manifest.tensors}
        self._chunks: dict[int, list[ChunkStorageMetadata]] = {}
        self._shard = functools.lru_cache(4096)(functools.partial(_open, self.folder, self.manifest))
        self._recent: tuple[Shard | None, int, Tensor] = (None, 0, torch.empty(0, device="cpu"))

    def form(self, key: str) -> Form:
        entry = self._entry(key)
        return DTYPES[entry["dtype"]], tuple(entry["shape"])

    def fill(self, wanted: Mapping[str, Sequence[tuple[Box, Tensor]]]) -> None:
        """Reads these boxes of each tensor into the tensors beside them."""
        items = []
        for key, boxes in wanted.items():
            found = create_read_items_for_chunk_list(key, self._stored(key), [_as_chunk(b) for b, _ in boxes])
            if sum(item.lengths.numel() for item in found) != sum(out.numel() for _, out in boxes):
                raise DamageError.of(f"the tiles of {key} do not cover it")
            items += found
        for item in self._in_file_order(items):
            _, out = wanted[item.dest_index.fqn][item.dest_index.index or 0]
            self._copy(item, out.detach()[_box(item.dest_offsets, item.lengths)])

    def own(self, rank: int, prefix: str) -> dict[str, bytes]:
        """The strings of bytes that a rank wrote for itself under this prefix."""
        spans = {key: span for key, span in self._shard(rank).spans.items() if key.startswith(prefix)}
        return {
            key.removeprefix(prefix).partition("@")[0]: bytes(raw(self._bytes(rank, key, 0, stop - start)))
            for key, (start, stop) in spans.items()
        }

    def check(self, rank: int, *, whole: bool = False) -> None:
        """A file's size, header and first block, or all of it."""
        shard = self._shard(rank)
        for start in range(0, shard.length if whole else 1, SLAB):
            shard.blocks(start, start + (SLAB if whole else 1))

    def _entry(self, key: str) -> dict[str, Any]:
        return self.manifest.tensors[self._keys[key]]

    def _stored(self, key: str) -> dcp.TensorStorageMetadata:
        (dtype, shape), tiling = self.form(key), self._entry(key)["tiling"]
        if tiling not in self._chunks:
            self._chunks[tiling] = [
                ChunkStorageMetadata(torch.Size(tile[: len(shape)]), torch.Size(tile[len(shape) :]))
                for _, *tile in self.manifest.tilings[tiling]
            ]
        return dcp.TensorStorageMetadata(TensorProperties(dtype), torch.Size(shape), self._chunks[tiling])

    def _tile(self, item: dcp.ReadItem) -> tuple[str, list[int]]:
        """The key of the tile that holds the item, and the tile's rank, corner and shape."""
        index = item.storage_index
        tiling = self.manifest.tilings[self._entry(index.fqn)["tiling"]]
        return tile_key(self._keys[index.fqn], index.offset or ()), tiling[index.index or 0]

    def _in_file_order(self, items: Iterable[dcp.ReadItem]) -> list[dcp.ReadItem]:
        def place(item: dcp.ReadItem) -> tuple[int, Any]:
            key, (rank, *_) = self._tile(item)
            return rank, self._shard(rank).spans[key]

        return sorted(items, key=place)

    def read_metadata(self, *args: Any) -> dcp.Metadata:
        return dcp.Metadata({key: self._stored(key) for key in self._keys})

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        for item in self._in_file_order(plan.items):
            self._copy(item, out := planner.resolve_tensor(item).detach())
            planner.commit_tensor(item, out)
        done = torch.futures.Future[None]()
        done.set_result(None)
        return done

    def _copy(self, item: dcp.ReadItem, out: Tensor) -> None:
        """Reads the tile's rows that the item needs, a slab at a time."""
        dtype, ndim = self.form(item.storage_index.fqn)[0], out.ndim
        key, (rank, *tile) = self._tile(item)
        row_shape = tile[1 + ndim :]
        first, *inner = _box(item.storage_offsets, item.lengths) or (slice(0, 1),)
        row = dtype.itemsize * math.prod(row_shape)
        step, at = max(SLAB // row, 1), first.start
        for part in (out if ndim else out[None]).split(step):
            rows = self._bytes(rank, key, at * row, (at + len(part)) * row).view(dtype)
            part.copy_(rows.view(len(part), *row_shape)[:, *inner])
            at += len(part)

    def _bytes(self, rank: int, key: str, start: int, stop: int) -> Tensor:
        shard = self._shard(rank)
        start, stop = start + shard.spans[key][0], stop + shard.spans[key][0]
        last, first, values = self._recent
        if last is not shard or start < first or stop > first + len(values):
            self._recent = _, first, values = shard, *shard.blocks(start, stop)
        return values[start - first : stop - first]

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True


class Order:
    """Host tensors that are handed out empty, and filled in one pass over the files."""

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.wanted: dict[str, list[tuple[Box, Tensor]]] = defaultdict(list)

    def whole(self, key: str) -> Tensor:
        dtype, shape = self.reader.form(key)
        out = torch.empty(tuple(shape), dtype=dtype, device="cpu")
        if out.numel():
            self.wanted[key].append((corner(shape), out))
        return out

    def fill(self) -> None:
        self.reader.fill(self.wanted)
        self.wanted.clear()


def _box(starts: Sequence[int], lengths: Sequence[int]) -> Box:
    return tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))


def _open(folder: Path, manifest: Manifest, rank: int) -> Shard:
    size, seal = manifest.files[rank]
    return Shard(manifest.checked_file(folder, rank), size, seal, manifest.block)


def _as_chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(s.start for s in box), torch.Size(extent(box)))
