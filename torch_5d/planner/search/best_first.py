"""Best-first search: fit in memory, reach the global batch, and then go fastest.

A layout is chosen in three turns: its mesh and microbatch, its ZeRO stage, and its schedule. Each turn
sharpens a low estimate of its step, and only what is still ahead after the last is walked and simulated.
Offloading is never faster, so a layout gets more of it only once it is found not to fit.
Effort is counted in simulated actions and not in seconds, so a search always gives the same answer.
"""

import dataclasses
import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.table import MAX_FORWARDS
from torch_5d.planner.cost.estimate import Estimate, Estimator
from torch_5d.planner.cost.memory_simulator import GIB
from torch_5d.planner.cost.timing import simulated_counts
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.search.lower_bounds import LowerBounds, State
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
        self._states: dict[Layout, State | None] = {}

    def batches(self) -> Iterator[Layout]:
        return (layout for mesh in self.space.meshes for layout in self.space.batches(mesh))

    def scheduled(self, layout: Layout) -> Iterator[Layout]:
        for schedule, chunks in self.space.schedules(layout.pp):
            if layout.pp * chunks * layout.microbatches <= MAX_FORWARDS:
                yield layout._replace(schedule=schedule, chunks=chunks)

    def _may_fit(self, layouts: Sequence[Layout], limit: float) -> Layout | None:
        """The first that no bound rules out."""
        for layout in layouts:
            if (key := layout._replace(schedule="", chunks=0)) not in self._states:
                roomy = self.bounds.host(layout) <= self.work.hardware.host_gib * GIB
                self._states[key] = self.bounds.state(layout) if roomy else None
            if (state := self._states[key]) and self.bounds.memory(layout, state) <= limit:
                return layout
        return None

    def _onwards(self, layout: Layout) -> list[Layout]:
        """It, and then with more on the host."""
        offloads = self.space.offloads(layout)
        return offloads[offloads.index(layout) :]

    def _refined(self, turn: int, layout: Layout, limit: float) -> Iterator[tuple[float, Layout]]:
        if turn == _MESH:
            for zero in self.space.zeros(layout):
                if sharded := self._may_fit(self.space.offloads(layout._replace(zero=zero)), limit):
                    yield self.bounds.unscheduled_seconds(sharded), sharded
            return
        priced = {}
        for one in self.scheduled(layout):
            if whole := self._may_fit(self._onwards(one), limit):
                offloads = whole.offload_activations, whole.offload_weights
                key = (
                    whole.schedule if layout.ep > 1 or self.work.shape.tied or any(offloads) else "",
                    offloads,
                )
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
            if self.estimator.fits(worst, limit):
                left, tried[mesh] = left - self._actions(layout), tried[mesh] + 1
                same[:] = sorted([*same, self.estimator.estimate(layout, worst)], key=_order)[:each]
                ranked = sorted((one for listed in found.values() for one in listed), key=_order)
            elif more := self._may_fit(self._onwards(layout)[1:], limit):
                heapq.heappush(heap, (self.bounds.seconds(more, self.bounds.priced(more)), turn, more))
        return ranked[:top]

    def _actions(self, layout: Layout) -> int:
        stages = self.estimator.cut(layout)
        return 2 * len(stages.placement) * sum(simulated_counts(stages, layout.microbatches))

    def leanest(self) -> Layout:
        """The layout that needs the least of a GPU, among those whose host has room if there are any."""
        smallest: dict[tuple[int, ...], Layout] = {}
        for layout in self.batches():
            if layout.micro_batch == smallest.setdefault(layout[:5], layout).micro_batch:
                smallest[layout[:5]] = layout  # The last recomputes the most.
        sharded = (x._replace(zero=zero) for x in smallest.values() for zero in self.space.zeros(x)[-2:])
        by_offload = defaultdict[tuple[bool, bool], list[tuple[float, Layout]]](list)
        for first, *others in map(self.space.offloads, sharded):
            for one in (first, *(x for x in others if self._may_fit([x], math.inf))):
                state, same = self.bounds.state(one), by_offload[one.offload_activations, one.offload_weights]
                same += [(self.bounds.memory(whole, state), whole) for whole in self.scheduled(one)]
        lean = sorted(pair for same in by_offload.values() for pair in heapq.nsmallest(_CLOSEST, same))
        if not lean:
            raise PlanError(
                f"Every layout has more than {MAX_FORWARDS:,} stages x microbatches in a step. "
                "Use a smaller global batch, or larger microbatches."
            )
        best, least = lean[0][1], (True, math.inf)
        for bound, layout in lean:
            if (False, bound) < least:
                peak = self.estimator.memory(layout, math.inf if least[0] else least[1])
                if (need := (not self.estimator.has_host_room(peak), sum(peak.items))) < least:
                    best, least = layout, need
        return best

    def can_fit(self) -> bool:
        return self.estimator.fits(self.estimator.memory(self.leanest(), self.limit), self.limit)


def _order(estimate: Estimate) -> tuple[float, float]:
    return float(f"{estimate.step_seconds:.9g}"), estimate.memory_gib


def enough_gpus(work: Workload, pins: Pins) -> int | None:
    """A larger count on which a layout fits, with every pin but dp: the first among doublings of it."""
    pins, gpus, hardware = dataclasses.replace(pins, dp=None), work.gpus, work.hardware
    state = work.shape.trained_parameters * (3 * work.widths[0] + work.widths[2])
    while (gpus := 2 * gpus) <= MAX_GPUS:
        if state / gpus > (hardware.usable_gib + hardware.host_gib / hardware.gpus_per_node) * GIB:
            continue
        try:
            if Search(dataclasses.replace(work, gpus=gpus), pins).can_fit():
                return gpus
        except PlanError:
            return None
    return None
