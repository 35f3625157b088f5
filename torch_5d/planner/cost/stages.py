"""The stages that `parallelize` would cut, and their schedule for a number of microbatches."""

from collections.abc import Sequence
from itertools import accumulate

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.expert_cost import expert_overhead, rates_of
from torch_5d.pipeline.offload import OffloadOrder, schedule_memory, window
from torch_5d.pipeline.partition import Partition, partition
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.schedules.entry import ScheduleSizes
from torch_5d.pipeline.table import Cell, Table, parts
from torch_5d.planner.cost.segments import ENTRY, HEAD, Kind
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.shape import ceil_div


class PlannedStages(Partition):
    def __init__(self, work: Workload, schedule: str, cut: Partition, memory: float | None) -> None:
        self.work, self.schedule, self._entry = work, schedule, registry.SCHEDULES[schedule]
        super().__init__(cut.placement, cut.layers, cut.costs if self._entry.ordered_by_cost else Costs())
        self.memory = memory  # the activations that a rank may hold
        self.kinds: list[list[Kind]] = [
            [work.shape.blocks[i] for i in cut.blocks(stage)] for stage in range(len(cut.layers))
        ]
        self.kinds[0].insert(0, ENTRY)
        self.kinds[-1].append(HEAD)
        self._rows: dict[int, Sequence[Sequence[Cell]]] = {}

    def round(self, microbatches: int) -> int:
        """The microbatches after which the schedule repeats itself: all of them, if it does not."""
        if not self._entry.periodic:
            return microbatches
        depth = self.work.schedule_depth or self.ranks
        return ceil_div(microbatches, max(microbatches // depth, 1)) if self._entry.takes_depth else depth

    def table(self, microbatches: int) -> Table:
        memory, depth = self.memory, self.work.schedule_depth
        sizes = self.ranks, microbatches, self.chunks
        return registry.build(self.schedule, *sizes, costs=self.costs, memory=memory, depth=depth)

    def rows(self, microbatches: int) -> Sequence[Sequence[Cell]]:
        """Each rank's actions in a step that is long enough to hold the most, without a table's checks."""
        count = min(microbatches, 3 * self.round(microbatches))
        if count not in self._rows:
            if self._entry.rows is None:
                rows = self.table(count).rows
            else:
                depth = self.work.schedule_depth or self.ranks
                rows = self._entry.rows(ScheduleSizes(self.ranks, count, self.chunks, depth, self.costs))
            self._rows[count] = rows
        return self._rows[count]

    def offload_order(self, rank: int, microbatches: int) -> OffloadOrder:
        """For the actions of `rows`. Segments are numbered from the embedding's 0."""
        actions = [action for cell in self.rows(microbatches)[rank] for action in parts(cell)]
        edges = [0, *accumulate(map(len, self.kinds))]
        ahead = window(self.ranks, max(self.layers))
        return OffloadOrder(actions, lambda stage: range(edges[stage], edges[stage + 1]), ahead)


class Cutter:
    """Remembers the stages of each layout."""

    def __init__(self, work: Workload) -> None:
        self.work = work
        self._stages: dict[tuple[str, int, int, float, float | None], PlannedStages] = {}

    def __call__(self, layout: Layout) -> PlannedStages:
        experts = self.work.shape.experts
        held = experts.total * layout.tp / (layout.ep * layout.expert_tp) if experts else 0.0
        memory = self.work.schedule_memory
        if layout.offload_activations:
            memory = schedule_memory(layout.schedule, layout.pp, memory)
        if (key := (layout.schedule, layout.pp, layout.chunks, held, memory)) not in self._stages:
            cut = partition(_costs(self.work, held), registry.layout(*key[:3]), self.work.stage_layers)
            self._stages[key] = PlannedStages(self.work, layout.schedule, cut, memory)
        return self._stages[key]


def _costs(work: Workload, held: float) -> tuple[float, ...]:
    """A token's multiplications in the embedding, each block and the head."""
    shape, overhead = work.shape, 0.0
    if experts := shape.experts:
        rates = rates_of(work.hardware.backend == "gloo", work.widths[1])
        overhead = expert_overhead(rates, shape.hidden, experts.width, experts.chosen, held)
    active = {kind: shape.active_parameters(kind) + kind.sparse * overhead for kind in shape.kinds}
    head = shape.vocabulary * shape.hidden + shape.norm_parameters
    head += shape.predictions * (head + shape.active_parameters(shape.predictor) + shape.joining_parameters)
    seeing = (work.image_share or 0) * shape.tower.multiplications / (1 if shape.tower.trains else 3)
    return seeing, *(active[kind] for kind in shape.blocks), head
