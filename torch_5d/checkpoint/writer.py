"""The planner and the storage through which torch.distributed.checkpoint writes one rank's tiles.

A tile is a box of an original tensor. Each rank plans alone, since its layout map says which tiles are its
to write. Upstream's global plan would bring every tile's description to one rank.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from torch_5d.core import compat
from torch_5d.core.shard_spec import Box
from torch_5d.weights import safetensors_io
from torch_5d.weights.boxes import extent
from torch_5d.weights.tiled import Tiled


def tile_key(key: str, start: Sequence[int]) -> str:
    return f"{key}@{','.join(map(str, start))}"


def as_chunk(box: Box) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(s.start for s in box), torch.Size(extent(box)))


def write(path: Path, tensors: Mapping[str, Tiled]) -> tuple[int, str]:
    """Writes this rank's file, and returns its size and seal."""
    compat.save_alone(writer := _Writer(path), _Planner(tensors))
    return writer.record


class _Planner(dcp.SavePlanner):
    def __init__(self, tensors: Mapping[str, Tiled]) -> None:
        self.tensors = tensors

    def set_up_planner(self, state_dict: Any, storage_meta: Any = None, is_coordinator: bool = False) -> None:
        pass

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, tensor in self.tensors.items():
            for index, (box, _) in enumerate(tensor.tiles):
                chunk = as_chunk(box)
                data = TensorWriteData(chunk, TensorProperties(tensor.dtype), torch.Size(tensor.shape))
                where = MetadataIndex(key, chunk.offsets, index)
                items.append(WriteItem(where, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def create_global_plan(self, all_plans: list[dcp.SavePlan]) -> tuple[list[dcp.SavePlan], dcp.Metadata]:
        return all_plans, dcp.Metadata({})

    def finish_plan(self, new_plan: dcp.SavePlan) -> dcp.SavePlan:
        return new_plan

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self.tensors[write_item.index.fqn].tiles[write_item.index.index or 0][1]


class _Writer(dcp.StorageWriter):
    record: tuple[int, str]

    def __init__(self, path: Path) -> None:
        self.path = path

    def write_data(self, plan: dcp.SavePlan, planner: Any) -> torch.futures.Future[list[WriteResult]]:
        tiles = {tile_key(i.index.fqn, i.index.offset or ()): planner.resolve_data(i) for i in plan.items}
        self.record = safetensors_io.write_shard(self.path, tiles)
        done = torch.futures.Future[list[WriteResult]]()
        done.set_result([WriteResult(item.index, 0, None) for item in plan.items])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[WriteResult]]) -> None:
        """The manifest is written once all ranks have reported."""

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return True
