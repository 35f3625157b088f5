"""Fills this rank's shards, and only those."""

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import compat, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.shard_spec import corner
from torch_5d.models.inventory import Buffer
from torch_5d.weights.sources import WeightSource
from torch_5d.zero.engine import ZeroEngine

_SAMPLED = 4096


@torch.no_grad()
def take_first_ranks_values(tensors: Sequence[Tensor], device: torch.device) -> None:
    """Ranks that built the model from different seeds would otherwise train copies that never were equal."""
    real = [x for x in tensors if not x.is_meta and x.numel()]
    if not real or dist.get_world_size() == 1 or dist.get_backend() == "fake":
        return
    marks = [torch.stack([x.sum().double(), x.flatten()[:_SAMPLED].double().square().sum()]) for x in real]
    own = torch.stack([mark.to(device) for mark in marks]).view(torch.long)
    first = own.clone()
    dist.broadcast(first, 0)
    differing = collectives.all_reduce((own != first).sum(1), mesh.world()).nonzero().flatten().tolist()
    if differing:
        warnings.warn(
            f"The ranks passed in different values for {len(differing)} of the model's tensors, and all take "
            "rank 0's. Seed them alike before building the model, or build it on the meta device.",
            stacklevel=3,
        )
    for x in (real[i] for i in differing):
        values = x.detach().to(device).contiguous()
        dist.broadcast(values, 0)
        x.copy_(values)


def materialise(source: WeightSource, zero: ZeroEngine, buffers: Sequence[Buffer]) -> None:
    rank, device = zero.axes.pp.rank, zero.axes.device
    for weight in zero.weights if device.type != "meta" else ():
        for piece in weight.layout.pieces if weight.parameter is not None else ():
            source.fill(weight.name, piece.original, weight.shard[piece.local])
    for buffer in buffers:
        values = None
        if rank in buffer.holders:
            values = torch.zeros_like(buffer.like, device=device)
        if values is not None and buffer.names[0] in source:  # A balancing bias that we added is not.
            source.fill(buffer.names[0], corner(values.shape), values)
        for module, key in buffer.slots:
            compat.buffers(module)[key] = values
