"""What a rank holds of a model, parallel or plain, in terms of the original tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from torch_5d.checkpoint import values
from torch_5d.checkpoint.reader import Order
from torch_5d.core import compat
from torch_5d.core.shard_spec import ShardLayout, ShardPiece, corner
from torch_5d.model import ParallelModel, state_of
from torch_5d.models import inventory
from torch_5d.runtime.state import ModelState
from torch_5d.weights.tiled import Tiled
from torch_5d.zero.weight import Weight


@dataclass(eq=False)
class LocalTensor:
    """A parameter or a persistent buffer. Every rank knows all of them."""

    names: list[str]
    dtype: torch.dtype
    layout: ShardLayout
    is_parameter: bool
    tensor: Tensor | None  # None if another stage has it
    writes: bool  # whether this is the one of its replicas that saves it
    weight: Weight | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def pieces(self) -> Sequence[ShardPiece]:
        return self.layout.pieces

    def tiled(self, like: Tensor) -> Tiled:
        """`like` is this tensor, or one that is laid out as it is."""
        shard, everything = compat.local(like), corner(self.layout.shard_shape)
        written = [p for p in self.pieces if p.first and self.writes]
        # Training waits for this, and slicing would be most of it.
        tiles = [(p.original, shard if p.local == everything else shard[p.local]) for p in written]
        return Tiled(like.dtype, self.layout.shape, tiles)

    def order(self, order: Order, key: str, dtype: torch.dtype) -> Tensor:
        """This rank's shard of the stored tensor `key`, which has this one's shape."""
        shard = torch.zeros(self.layout.shard_shape, dtype=dtype, device="cpu")
        order.wanted[key] += [(piece.original, shard[piece.local]) for piece in self.pieces]
        return shard


@dataclass
class LocalState:
    module: nn.Module  # as it was before parallelize, by class and names
    config: Any
    held: list[LocalTensor]
    parallel: ModelState | None = None  # None for a plain model, which involves no other process
    stage: int = 0
    leads: bool = True  # whether this rank speaks for its stage
    data_rank: int = 0

    @property
    def device(self) -> torch.device:
        if self.parallel is not None:
            return self.parallel.axes.device
        return next((x.tensor.device for x in self.held if x.tensor is not None), torch.device("cpu"))


def as_module(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ValueError(f"model is a {type(model).__name__}, not a module. The path comes first, then it.")
    if vars(model := compat.uncompiled(model)).get("consumed_by_parallelize"):
        raise ValueError("parallelize has consumed this model. Pass the one that it returned.")
    return model


def local_state_of(model: nn.Module) -> LocalState:
    return _parallel(model) if isinstance(model, ParallelModel) else _plain(model)


def _parallel(model: ParallelModel) -> LocalState:
    state = state_of(model)
    axes, held = state.axes, []
    for number, weight in enumerate(state.weights):
        replicas, shards = weight.domain.replicas, weight.domain.shards
        # Replicas take turns, so that none has all the writing. A scalar is copied over the shards too.
        writes = replicas.rank == number % replicas.size and (weight.layout.shards > 1 or shards.rank == 0)
        held.append(
            LocalTensor(weight.names, weight.dtype, weight.layout, True, weight.parameter, writes, weight)
        )
    for buffer in state.buffers:
        if buffer.persistent:
            tensor = inventory.value(buffer) if axes.pp.rank in buffer.holders else None
            writes = buffer.holders[0] == axes.pp.rank and axes.stage.rank == 0
            layout = ShardLayout(tuple(buffer.like.shape), ())
            held.append(LocalTensor(buffer.names, buffer.like.dtype, layout, False, tensor, writes))
    return LocalState(
        state.module, model.config, held, state, axes.pp.rank, axes.stage.rank == 0, axes.data_rank
    )


def _plain(model: nn.Module) -> LocalState:
    stored, held = model.state_dict().keys(), dict[int, LocalTensor]()
    buffers = [(name, x) for name, x in model.named_buffers(remove_duplicate=False) if name in stored]
    for name, x in [*model.named_parameters(remove_duplicate=False), *buffers]:
        if isinstance(x, DTensor):
            raise ValueError(
                f"{name} is a DTensor, and the model is not one that parallelize returned. "
                "Pass that, or use torch.distributed.checkpoint for a model that you sharded yourself."
            )
        values.check(x, name)
        one = LocalTensor([], x.dtype, ShardLayout(tuple(x.shape), ()), isinstance(x, nn.Parameter), x, True)
        held.setdefault(id(x), one).names.append(name)
    return LocalState(model, getattr(model, "config", None), list(held.values()))
