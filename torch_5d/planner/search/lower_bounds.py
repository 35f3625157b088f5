"""Closed forms that err low, by which a search orders layouts before it walks and simulates the first."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.schedules.entry import PassTimes
from torch_5d.planner.cost import timing
from torch_5d.planner.cost.compute import Passes, added
from torch_5d.planner.cost.segments import ENTRY, HEAD, Catalogue, Kind, units_of
from torch_5d.planner.layout import RESIDENT, Layout, Slice
from torch_5d.planner.search.space import SEARCHED
from torch_5d.planner.shape import Block

_UNEVEN = 0.8  # The rank that holds the most microbatches may have fewer blocks than the average.


class StageLoad(NamedTuple):
    """Seconds for a microbatch in the average block and at both ends, and a rank's for each step."""

    block: Passes
    first: float
    last: float
    once: float = 0.0


class State(NamedTuple):
    """The average rank's bytes."""

    weights: float
    gradients: float  # while they accumulate
    reduced: float  # and once they are shards
    optimizer: float


@cache
def _in_flight(schedule: str, p: int, v: int) -> tuple[float, float]:
    """With no schedule, the fewest of any that a search tries. No rank gets by with less than one."""
    if schedule:
        return registry.SCHEDULES[schedule].in_flight(p, v)
    return max(min(registry.SCHEDULES[name].in_flight(p, v)[0] for name in SEARCHED), 1), 0


