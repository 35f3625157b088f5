"""Gives any box of any tensor of a model: its own values, a replayed initialiser, or files."""

import os
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_5d.config.source import ModelSource
from torch_5d.core.comm.rank_errors import has_peers
from torch_5d.core.errors import PlanError
from torch_5d.core.names import named_tensors
from torch_5d.core.shard_spec import Box, corner
from torch_5d.models.hf import peft_files, tensor_names
from torch_5d.weights import carried, pretrained, weight_files
from torch_5d.weights.boxes import extent, overlap
from torch_5d.weights.deferred_init import record

Reader = Callable[[Box, Tensor], None]


class WeightSource:
    """Holds no module, and of the model's tensors only those whose values it gives."""

    def __init__(self, readers: dict[str, tuple[torch.Size, Reader]]) -> None:
        self._readers = readers

    def __contains__(self, name: str) -> bool:
        return name in self._readers

    @torch.no_grad()
    def fill(self, name: str, box: Box, out: Tensor) -> None:
        """Writes `box` of the parameter or buffer `name` into `out`."""
        shape, read = self._readers[name]
        assert extent(box) == tuple(out.shape), (name, box, out.shape)
        if out.numel():
            assert overlap(box, corner(shape)) == box, (name, box, shape)
            read(box, out)


def open_source(
    model: nn.Module, weights: str | os.PathLike[str] | ModelSource | None, seed: int
) -> WeightSource:
    """Chooses where each tensor comes from: `weights`, else its own values, else the initialiser.

    Leaves `model` as it is, and notes what its export is to carry. Values are made on the CPU and copied,
    so they are the same on every device.
    """
    tensors = _distinct_tensors(model)
    source = weights if isinstance(weights, ModelSource) else None
    place = weights.weights if isinstance(weights, ModelSource) else weights
    found, stored, side_files = None, {}, None
    if place is not None:
        opened = weight_files.open_weights(place)
        found, side_files = weight_files.tensors_of(opened), (source or opened).side_files()
        stored = pretrained.match(model, tensors, found, opened.name, grows=source is not None)
    rank, size = (dist.get_rank(), dist.get_world_size()) if has_peers() else (0, 1)
    carries = carried.take(model, found, side_files, rank, size)
    readers: dict[str, Reader] = {name: pieces.fill for name, pieces in stored.items()}
    for tensor, (name, *_) in tensors:
        if name not in readers and not tensor.is_meta:
            readers[name] = partial(_copy, tensor.detach())
    rows = {name: x for name, x in peft_files.copied_rows(model).items() if name not in readers}
    if left := [names[0] for _, names in tensors if names[0] not in readers and names[0] not in rows]:
        readers |= {name: x.fill for name, x in record.record(model, left, seed).items()}
    first = {name: names[0] for _, names in tensors for name in names}
    readers |= {name: partial(_take_rows, readers[first[x]], tokens) for name, (x, tokens) in rows.items()}
    carried.attach(model, carries)
    return WeightSource({name: (x.shape, readers[names[0]]) for x, names in tensors for name in names})


def _distinct_tensors(model: nn.Module) -> list[tuple[Tensor, list[str]]]:
    """Each tensor with its names, the one that the others were tied to first."""
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            if isinstance(value, Tensor) and value.is_meta:
                raise PlanError(
                    f"{path + '.' if path else ''}{attribute} is on the meta device, but is neither "
                    "a parameter nor a buffer. Use register_buffer, or build it on a real device."
                )
    followers = tensor_names.tied_followers(model)
    groups: dict[int, tuple[Tensor, list[str]]] = {}
    for name, tensor in sorted(named_tensors(model).items(), key=lambda item: item[0] in followers):
        groups.setdefault(id(tensor), (tensor, []))[1].append(name)
    return list(groups.values())


def _take_rows(read: Reader, rows: list[int], box: Box, out: Tensor) -> None:
    for place, row in enumerate(rows[box[0]]):
        read((slice(row, row + 1), *box[1:]), out[place : place + 1])


def _copy(values: Tensor, box: Box, out: Tensor) -> None:
    out.copy_(values[box])
