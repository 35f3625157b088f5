"""Cuts a model into stages, and finds the table that runs them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from torch_5d.core.errors import PlanError
from torch_5d.pipeline import offload
from torch_5d.pipeline.partition import Partition, partition
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Action, Table
from torch_5d.plan import Plan


@dataclass(frozen=True, eq=False)
class StagePlan(Partition):
    plan: Plan  # with `chunks` and `stage_layers` filled in
    own: Table | None  # the user's

    def segments(self, stage: int) -> range:
        blocks = self.blocks(stage)
        return range(blocks.start + (stage > 0), blocks.stop + 1 + (stage == len(self.placement) - 1))

    @property
    def offload_window(self) -> int:
        return offload.window(self.ranks, max(self.layers))

    def holders(self) -> dict[int, tuple[int, ...]]:
        """The pipeline ranks of each segment, its owner first."""
        return {s: ranks for stage, ranks in enumerate(self.placement) for s in self.segments(stage)}

    def table(self, microbatches: int) -> Table:
        plan = self.plan
        assert plan.schedule is not None
        if self.own and self.ranks == 1 == microbatches != self.own.microbatches:  # The model is called.
            forward = [Action(stage, "F", 0) for stage in range(len(self.placement))]
            return Table([forward + [action._replace(kind="B") for action in reversed(forward)]])
        return self.own or registry.build(
            plan.schedule,
            self.ranks,
            microbatches,
            plan.chunks,
            costs=self.costs,
            memory=offload.schedule_memory(plan.schedule, self.ranks, plan.schedule_memory)
            if plan.offload_activations
            else plan.schedule_memory,
            depth=plan.schedule_depth,
        )


def _own_table(plan: Plan, ranks: int) -> Table:
    table = Table.from_file(str(plan.schedule))
    if table.ranks != ranks or not table.trains:
        raise PlanError(
            f"{plan.schedule} needs a row of forward and backward passes for each of pp={ranks} ranks."
        )
    if plan.microbatches not in (None, table.microbatches):
        raise PlanError(
            f"{plan.schedule} has {table.microbatches} microbatches, not {plan.microbatches}. "
            "Leave microbatches out of the plan."
        )
    return table


def cut_stages(plan: Plan, ranks: int, costs: Mapping[int, float], blocks: int) -> StagePlan:
    """`costs` are each segment's, for a forward pass."""
    assert plan.schedule is not None
    own = None if plan.schedule in registry.NAMES else _own_table(plan, ranks)
    placement = own.placement if own else registry.layout(plan.schedule, ranks, plan.chunks)
    cut = partition(tuple(costs[segment] for segment in range(blocks + 2)), placement, plan.stage_layers)
    microbatches = own.microbatches if own else plan.microbatches or (4 * ranks if ranks > 1 else 1)
    plan = dataclasses.replace(plan, stage_layers=cut.layers, chunks=cut.chunks, microbatches=microbatches)
    stages = StagePlan(placement, cut.layers, cut.costs, plan, own)
    stages.table(microbatches)
    return stages
