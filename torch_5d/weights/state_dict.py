"""The whole model on every rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.core import compat, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.shard_spec import Box, corner
from torch_5d.model import state_of
from torch_5d.models import inventory

_BUCKET = 2**28  # bytes on the device at a time, unless one tensor is larger


@dataclass
class _Whole:
    names: list[str]
    like: Tensor
    boxes: list[tuple[Box, Tensor]]  # those that this rank gives

    @property
    def words(self) -> int:
        return -(-self.like.nbytes // 8)


def full_state_dict(model: Any, *, grads: bool = False) -> dict[str, Tensor]:
    """The whole model as CPU tensors, with its original names and layout. Every rank calls it and gets it.

    With `grads`, the gradient of each parameter that has one, a tied one under its first name only.
    """
    state = state_of(model)
    axes, wholes, present = state.axes, [], []
    for weight in state.weights:
        values = weight.parameter.grad if grads and weight.parameter is not None else weight.parameter
        pieces = weight.canonical_pieces if values is not None else []
        boxes = [(p.original, compat.local(values).detach()[p.local]) for p in pieces if values is not None]
        like = torch.empty(weight.layout.shape, dtype=weight.dtype, device="meta")
        wholes.append(_Whole(weight.names[:1] if grads else weight.names, like, boxes))
        present.append(values is not None)
    if grads:
        counts = collectives.all_reduce(torch.tensor(present, device=axes.device).long(), mesh.world())
        wholes = [whole for whole, count in zip(wholes, counts.tolist(), strict=True) if count]
    for buffer in state.buffers:
        if buffer.persistent and not grads:
            gives = buffer.holders[0] == axes.pp.rank and axes.stage.rank == 0
            boxes = [(corner(buffer.like.shape), inventory.value(buffer))] if gives else []
            wholes.append(_Whole(buffer.names, buffer.like, boxes))
    tensors: dict[str, Tensor] = {}
    for bucket in _buckets(wholes):
        for whole, values in zip(bucket, _gather(bucket, axes.device), strict=True):
            tensors |= dict.fromkeys(whole.names, values)
    return tensors


def _buckets(wholes: Sequence[_Whole]) -> Iterator[list[_Whole]]:
    bucket, size = list[_Whole](), 0
    for whole in wholes:
        if bucket and size + whole.like.nbytes > _BUCKET:
            yield bucket
            bucket, size = [], 0
        bucket.append(whole)
        size += whole.like.nbytes
    if bucket:
        yield bucket


def _gather(bucket: Sequence[_Whole], device: torch.device) -> list[Tensor]:
    """One rank writes each byte and the others leave it zero, so a sum of integers keeps every bit."""
    flat = torch.zeros(sum(whole.words for whole in bucket), dtype=torch.long, device=device)
    views = []
    for whole, words in zip(bucket, flat.split([whole.words for whole in bucket]), strict=True):
        views.append(words.view(whole.like.dtype)[: whole.like.numel()].view(whole.like.shape))
        for box, values in whole.boxes:
            views[-1][box] = values
    dist.all_reduce(flat)
    return [view.to("cpu", copy=True) for view in views]
