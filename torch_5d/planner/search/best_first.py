"""Best-first search: fit in memory, reach the global batch, and then go fastest.

A layout is chosen in three turns: its mesh and microbatch, its ZeRO stage, and its schedule. Each turn
sharpens a low estimate of its step, and only what is still ahead after the last is walked and simulated.
Effort is counted in simulated actions and not in seconds, so a search always gives the same answer.
"""

import dataclasses
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.table import MAX_FORWARDS
from torch_5d.planner.cost.estimate import Estimate, Estimator
from torch_5d.planner.cost.memory_simulator import GIB
from torch_5d.planner.cost.timing import simulated_counts
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.search.lower_bounds import LowerBounds
from torch_5d.planner.search.pins import MAX_GPUS, Pins
from torch_5d.planner.search.space import Space

EFFORT = 100_000
_FEWEST = 4  # simulations, whatever the effort
_SPARE = 1  # simulations of a mesh that cannot win, beyond those that are listed
_CLOSEST = 12  # layouts that are walked to find the one that is least over
_MESH, _ZERO, _SCHEDULE = range(3)


class Search:
    def __init__(self, work: Workload, pins: Pins) -> None:
        self.work, self.space, self.estimator = work, Space(work, pins), Estimator(work)
        self.bounds, self.limit = LowerBounds(self.estimator.catalogue), self.estimator.limit

    def batches(self) -> Iterator[Layout]:
        return (layout for mesh in self.space.meshes for layout in self.space.batches(mesh))

    def scheduled(self, layout: Layout) -> Iterator[tuple[float, Layout]]:
        """With each schedule, and the least memory that it could need."""
        state = self.bounds.state(layout)
        for schedule, chunks in self.space.schedules(layout.pp):
            if layout.pp * chunks * layout.microbatches <= MAX_FORWARDS:
                whole = layout._replace(schedule=schedule, chunks=chunks)
                yield self.bounds.memory(whole, state), whole

    def _refined(self, turn: int, layout: Layout, limit: float) -> Iterator[tuple[float, Layout]]:
        if turn == _MESH:
            for zero in self.space.zeros(layout):
                sharded = layout._replace(zero=zero)
                if self.bounds.memory(sharded, self.bounds.state(sharded)) <= limit:
                    yield self.bounds.unscheduled_seconds(sharded), sharded
            return
        priced = {}
        for least, whole in self.scheduled(layout):
            if least <= limit:
                key = whole.schedule if layout.ep > 1 or self.work.shape.tied else ""
                if key not in priced:
                    priced[key] = self.bounds.priced(whole)
                yield self.bounds.seconds(whole, priced[key]), whole

    def best(self, top: int, effort: int = EFFORT) -> list[Estimate]:
        """The fastest layouts that leave room for fragmentation, or if there is none, that fit at all."""
        limits = dict.fromkeys((self.work.hardware.safe_gib * GIB, self.limit))
        return next(filter(None, (self._fastest(top, effort, limit) for limit in limits)), [])

    def _fastest(self, top: int, effort: int, limit: float) -> list[Estimate]:
        """One for each mesh, unless there are too few meshes."""
        heap = [(self.bounds.unsharded_seconds(layout), _MESH, layout) for layout in self.batches()]
        heapq.heapify(heap)
        each, tried = -(-top // len(self.space.meshes)), Counter[tuple[int, ...]]()
        found: dict[tuple[int, ...], list[Estimate]] = defaultdict(list)
        ranked: list[Estimate] = []
        left = effort
        while heap and not (ranked and left < -effort and tried.total() >= _FEWEST):
            seconds, turn, layout = heapq.heappop(heap)
            tired = left < 0 and tried.total() >= _FEWEST
            if len(ranked) >= top and (seconds >= ranked[top - 1].step_seconds or tired):
                break
            same = found[mesh := layout[:5]]
            may_win = not ranked or (seconds < ranked[0].step_seconds and not tired)
            spent = tried[mesh] >= each + _SPARE * (not tired) and not may_win
            if spent or (len(same) == each and seconds >= same[-1].step_seconds):
                continue
            if turn < _SCHEDULE:
                for sharper, child in self._refined(turn, layout, limit):
                    heapq.heappush(heap, (sharper, turn + 1, child))
                continue
            worst = self.estimator.memory(layout, limit)
            left -= 4 * len(self.work.shape.blocks) + layout.pp**2
            if sum(worst[1]) <= limit:
                left, tried[mesh] = left - self._actions(layout), tried[mesh] + 1
                same[:] = sorted([*same, self.estimator.estimate(layout, worst)], key=_order)[:each]
                ranked = sorted((one for listed in found.values() for one in listed), key=_order)
        return ranked[:top]

    def _actions(self, layout: Layout) -> int:
        stages = self.estimator.cut(layout)
        return 2 * len(stages.placement) * sum(simulated_counts(stages, layout.microbatches))

    def leanest(self) -> Layout:
        """The layout that needs the least memory."""
        smallest: dict[tuple[int, ...], Layout] = {}
        for layout in self.batches():
            if layout.micro_batch == smallest.setdefault(layout[:5], layout).micro_batch:
                smallest[layout[:5]] = layout  # The last recomputes the most.
        sharded = (x._replace(zero=zero) for x in smallest.values() for zero in self.space.zeros(x)[-2:])
        lean = heapq.nsmallest(_CLOSEST, (pair for layout in sharded for pair in self.scheduled(layout)))
        if not lean:
            raise PlanError(
                f"Every layout has more than {MAX_FORWARDS:,} stages x microbatches in a step. "
                "Use a smaller global batch, or larger microbatches."
            )
        best, least = lean[0][1], math.inf
        for bound, layout in lean:
            if bound < least and (size := sum(self.estimator.memory(layout, least)[1])) < least:
                best, least = layout, size
        return best


def _order(estimate: Estimate) -> tuple[float, float]:
    return float(f"{estimate.step_seconds:.9g}"), estimate.memory_gib


def enough_gpus(work: Workload, pins: Pins) -> int | None:
    """A larger count on which a layout fits, with every pin but dp: the first among doublings of it."""
    pins, gpus, hardware = dataclasses.replace(pins, dp=None), work.gpus, work.hardware
    state = work.shape.parameters * (3 * work.widths[0] + work.widths[2])
    while (gpus := 2 * gpus) <= MAX_GPUS:
        if state / gpus > hardware.usable_gib * 2**30:
            continue
        try:
            search = Search(dataclasses.replace(work, gpus=gpus), pins)
            if sum(search.estimator.memory(search.leanest(), search.limit)[1]) <= search.limit:
                return gpus
        except PlanError:
            return None
    return None
