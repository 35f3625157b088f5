"""The bytes that a rank holds, as ZeRO gathers, accumulates and reduces its weights."""

from collections.abc import Sequence
from typing import NamedTuple

from torch_5d.planner.cost.segments import UnitSize
from torch_5d.planner.layout import Layout, Workload

GIB = 2**30
_SPARES = 8  # gloo receives each peer's addend into a buffer. More than these are counted in groups


class Memory(NamedTuple):
    """Bytes at the moment of a rank's peak."""

    parameters: float = 0.0  # shards, and the copies that blocks compute with
    gradients: float = 0.0
    optimizer: float = 0.0
    activations: float = 0.0
    logits: float = 0.0
    buffers: float = 0.0  # of collectives and messages


class Weights:
    """The state of one unit."""

    def __init__(self, unit: UnitSize, cast: bool, on_host: bool) -> None:
        self.parameters, self.shard, self.shards = unit.parameters, unit.shard, unit.shards.ranks
        self.trains, self.cast = unit.trains, cast
        self.fetched = self.shards > 1 or on_host  # whether its weights have to come, and its gradients go
        self.arriving = 0.0  # the buffer of a gather that has started
        self.gathered, self.accumulated, self.reduced = not self.fetched, False, False
        self.left = 0  # backward passes still to come
        self.uses = 1  # by each microbatch


class MemorySimulator:
    def __init__(self, work: Workload, layout: Layout) -> None:
        (self.w, self.c, self.r), self.zero = work.widths, layout.zero
        self.work, self.on_host, self.host = work, layout.offload_weights, 0.0
        self.parameters = self.gradients = self.optimizer = self.activations = self.messages = 0.0
        self.peak, self._most = Memory(), 0.0
        # On gloo, the buffers of collectives are kept for reuse until another size is needed.
        self._pools, self._staging, self._free = work.hardware.backend == "gloo", 0.0, list[float]()
        self._sending: list[float] = []  # the buffers of reductions that have started
        self._reducing = False
        self._addends = 0.0  # their results, where one is to be added to an earlier one
        self._departing = self._departed = 0.0  # for the host. The device keeps them until the next ones go

    def add(self, unit: UnitSize, owned: bool, in_block: bool) -> Weights:
        """A shadow has no moments."""
        stored = self.w if unit.trains else self.work.shape.frozen_bytes
        weights = Weights(unit, unit.shards.ranks == 1 and self.c != stored, self.on_host)
        moments = self.work.moment_bytes(in_block) * unit.shard * owned * unit.trains
        if self.on_host:
            self.host += unit.shard * (stored + self.r * unit.trains)
        else:
            self.parameters += unit.shard * (stored + self.c * weights.cast)
        if self.on_host or self.work.offload_optimizer:
            self.host += moments
        else:
            self.optimizer += moments
        return weights

    def mark(self, activations: float = 0.0, gradients: float = 0.0, logits: float = 0.0) -> None:
        """Notes a moment at which this much more is alive."""
        activations, gradients = self.activations + activations, self.gradients + gradients
        buffers = self._staging + self.messages
        if (total := self.parameters + gradients + activations + logits + buffers) > self._most:
            self._most = total
            self.peak = Memory(self.parameters, gradients, self.optimizer, activations, logits, buffers)

    def _take(self, size: float) -> float:
        if size in self._free:
            self._free.remove(size)
        else:
            self.forget_buffers()
            self._staging += size
        return size

    def _give(self, taken: Sequence[float]) -> None:
        if self._pools:
            self._free += taken
        else:
            self._staging -= sum(taken)

    def forget_buffers(self) -> None:
        self._staging, self._free = self._staging - sum(self._free), []

    def _prefetch(self, unit: Weights) -> None:
        if unit.shards == 1 and not unit.gathered:  # It is copied straight into place.
            self.parameters += self.c * unit.parameters
            unit.gathered = True
        elif not unit.gathered and not unit.arriving:
            unit.arriving = self._take(self.c * unit.parameters)

    def gather(self, units: Sequence[Weights], then: Sequence[Weights]) -> None:
        for unit in units:
            self._prefetch(unit)
            if not unit.gathered:
                self.parameters += self.c * unit.parameters
                self.mark()
                self._give([unit.arriving])
                unit.arriving, unit.gathered = 0.0, True
        for unit in then:
            self._prefetch(unit)

    def release(self, units: Sequence[Weights]) -> None:
        for unit in units if self.zero == 3 else ():
            if unit.gathered and unit.fetched:
                self.parameters -= self.c * unit.parameters
                unit.gathered = False

    def unaccumulated(self, units: Sequence[Weights]) -> float:
        return self.r * sum(unit.parameters for unit in units if unit.trains and not unit.accumulated)

    def accumulate(self, units: Sequence[Weights]) -> None:
        for unit in units:
            self.gradients += self.r * unit.parameters * (unit.trains and not unit.accumulated)
            unit.accumulated = True

    def finished(self, units: Sequence[Weights]) -> None:
        """One microbatch's gradients of a segment are all in the accumulators."""
        due = []
        for unit in units:
            unit.left -= 1
            if not (unit.left % unit.uses if self.zero >= 2 and unit.fetched else unit.left):
                due.append(unit)
        if self.zero < 3 and not self._reducing:
            self.forget_buffers()
        if due:
            self.settle()
            self._reducing = True
        for unit in due:
            if not unit.left and unit.gathered and (unit.fetched or unit.cast):
                self.parameters -= self.c * unit.parameters
                unit.gathered = False
            if unit.shards > 1 and unit.trains:
                self._reduce(unit)
            elif unit.fetched and unit.trains:
                self.accumulate([unit])
                self._leave(unit)

    def _reduce(self, unit: Weights) -> None:
        self.accumulate([unit])
        self._sending.append(self._take(self.r * unit.parameters))
        self.mark()
        self.gradients += self.r * (unit.shard - unit.parameters)
        spares = min(unit.shards - 2, _SPARES) * self._pools
        self._sending += [self._take(self.r * unit.shard * (unit.shards - 2) / spares) for _ in range(spares)]
        self._leave(unit)

    def _leave(self, unit: Weights) -> None:
        """Its reduced gradient is added to an earlier one, which may first come back from the host."""
        earlier = self.r * unit.shard * unit.reduced
        self.gradients += earlier * self.on_host
        self._addends += earlier
        self._departing += self.r * unit.shard * self.on_host
        unit.accumulated, unit.reduced = False, True

    def settle(self) -> None:
        self._give(self._sending)
        self.gradients -= self._addends + self._departed
        self._departed, self._departing = self._departing, 0.0
        self._sending, self._addends = [], 0.0
