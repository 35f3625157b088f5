"""A rank's peak memory, from a walk through its row of the schedule that does what the stages do."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest
from typing import NamedTuple

from torch_5d.pipeline.offload import Pass
from torch_5d.pipeline.rank_program import SENDS_IN_FLIGHT
from torch_5d.pipeline.table import Action, Cell, parts
from torch_5d.planner.cost import sizes
from torch_5d.planner.cost.memory_simulator import Memory, MemorySimulator, Weights
from torch_5d.planner.cost.segments import ENTRY, HEAD, Kind, Segments
from torch_5d.planner.cost.stages import PlannedStages
from torch_5d.planner.cost.stashes import StashTracker
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.shape import Block

_ALL_RANKS = 8  # up to which every rank is walked


class RankPeak(NamedTuple):
    rank: int  # of the pipeline
    items: Memory
    host: float  # the bytes that it offloads


def worst(
    work: Workload, layout: Layout, segments: Segments, stages: PlannedStages, limit: float = math.inf
) -> RankPeak:
    """The pipeline rank that needs most, or the first that is found to need more than `limit`."""
    alike: dict[object, list[int]] = {}
    for rank in range(layout.pp):
        key = tuple(tuple(stages.kinds[stage]) for stage in stages.of_rank(rank))
        alike.setdefault(key if layout.pp > _ALL_RANKS else rank, []).append(rank)
    ranks = {rank for same in alike.values() for rank in (same[0], same[-1])}
    ranks |= {layout.pp // 2 - 1, layout.pp // 2} if layout.traits.mirrored else set()
    found = []
    for rank in sorted(ranks, key=lambda rank: min(rank, layout.pp - 1 - rank)):
        found.append(of_rank(work, layout, segments, stages, rank))
        if sum(found[-1].items) > limit:
            break
    return max(found, key=lambda peak: sum(peak.items))._replace(host=max(peak.host for peak in found))


def of_rank(work: Workload, layout: Layout, segments: Segments, stages: PlannedStages, rank: int) -> RankPeak:
    walk = _Walk(work, layout, segments, stages, rank)
    walk.through(stages.rows(layout.microbatches)[rank])
    return RankPeak(rank, walk.simulator.peak, walk.simulator.host + walk.stashes.most)


class _Held(NamedTuple):
    """A segment of a stage on this rank."""

    kind: Kind
    size: sizes.SegmentSizes
    weights: list[Weights]
    segment: int


class _Walk:
    def __init__(
        self, work: Workload, layout: Layout, segments: Segments, stages: PlannedStages, rank: int
    ) -> None:
        (_, c, r), shape, part = work.widths, work.shape, layout.slice
        self.layout, self.edge, self.simulator = (
            layout,
            sizes.boundary(work, part),
            MemorySimulator(work, layout),
        )
        self.rotary = 0 if shape.positions else 2 * part.tokens(work)[0] * c * shape.rotary_size
        self.lags, self.last_stage, self.sends = part.dispatch.ranks > 1, len(stages.placement) - 1, 0
        self.stages: dict[int, list[_Held]] = {stage: [] for stage in stages.of_rank(rank)}
        order = stages.offload_order(rank, layout.microbatches) if layout.offload_activations else None
        self.stashes = StashTracker(self.simulator, order)
        self.returned = self.spread = 0.0  # the buffers of the sums with which a call ends
        for stage, held in self.stages.items():
            holders = stages.placement[stage]
            for place, kind in enumerate(stages.kinds[stage], sum(map(len, stages.kinds[:stage]))):
                segment, weights = segments[kind], []
                for index, unit in enumerate(segment.units):
                    tied = shape.tied and not layout.joins_ends and index == 0 and not isinstance(kind, Block)
                    owned = holders[0] == rank and not (tied and kind == HEAD)
                    weights.append(self.simulator.add(unit, owned, isinstance(kind, Block)))
                    self.returned += r * unit.shard * (owned and unit.trains and (tied or len(holders) > 1))
                embeds = kind == HEAD and shape.predictions > 0 and not shape.tied
                if segment.borrows or (embeds and layout.joins_ends):
                    weights.insert(0, self.stages[0][0].weights[0])
                    weights[0].uses = 2
                elif embeds:
                    weights.append(self.simulator.add(segments[ENTRY].units[0], False, False))
                self.spread += r * segment.sizes.spread / layout.copies(expert=False)[0].ranks
                held.append(_Held(kind, segment.sizes, weights, place))

    def through(self, row: Sequence[Cell]) -> None:
        simulator, actions = self.simulator, [action for cell in row for action in parts(cell)]
        for stage, count in Counter(action.stage for action in actions if action.kind == "F").items():
            for weights in (weights for held in self.stages[stage] for weights in held.weights):
                weights.left += count
        self._sent(False)
        for cell in row:
            # The parts of a pair take turns where tokens travel, so one frees blocks as the other adds them.
            for _ in (zip_longest if self.lags else chain)(*map(self._action, parts(cell))):
                pass
        simulator.settle()
        simulator.forget_buffers()
        simulator.messages = max(self.returned, self.spread)
        simulator.mark()

    def _action(self, action: Action) -> Iterator[None]:
        """Pauses after each segment."""
        if action.kind == "F":
            yield from self._forward(action.stage, action.microbatch)
        elif action.kind == "W":
            for held in reversed(self.stages[action.stage]):
                self.stashes.begin(Pass("W", held.segment, action.microbatch))
                self._weigh(held, held.size.deferred)
                self.simulator.finished(held.weights)
        else:
            yield from self._backward(action.stage, action.microbatch, split=action.kind == "I")

    def _sent(self, more: bool) -> None:
        """A result is kept until a few more have been sent, and one receive is posted ahead."""
        self.sends = min(self.sends + more, SENDS_IN_FLIGHT - 1)
        self.simulator.messages = self.edge * (self.sends + 1) * (self.layout.pp > 1)

    def _handed_on(self, stage: int) -> float:
        """What a stage holds for a microbatch besides its segments' own: rotary tables, and its result."""
        return self.rotary + self.edge * (stage != self.last_stage and self.layout.recompute == "none")

    def _forward(self, stage: int, microbatch: int) -> Iterator[None]:
        segments, simulator = self.stages[stage], self.simulator
        simulator.activations += self._handed_on(stage)
        for index, (kind, size, weights, segment) in enumerate(segments, start=1):
            self.stashes.begin(now := Pass("F", segment, microbatch))
            if kind != HEAD:
                simulator.gather(weights, then=segments[index].weights if index < len(segments) else ())
                simulator.mark(size.forward)
                simulator.release(weights)
            simulator.activations += size.held
            self.stashes.leave(now, size.held, size.gathered[0])
            yield
        self._sent(stage != self.last_stage and self.layout.recompute != "none")

    def _backward(self, stage: int, microbatch: int, split: bool) -> Iterator[None]:
        segments, simulator, behind = self.stages[stage], self.simulator, None
        incoming, lags = self.edge * (stage != self.last_stage), self.lags and not split
        simulator.activations += incoming
        for index, held in reversed(list(enumerate(segments))):
            then = segments[index - 1].weights if index and segments[index - 1].kind != ENTRY else ()
            self.stashes.begin(now := Pass("B", held.segment, microbatch))
            simulator.gather(() if held.kind == ENTRY else held.weights, then)
            simulator.activations -= held.size.held
            if behind and isinstance(held.kind, Block):
                self._catch_up(behind, beside=held.size.graph)
            self._run(held, split, lags)
            simulator.release(held.weights)
            self.stashes.leave(now, held.size.deferred * split, held.size.gathered[1])
            if behind:
                if held.kind == ENTRY:
                    self._catch_up(behind)
                simulator.finished(behind.weights)
            behind = held if lags else None
            if not split and not lags:
                simulator.finished(held.weights)
            yield
        if behind:
            self._catch_up(behind)
            simulator.finished(behind.weights)
        simulator.activations -= incoming + self._handed_on(stage)
        self._sent(stage > 0)

    def _run(self, held: _Held, split: bool, lags: bool) -> None:
        """A segment's backward pass. If it `lags`, only its experts' weight gradients are made at once."""
        (kind, size, weights, _), simulator = held, self.simulator
        if not isinstance(kind, Block):
            fresh = simulator.unaccumulated(weights)
            simulator.mark(size.running, fresh * (1 - size.late), logits=size.logits)
            simulator.accumulate(weights)
            simulator.mark(size.forward)
            simulator.activations += size.deferred * split
        elif split or lags:
            simulator.mark(size.running)
            simulator.activations += size.deferred
            if lags and kind.sparse:
                self._weigh(
                    held._replace(weights=weights[-1:]),
                    size.by_experts,
                    size.returning + size.by_experts - size.deferred,
                )
        else:
            fresh = simulator.unaccumulated(weights)
            for running, share in size.moments:
                simulator.mark(running, fresh * share)
            simulator.accumulate(weights)

    def _catch_up(self, held: _Held, beside: float = 0.0) -> None:
        if not isinstance(held.kind, Block):
            return
        size = held.size._replace(product=held.size.product * (not held.size.expert))
        self._weigh(held._replace(size=size), size.deferred - size.by_experts, beside)

    def _weigh(self, held: _Held, operands: float, beside: float = 0.0) -> None:
        """A block's deferred weight gradients, the smaller first. The operands of each go as it is made."""
        if isinstance(held.kind, Block):
            simulator, product = self.simulator, held.size.product
            simulator.mark(
                beside + product / (1 + held.kind.sparse), simulator.unaccumulated(held.weights) / 3
            )
            simulator.accumulate(held.weights)
            simulator.mark(beside + product - operands / 2)
        self.simulator.activations -= operands
