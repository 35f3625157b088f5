"""This rank's weights through a call.

    ZeRO    weights are gathered     gradients are reduced
    0       never                    once a call
    1       once a call              once a call
    2       once a call              after each microbatch
    3       for each use             after each microbatch

A segment is a piece of the model that runs as one: the embedding, a block, or the norm and the head.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from torch_5d.core import compat, linear
from torch_5d.core.gradients import Accumulator, Queue
from torch_5d.core.host_link import HostLink
from torch_5d.core.mesh import Axes
from torch_5d.core.segments import ENTRY
from torch_5d.zero import replica_sums
from torch_5d.zero.gloo_collectives import StagingBuffers
from torch_5d.zero.offload import HostGradients, HostShardedUnit, HostWholeUnit
from torch_5d.zero.units import ShardedUnit, Unit, WholeUnit
from torch_5d.zero.weight import Weight


def _summed_last(weight: Weight) -> bool:
    return replica_sums.is_copied(weight) or len(weight.holders) > 1


class ZeroEngine:
    def __init__(
        self,
        weights: Sequence[Weight],
        axes: Axes,
        zero: int,
        param_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype,
        offload: bool = False,
    ) -> None:
        self.everything, self.axes, self.zero = weights, axes, zero
        self.weights = [weight for weight in weights if axes.pp.rank in weight.holders]
        self.shadowed = [weight for weight in self.weights if len(weight.holders) > 1]
        self._buffers = StagingBuffers()
        self._host = HostGradients(HostLink(axes.device)) if offload else None
        self._units = self._make_units(param_dtype, reduce_dtype)
        self._of_segment: dict[int, list[Unit]] = defaultdict(list)
        self._weights_of: dict[int, list[Weight]] = defaultdict(list)
        for unit in self._units:
            for segment in unit.weights[0].segments:
                self._of_segment[segment].append(unit)
                self._weights_of[segment] += unit.weights
        self._bound: set[Unit] = set()  # those whose unsharded weights the model has in this call
        for weight in weights:
            if weight.holders[0] == axes.pp.rank:
                weight.parameter = nn.Parameter(weight.as_dtensor(weight.shard), weight.trainable)
            weight.bind(weight.parameter)
        self._holds: Counter[Unit] = Counter()
        self._passes: Counter[Unit] = Counter()  # backward passes still to come in this call
        self._reducing: dict[Unit, bool] = {}  # whether it is the unit's last reduction in this call
        self._sums: list[replica_sums.ReplicaSum] = []

    def _make_units(self, param_dtype: torch.dtype | None, reduce_dtype: torch.dtype) -> list[Unit]:
        device, root = self.axes.device, nn.Module()
        alike: dict[Any, list[Weight]] = defaultdict(list)
        for weight in self.weights:
            dtype = torch.float64 if weight.dtype == torch.float64 else reduce_dtype
            weight.accumulator = Accumulator(
                weight.layout.part_shape, weight.layout.padded_shape, dtype, device
            )
            sharded = weight.layout.shards > 1 and 0 not in weight.layout.padded_shape
            dtypes = weight.dtype, weight.compute_dtype(param_dtype)
            alike[sharded, weight.segments, id(weight.domain), dtypes, weight.lookup].append(weight)
        units: list[Unit] = []
        for (sharded, *_), weights in alike.items():
            if sharded:
                dtype = weights[0].accumulator.dtype
                policy = MixedPrecisionPolicy(weights[0].compute_dtype(param_dtype), dtype)
                unit = (
                    HostShardedUnit(weights, self._host.link, policy, self._buffers)
                    if self._host
                    else ShardedUnit(weights, device, policy, self._buffers)
                )
                units.append(unit)
                root.add_module(str(len(units)), unit.holder)
            elif self._host:
                units.append(HostWholeUnit(weights, self._host.link, param_dtype))
            else:
                units.append(WholeUnit(weights, device, param_dtype))
        if meshes := [unit.mesh for unit in units if isinstance(unit, ShardedUnit)]:
            compat.fsdp_start(fully_shard(root, mesh=meshes[0]))
        return units

    @contextlib.contextmanager
    def call(self, passes: Mapping[int, int]) -> Iterator[None]:
        """One call, with this many backward passes through each segment. `reduce` and `deliver` end it."""
        for weight in self.weights:
            if weight.unsharded is not None:
                weight.unsharded.requires_grad_(weight.trainable)
        for unit in self._units:
            self._passes[unit] = sum(passes.get(segment, 0) for segment in unit.weights[0].segments)
        replica_sums.refresh_shadows(self.shadowed, self.axes.pp, self.axes.device)
        try:
            yield
        finally:
            for unit in self._units:
                unit.expire()
            if self._host:
                self._host.clear()
            for weight in self.weights:
                weight.bind(weight.parameter)
                weight.reduced = weight.accumulator.total = None
                if weight.unsharded is not None:
                    weight.unsharded.grad = None
            for state in (self._holds, self._bound, self._reducing, self._sums, self._buffers):
                state.clear()

    def gather_early(self, segments: Sequence[int]) -> None:
        """Under ZeRO-1 and 2 weights stay for the call, so a rank gathers them while it has no input."""
        units = (
            [unit for segment in segments for unit in self._needed(segment, False)] if self.zero < 3 else []
        )
        for unit in units:
            unit.gather()

    def _needed(self, segment: int | None, backward: bool) -> list[Unit]:
        units = self._of_segment.get(segment, []) if segment is not None else []
        return [unit for unit in units if not (backward and segment == ENTRY and unit.weights[0].lookup)]

    @contextlib.contextmanager
    def using(
        self, segment: int, then: int | None, *, backward: bool = False, queue: Queue | None = None
    ) -> Iterator[None]:
        """Gives the segment its weights, and starts to fetch those of `then`. `queue` takes its W work."""
        units, weights = self._needed(segment, backward), self._weights_of[segment]
        for unit in units:
            unit.gather()
            self._holds[unit] += 1
            if unit not in self._bound:
                self._bound.add(unit)
                for weight in unit.weights:
                    weight.bind(weight.unsharded)
                    if weight.unsharded is not None:
                        linear.enrol(weight.unsharded)
        for unit in self._needed(then, backward):
            unit.prefetch()
        for weight in weights if backward else ():
            weight.accumulator.queue = queue
        yield
        for weight in weights if backward else ():
            weight.accumulator.queue = None
            weight.collect()
        for unit in units:
            self._holds[unit] -= 1
            if self.zero == 3 and not self._holds[unit]:
                unit.release()

    def trains(self, segment: int) -> bool:
        return any(weight.trainable for weight in self._weights_of[segment])

    def finished(self, segment: int) -> None:
        """One microbatch's gradients of the segment are all in the accumulators."""
        due = []
        for unit in self._of_segment.get(segment, ()):
            self._passes[unit] -= 1
            often = self.zero >= 2 and (isinstance(unit, ShardedUnit) or self._host is not None)
            left = self._passes[unit] % len(unit.weights[0].segments) if often else self._passes[unit]
            if left == 0:
                due.append(unit)
        if self.zero < 3 and not self._reducing:  # The gathers are over, and these were theirs.
            self._buffers.clear()
        if due:
            self._settle()
            for unit in due:
                if self._passes[unit] == 0:
                    unit.expire()
                if self._host:
                    self._host.fetch(unit.weights)
                unit.reduce()
                self._reducing[unit] = self._passes[unit] == 0

    def _settle(self) -> None:
        host = self._host
        for unit, last in self._reducing.items():
            unit.settle()
            if host:
                host.add_fetched(unit.weights)
            if last:
                grads = [
                    w.reduced for w in unit.weights if w.reduced is not None and not replica_sums.is_copied(w)
                ]
                self._sums.append(replica_sums.ReplicaSum(grads, unit.weights[0].domain.replicas))
        if host and self._reducing:
            self._await_sums()
            # What `reduce` has still to sum stays on the device.
            units = self._reducing.items()
            host.store([w for unit, last in units for w in unit.weights if not (last and _summed_last(w))])
        self._reducing.clear()

    def _await_sums(self) -> None:
        while self._sums:
            self._sums.pop(0).wait()

    def reduce(self) -> None:
        """Completes this call's gradients."""
        self._settle()
        self._buffers.clear()
        self._await_sums()
        trained = [weight for weight in self.weights if weight.trainable]
        for weight in trained:
            # No microbatch came this way, as can happen under DualPipe.
            if weight.reduced is None and not (self._host and weight in self._host.stored):
                dtype = weight.accumulator.dtype
                weight.reduced = torch.zeros_like(weight.shard, dtype=dtype, device=self.axes.device)
        replica_sums.sum_over_tensor_ranks(
            [w for w in trained if replica_sums.is_copied(w)], self.axes.copies
        )
        replica_sums.return_shadow_gradients([w for w in trained if len(w.holders) > 1], self.axes.pp)
        if self._host:
            self._host.finish([weight for weight in trained if weight.parameter is not None])

    def deliver(self) -> None:
        for weight in self.weights:
            weight.deliver()
            weight.reduced = None
