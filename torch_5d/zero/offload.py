"""`Plan.offload_weights`: master weights and their gradients lie in the host's memory.

The parameters are then CPU tensors, so any optimizer steps them there, and keeps its state there. A unit's
weights are copied in while the segment before it runs. Its gradients are reduced on the device, then leave.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import host_link
from torch_5d.core.host_link import Event, HostLink
from torch_5d.core.shard_spec import corner
from torch_5d.zero.units import ShardedUnit, WholeUnit
from torch_5d.zero.weight import Weight


def _place_on_host(weight: Weight, device: torch.device) -> None:
    weight.shard = host_link.empty(weight.layout.shard_shape, weight.dtype, device).zero_()
    weight.on_host = True


class HostWholeUnit(WholeUnit):
    def __init__(self, weights: Sequence[Weight], link: HostLink, param_dtype: torch.dtype | None) -> None:
        self.weights, self.link, self.stale = weights, link, True
        self.arrived: Event = None
        self.targets: list[tuple[Weight, Tensor]] = []
        for weight in weights:
            _place_on_host(weight, link.device)
            dtype = weight.compute_dtype(param_dtype)
            weight.compute_with(torch.empty(weight.layout.padded_shape, dtype=dtype, device=link.device))
            if weight.unsharded is not None and weight.unsharded.numel():
                # Through `.data`, so that a graph from an earlier call stays usable.
                self.targets.append((weight, weight.unsharded.data))
        self.release()

    def prefetch(self) -> None:
        if self.stale:
            for weight, target in self.targets:
                target.untyped_storage().resize_(math.prod(weight.layout.padded_shape) * target.itemsize)
            self.arrived, self.stale = self.link.fetch(self._copy_in), False

    def _copy_in(self) -> None:
        for weight, target in self.targets:
            master = weight.shard[corner(target.shape)]
            if master.dtype == target.dtype:
                host_link.to_device(target, master)
            else:  # The device casts far quicker than the host.
                target.copy_(host_link.to_device(torch.empty_like(target, dtype=master.dtype), master))

    def gather(self) -> None:
        self.prefetch()
        self.link.wait(self.arrived)

    def release(self) -> None:
        self.link.wait(self.arrived)
        for _, target in self.targets:
            target.untyped_storage().resize_(0)
        self.arrived, self.stale = None, True

    def expire(self) -> None:
        self.release()


class HostShardedUnit(ShardedUnit):
    """FSDP2's own shards have memory only while an all-gather reads them."""

    def __init__(self, weights: Sequence[Weight], link: HostLink, *others: Any) -> None:
        super().__init__(weights, link.device, *others)
        self.link, self.staged = link, [weight.shard for weight in weights]
        self.padded = [x.untyped_storage().nbytes() for x in self.staged]
        for weight in weights:
            weight.shard.untyped_storage().resize_(1)  # As it starts, FSDP2 would replace one with no memory.
            _place_on_host(weight, link.device)

    def prefetch(self) -> None:
        if not (self.gathered or self.gathering):
            self.link.fetch(self._copy_and_gather)

    def _copy_and_gather(self) -> None:
        for weight, staged, size in zip(self.weights, self.staged, self.padded, strict=True):
            staged.untyped_storage().resize_(size)
            host_link.to_device(staged, weight.shard)
        super().prefetch()
        for staged in self.staged:
            staged.untyped_storage().resize_(0)


class HostGradients:
    """A call's reduced gradients so far. Each returns to the device to have the next microbatch's added."""

    def __init__(self, link: HostLink) -> None:
        self.link = link
        self.stored: dict[Weight, tuple[Tensor, Event]] = {}
        self._arriving: dict[Weight, tuple[Tensor, Event]] = {}

    def fetch(self, weights: Sequence[Weight]) -> None:
        for weight in (weight for weight in weights if weight in self.stored):
            total, stored = self.stored[weight]
            near = torch.empty_like(total, device=self.link.device)
            self._arriving[weight] = near, self.link.fetch(partial(host_link.to_device, near, total), stored)

    def add_fetched(self, weights: Sequence[Weight]) -> None:
        for weight in (weight for weight in weights if weight in self._arriving):
            total, arrived = self._arriving.pop(weight)
            self.link.wait(arrived)
            weight.add_reduced(total)

    def store(self, weights: Sequence[Weight]) -> None:
        """Moves each weight's `reduced` to the host."""
        grads = {weight: weight.reduced for weight in weights if weight.reduced is not None}
        device = self.link.device
        self.link.tick()
        totals = [
            self.stored[w][0] if w in self.stored else host_link.empty(x.shape, x.dtype, device)
            for w, x in grads.items()
        ]
        event = self.link.store(list(zip(totals, grads.values(), strict=True)))
        for weight, total in zip(grads, totals, strict=True):
            self.stored[weight], weight.reduced = (total, event), None

    def finish(self, weights: Sequence[Weight]) -> None:
        """Leaves each weight's `reduced` whole on the host."""
        self.store(weights)
        self.link.close(host_waits=True)
        for weight in weights:
            weight.reduced = self.stored[weight][0]

    def clear(self) -> None:
        """As a call ends. The optimizer may then write the shards."""
        self.link.close(host_waits=True)
        self.stored.clear()
        self._arriving.clear()