class LowerBounds:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue, self.work = catalogue, catalogue.work
        self.counts = dict[Kind, int]([(ENTRY, 1), (HEAD, 1), *self.work.shape.kinds.items()])
        self.blocks = len(self.work.shape.blocks)
        self._loads: dict[Slice, StageLoad] = {}

    def state(self, layout: Layout) -> State:
        (w, c, r), zero, sizes = self.work.widths, layout.zero, self.catalogue.sizes(layout.slice)
        weights = gradients = shards = moments = 0.0
        stays = not layout.offload_weights
        for kind, n in self.counts.items():
            for unit in () if kind == HEAD and self.work.shape.tied else units_of(layout, sizes[kind]):
                stored = w if unit.trains else self.work.shape.frozen_bytes
                copy = zero < 3 if unit.shards.ranks > 1 else c != stored
                copy = zero < 3 if layout.offload_weights else copy
                weights += n * (stored * unit.shard * stays + c * unit.parameters * copy)
                shards += n * unit.shard * unit.trains * stays
                moments += n * unit.shard * unit.trains * self.work.moment_bytes(isinstance(kind, Block))
                gradients += n * r * (unit.shard * stays if zero >= 2 else unit.parameters) * unit.trains
        moments *= stays and not self.work.offload_optimizer
        return State(*(x / layout.pp for x in (weights, gradients, r * shards, moments)))

    def memory(self, layout: Layout, state: State) -> float:
        """With no schedule, the least that any could need."""
        sizes, p, m = self.catalogue.sizes(layout.slice), layout.pp, layout.microbatches
        held, waiting = _in_flight(layout.schedule, p, layout.chunks or self.blocks)
        kinds, share = self.work.shape.kinds.items(), (1 if p == 1 else _UNEVEN) / p
        share *= not layout.offload_activations
        activations = share * min(held, m) * sum(n * sizes[kind].held for kind, n in kinds)
        copies = 1 + layout.traits.mirrored
        if m >= 2 * max(held, p) and (layout.schedule or p == 1):
            deferred = share * waiting * sum(n * sizes[kind].deferred for kind, n in kinds)
            changing = copies * state.gradients + max(activations, deferred)
        else:  # In a short step, activations go and gradients are reduced before the last are made.
            changing = max(copies * state.reduced, activations)
        rebuilt = min(sizes[kind].graph - sizes[kind].held for kind, _ in kinds)
        return copies * state.weights + state.optimizer + changing + rebuilt

    def host(self, layout: Layout) -> float:
        """The least that a node's ranks would offload."""
        sizes, work = self.catalogue.sizes(layout.slice), self.work
        saved = sum(n * (sizes[kind].held - sizes[kind].gathered[0]) for kind, n in work.shape.kinds.items())
        spare = 3 * max(size.held for size in sizes.values())  # What is needed soon does not go.
        offloaded = max(saved / layout.pp - spare, 0) * layout.offload_activations
        return offloaded * min(work.gpus, work.hardware.gpus_per_node)

    def unsharded_seconds(self, layout: Layout) -> float:
        """Before the ZeRO stage and the schedule are chosen. A schedule may hide all of dispatch."""
        if (part := layout.slice) not in self._loads:
            costs = self.catalogue.costs(part).items()
            kept = {kind: [x for cause, x in cost.seconds.items() if cause != "ep"] for kind, cost in costs}
            self._loads[part] = self._load({kind: added(passes) for kind, passes in kept.items()})
        return self._unscheduled(layout, self._loads[part])

    def priced(self, layout: Layout) -> StageLoad:
        segments = self.catalogue.segments(layout)
        once = sum(n * (segments[kind].once + segments[kind].update) for kind, n in self.counts.items())
        load = self._load({kind: segment.passes for kind, segment in segments.items()})
        return load._replace(once=once / layout.pp + segments[ENTRY].edge)

    def unscheduled_seconds(self, layout: Layout) -> float:
        return self._unscheduled(
            layout, self.priced(layout._replace(schedule="dualpipe-v", chunks=2, **RESIDENT))
        )

    def _load(self, passes: Mapping[Kind, Passes]) -> StageLoad:
        kinds = self.work.shape.kinds.items()
        block = Passes(*(sum(n * passes[kind][k] for kind, n in kinds) / self.blocks for k in range(3)))
        return StageLoad(block, sum(passes[ENTRY]), sum(passes[HEAD]))

    def _busiest(self, load: StageLoad, ranks: int) -> float:
        """Blocks are whole, and the head takes the place of some on its rank."""
        block, blocks = sum(load.block), self.blocks
        head = load.last / block
        even = (blocks + head) / ranks
        limits = (x + k for x in (even // 1, head + max(even - head, 0) // 1) for k in (0, 1))
        roomy = (
            x for x in limits if x >= head and (ranks - 1) * int(x + 1e-9) + int(x - head + 1e-9) >= blocks
        )
        return block * min(roomy, default=even) + load.first * (ranks == 1)

    def _unscheduled(self, layout: Layout, load: StageLoad) -> float:
        p, block = layout.pp, load.block
        ranks = p if p % 2 else p // 2  # DualPipe's mirror halves the size of a block.
        idle = min(sum(block) / max((self.blocks + 2) // p, 1), block.forward / 2) * self.blocks * (p - 1) / p
        average = (self.blocks * sum(block) + load.last) / p
        m, busiest = layout.microbatches, self._busiest(load, ranks) * ranks / p
        return max(m * average + idle, m * busiest + idle / 2) + load.once

    def seconds(self, layout: Layout, load: StageLoad) -> float:
        p, v, m, block = layout.pp, layout.chunks, layout.microbatches, load.block
        if p == 1:
            return m * self._busiest(load, 1) + load.once
        hop, own = timing.hop(self.work, layout, self.catalogue.links)
        ranks = p // 2 if layout.traits.mirrored else p
        busiest = self._busiest(load, ranks) * ranks / p
        average = (self.blocks * sum(block) + load.last) / p
        bubble = layout.traits.bubble(PassTimes(*block, v, m / p))
        waiting = p - 1 - layout.traits.mirrored  # Fed from both ends, two ranks start at once.
        idle = self.blocks * waiting / p * bubble + (p - 1) * (hop + own)
        if layout.traits.assumes_equal_passes and p > 2:
            idle += max(m - p, 0) * average * (3 * max(block) / sum(block) - 1) / 3
        alone = self.blocks * (block.forward + block.input) + load.last
        return max(m * (average + own * v) + idle, m * busiest + idle / 2, alone) + load.once
