"""Units: weights that are gathered and reduced together.

FSDP2 holds a sharded unit, and makes its all-gathers and reduce-scatters on its own streams. It holds
them in a module that is never called, because its hooks cannot know that a weight's gradient is still
to come in a deferred W. The stage says when instead.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from torch_5d.core import compat, memory
from torch_5d.core.comm import collectives
from torch_5d.core.comm.waits import Wait
from torch_5d.core.shard_spec import corner
from torch_5d.zero.gloo_collectives import GatherByMessages, ReduceByMessages, StagingBuffers
from torch_5d.zero.weight import Weight


class Unit:
    weights: Sequence[Weight]

    def prefetch(self) -> None:
        """Starts the all-gather."""

    def gather(self) -> None:
        """Makes each weight's `unsharded` current."""

    def release(self) -> None:
        """Frees those, if there are shards to gather them from again."""

    def expire(self) -> None:
        """Frees them after a call's last use. The optimizer may then change the shards."""
        self.release()

    def reduce(self) -> None:
        """Starts to sum the accumulated gradients over the shards."""

    def settle(self) -> None:
        """Waits for that, and adds the result to each weight's `reduced`."""


class WholeUnit(Unit):
    """A shard group of one, for which FSDP2 would only copy weights and gradients."""

    def __init__(self, weights: Sequence[Weight], device: torch.device, param_dtype: torch.dtype | None):
        self.weights, self.stale = weights, True
        for weight in weights:
            weight.shard = torch.zeros(weight.layout.shard_shape, dtype=weight.dtype, device=device)
            # A weight with no elements is here whatever its shards, and its part has another shape.
            padded = weight.shard.view(weight.layout.padded_shape)
            weight.compute_with(padded.to(weight.compute_dtype(param_dtype)))

    def _casts(self) -> list[tuple[Weight, nn.Parameter]]:
        parts = ((weight, weight.unsharded) for weight in self.weights)
        return [(w, part) for w, part in parts if part is not None and part.dtype != w.dtype and part.numel()]

    def gather(self) -> None:
        for weight, part in self._casts() if self.stale else ():
            part.untyped_storage().resize_(weight.shard.numel() * part.itemsize)
            # Through `.data`, so that a graph from an earlier call stays usable.
            memory.prefer_huge_pages(part).data.copy_(weight.shard[corner(part.shape)])
        self.stale = False

    def expire(self) -> None:
        for _, part in self._casts():
            part.untyped_storage().resize_(0)
        self.stale = True

    def reduce(self) -> None:
        for weight in self.weights:
            if weight.trainable:
                grad, shards = weight.accumulator.take().view_as(weight.shard), weight.domain.shards
                scalar = weight.layout.shards < shards.size
                weight.add_reduced(collectives.all_reduce(grad, shards.group) if scalar else grad)


class ShardedUnit(Unit):
    def __init__(
        self,
        weights: Sequence[Weight],
        device: torch.device,
        policy: MixedPrecisionPolicy,
        buffers: StagingBuffers,
    ) -> None:
        self.weights, self.keys = weights, [f"weight{i}" for i in range(len(weights))]
        self.gathering = self.gathered = False
        self.sizes: list[int] = []  # of the gathered weights' storage
        holder, dims = nn.Module(), {}
        self.holder = cast(Any, holder)  # fully_shard gives it more methods
        for key, weight in zip(self.keys, weights, strict=True):
            part = nn.Parameter(torch.empty(weight.layout.padded_shape, dtype=weight.dtype, device="meta"))
            holder.register_parameter(key, part)
            dims[part] = Shard(weight.layout.shard_dim)
        group = weights[0].domain.shards.group
        self.mesh = DeviceMesh.from_group(group, device.type)
        fully_shard(holder, mesh=self.mesh, shard_placement_fn=dims.get, mp_policy=policy)
        self.holder.to_empty(device=device)
        self.holder.set_gradient_divide_factor(1.0)
        self.holder.set_force_sum_reduction_for_comms(True)
        self.holder.set_reshard_after_backward(False)
        self.sharded = [getattr(holder, key) for key in self.keys]
        for weight, parameter in zip(weights, self.sharded, strict=True):
            weight.shard = compat.local(parameter).detach().zero_()
        self.messages = None
        if collectives.by_messages(weights[0].shard, group):
            # If the dtypes differ, FSDP2 casts the result at once, so it cannot still be on its way.
            self.messages = ReduceByMessages(buffers, lazy=policy.reduce_dtype == weights[0].dtype)
            self.holder.set_custom_all_gather(GatherByMessages(buffers))
            self.holder.set_custom_reduce_scatter(self.messages)

    def prefetch(self) -> None:
        if not (self.gathered or self.gathering):
            compat.fsdp_prefetch(self.holder)
            self.gathering = True

    def gather(self) -> None:
        if self.gathered:
            return
        self.prefetch()
        for weight, size in zip(self.weights, self.sizes, strict=False) if self.messages else ():
            if weight.unsharded is not None:
                weight.unsharded.untyped_storage().resize_(size)  # as FSDP2 is about to
                memory.prefer_huge_pages(weight.unsharded)
        with Wait("all-gather", self.weights[0].domain.shards.group):
            compat.fsdp_gather(self.holder)
        self.gathering, self.gathered = False, True
        if not self.sizes:
            for key, weight in zip(self.keys, self.weights, strict=True):
                weight.compute_with(whole := getattr(self.holder, key))
                self.sizes.append(whole.untyped_storage().nbytes())
            compat.fsdp_leave_attributes(self.holder)

    def release(self) -> None:
        if self.gathering:
            self.gather()
        if self.gathered:
            self.holder.reshard()
            self.gathered = False

    def reduce(self) -> None:
        compat.fsdp_reduce(self.holder, [w.accumulator.take() if w.trainable else None for w in self.weights])

    def settle(self) -> None:
        with Wait("reduce-scatter", self.weights[0].domain.shards.group):
            compat.fsdp_wait(self.holder)
        if self.messages:
            self.messages.wait()
        totals, shards = [], []
        for weight, parameter in zip(self.weights, self.sharded, strict=True):
            grad, parameter.grad = parameter.grad, None
            if grad is None:
                continue
            if weight.reduced is None:
                weight.reduced = compat.local(grad)
            else:
                totals.append(weight.reduced)
                shards.append(compat.local(grad))
        if totals:
            compat.add_(totals, shards)
