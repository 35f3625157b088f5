"""One of the model's parameters, as this rank has it."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from torch_5d.core import compat, precision
from torch_5d.core.gradients import Accumulator, attach
from torch_5d.core.mesh import Domain
from torch_5d.core.patch import Slot
from torch_5d.core.shard_spec import ShardLayout, ShardPiece, corner


@dataclass(eq=False)
class Weight:
    """Every rank knows every weight. Only the pipeline ranks in `holders` store it.

    The first holder owns it. The others' copies are shadows, absent from `parameters()`: a shadow's
    gradient goes to the owner when a call ends, and the weight comes back when the next begins.
    """

    names: list[str]  # several if tied
    slots: list[Slot]
    segments: tuple[int, ...]  # those on this rank that use it
    holders: tuple[int, ...]
    domain: Domain
    layout: ShardLayout
    dtype: torch.dtype  # of the shard: the master dtype, unless it was frozen when it came
    model_dtype: torch.dtype  # as the model had it, and as it is exported
    kept_in_fp32: bool
    trainable: bool
    lookup: bool  # used only as an embedding, whose backward pass does not read it
    used: bool = True  # false if the model's forward never reads it, so that it gets no gradient

    shard: Tensor = field(init=False)
    accumulator: Accumulator = field(init=False)
    parameter: nn.Parameter | None = None  # the owner's DTensor over `shard`
    unsharded: nn.Parameter | None = None  # what the model computes with. ZeRO frees and refills it
    reduced: Tensor | None = None  # this call's gradient so far, as a shard
    on_host: bool = False  # whether `shard` is, though the mesh is of another device

    @property
    def name(self) -> str:
        return self.names[0]

    def compute_dtype(self, param_dtype: torch.dtype | None) -> torch.dtype:
        return precision.compute_dtype(self.model_dtype, param_dtype, self.kept_in_fp32)

    @property
    def uncut(self) -> bool:
        """Whether all tensor ranks hold the whole of it."""
        return any(cut is None and size > 1 for cut, size, _ in self.layout.cuts)

    @property
    def canonical_pieces(self) -> list[ShardPiece]:
        """Over all ranks these cover the original exactly once."""
        copied_over_shards = self.layout.shards < self.domain.shards.size and self.domain.shards.rank > 0
        if self.parameter is None or self.domain.replicas.rank > 0 or copied_over_shards:
            return []
        return [piece for piece in self.layout.pieces if piece.first]

    def as_dtensor(self, shard: Tensor) -> DTensor:
        layout = self.layout
        placements: list[Placement] = [Replicate()] * (self.domain.replicas.size > 1)
        placements += [Shard(cut.dim) if cut else Replicate() for cut, size, _ in layout.cuts if size > 1]
        if self.domain.shards.size > 1:
            placements.append(Shard(layout.shard_dim) if layout.shards > 1 else Replicate())
        shape = torch.Size(layout.dtensor_shape)
        stride = tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))
        # `from_local` would move any other tensor to the mesh's device.
        local = torch.empty_like(shard, device="meta") if self.on_host else shard
        made = DTensor.from_local(
            local, self.domain.mesh, placements or [Replicate()], shape=shape, stride=stride
        )
        return compat.laid_out_like(shard, made) if self.on_host else made

    def compute_with(self, padded: Tensor) -> None:
        self.unsharded = nn.Parameter(padded.detach()[corner(self.layout.part_shape)], self.trainable)
        attach(self.unsharded, self.accumulator)

    def bind(self, tensor: Tensor | None) -> None:
        """Puts `tensor` where the model keeps this weight."""
        for module, key in self.slots:
            compat.parameters(module)[key] = tensor

    def collect(self) -> None:
        """Takes over what autograd found, for layers that do not use the accumulator themselves."""
        if self.unsharded is not None and self.unsharded.grad is not None:
            self.accumulator.add(self.unsharded.grad)
            self.unsharded.grad = None

    def add_reduced(self, shard: Tensor) -> None:
        self.reduced = shard if self.reduced is None else self.reduced.add_(shard)

    def deliver(self) -> None:
        """Adds this call's gradient to `.grad`."""
        if self.parameter is None or self.reduced is None or not (self.parameter.requires_grad and self.used):
            return
        if self.parameter.grad is None:
            self.parameter.grad = compat.laid_out_like(self.reduced.to(self.dtype), self.parameter)
        else:
            compat.local(self.parameter.grad).add_(self.reduced)
