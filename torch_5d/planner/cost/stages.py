"""The stages that `parallelize` would cut, and their schedule for a number of microbatches."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.expert_cost import expert_overhead, rates_of
from torch_5d.pipeline.partition import balance
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.schedules.entry import ScheduleSizes
from torch_5d.pipeline.table import Cell, Placement, Table
from torch_5d.planner.cost.segments import ENTRY, HEAD, Kind
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.shape import ceil_div

_LEAST = 0.01  # of a block: what `parallelize` charges any stage when it orders a table


_Weights = tuple[tuple[float, ...], float]  # of each block, and of the head


class PlannedStages:
    def __init__(
        self, work: Workload, schedule: str, placement: Placement, layers: Sequence[int], weights: _Weights
    ) -> None:
        self.work, self.schedule, self.placement, self.layers = work, schedule, placement, tuple(layers)
        self.ranks = 1 + max(map(max, placement))
        self.chunks = sum(0 in holders for holders in placement)
        spans, (body, head) = list(pairwise(accumulate(layers, initial=0))), weights
        self.kinds: list[list[Kind]] = [list(work.shape.blocks[a:b]) for a, b in spans]
        self.kinds[0].insert(0, ENTRY)
        self.kinds[-1].append(HEAD)
        load = tuple(_LEAST + sum(body[a:b]) for a, b in spans)
        self._entry = registry.SCHEDULES[schedule]
        ordered_by_cost = self._entry.ordered_by_cost
        self._costs = Costs(load, (*load[:-1], load[-1] + 3 * head), load) if ordered_by_cost else Costs()
        self._rows: dict[int, Sequence[Sequence[Cell]]] = {}

    def of_rank(self, rank: int) -> list[int]:
        return [stage for stage, holders in enumerate(self.placement) if rank in holders]

    def round(self, microbatches: int) -> int:
        """The microbatches after which the schedule repeats itself: all of them, if it does not."""
        if not self._entry.periodic:
            return microbatches
        depth = self.work.schedule_depth or self.ranks
        return ceil_div(microbatches, max(microbatches // depth, 1)) if self._entry.takes_depth else depth

    def table(self, microbatches: int) -> Table:
        memory, depth = self.work.schedule_memory, self.work.schedule_depth
        sizes = self.ranks, microbatches, self.chunks
        return registry.build(self.schedule, *sizes, costs=self._costs, memory=memory, depth=depth)

    def rows(self, microbatches: int) -> Sequence[Sequence[Cell]]:
        """Each rank's actions in a step that is long enough to hold the most, without a table's checks."""
        count = min(microbatches, 3 * self.round(microbatches))
        if count not in self._rows:
            if self._entry.rows is None:
                rows = self.table(count).rows
            else:
                depth = self.work.schedule_depth or self.ranks
                rows = self._entry.rows(ScheduleSizes(self.ranks, count, self.chunks, depth, self._costs))
            self._rows[count] = rows
        return self._rows[count]


class Cutter:
    """Remembers its cuts, which schedules with the same placement share."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self._layers: dict[tuple[Placement, float], Sequence[int]] = {}
        self._stages: dict[tuple[str, int, int, float], PlannedStages] = {}

    def __call__(self, layout: Layout) -> PlannedStages:
        experts = self.work.shape.experts
        held = experts.total * layout.tp / (layout.ep * layout.expert_tp) if experts else 0.0
        if (key := (layout.schedule, layout.pp, layout.chunks, held)) not in self._stages:
            placement, weights = registry.layout(*key[:3]), _weights(self.work, held)
            if (placement, held) not in self._layers:
                self._layers[placement, held] = self._cut(placement, weights)
            layers = self._layers[placement, held]
            self._stages[key] = PlannedStages(self.work, layout.schedule, placement, layers, weights)
        return self._stages[key]

    def _cut(self, placement: Placement, weights: _Weights) -> Sequence[int]:
        layers, blocks = self.work.stage_layers, len(self.work.shape.blocks)
        if layers is None:
            body, head = weights
            return balance(body, 0.0, head, placement)
        if len(layers) != len(placement) or sum(layers) != blocks:
            raise PlanError(
                f"stage_layers has {sum(layers)} blocks in {len(layers)} stages, but the model has {blocks} "
                f"and the schedule {len(placement)}."
            )
        return layers


def _weights(work: Workload, held: float) -> _Weights:
    """What a token costs in each block and in the head, as multiples of the average block's cost."""
    shape, overhead = work.shape, 0.0
    if experts := shape.experts:
        rates = rates_of(work.hardware.backend == "gloo", work.widths[1])
        overhead = expert_overhead(rates, shape.hidden, experts.width, experts.chosen, held)
    active = {kind: shape.active_parameters(kind) + kind.sparse * overhead for kind in shape.kinds}
    unit = sum(active[kind] for kind in shape.blocks) / len(shape.blocks)
    head = shape.vocabulary * shape.hidden + shape.norm_parameters
    return tuple(active[kind] / unit for kind in shape.blocks), head / unit
