"""Cuts a model into stages, and finds the table that runs them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.partition import balance
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Placement, Table
from torch_5d.plan import Plan

_LEAST = 0.01  # of a block: what any stage costs, so that an empty one still takes time


@dataclass(frozen=True)
class StagePlan:
    plan: Plan  # with `chunks` and `stage_layers` filled in
    placement: Placement
    edges: tuple[int, ...]  # stage i has the blocks from edges[i] to edges[i + 1]
    costs: Costs
    own: Table | None  # the user's

    def blocks(self, stage: int) -> range:
        return range(self.edges[stage], self.edges[stage + 1])

    def segments(self, stage: int) -> range:
        blocks = self.blocks(stage)
        return range(blocks.start + (stage > 0), blocks.stop + 1 + (stage == len(self.placement) - 1))

    def holders(self) -> dict[int, tuple[int, ...]]:
        """The pipeline ranks of each segment, its owner first."""
        return {s: ranks for stage, ranks in enumerate(self.placement) for s in self.segments(stage)}

    def table(self, microbatches: int) -> Table:
        plan, ranks = self.plan, 1 + max(map(max, self.placement))
        assert plan.schedule is not None
        return self.own or registry.build(
            plan.schedule,
            ranks,
            microbatches,
            plan.chunks,
            costs=self.costs,
            memory=plan.schedule_memory,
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
    unit = sum(costs[i + 1] for i in range(blocks)) / blocks or 1.0
    entry, *body, head = (costs[segment] / unit for segment in range(blocks + 2))
    balanced = balance(body, entry, head, placement)
    layers = plan.stage_layers or balanced
    if len(layers) != len(placement) or sum(layers) != blocks:
        raise PlanError(
            f"stage_layers={list(layers)} has {sum(layers)} blocks in {len(layers)} stages, but the model "
            f"has {blocks} and the schedule {len(placement)}. {balanced} would work."
        )
    edges = tuple(accumulate(layers, initial=0))
    work = [_LEAST + sum(body[edges[i] : edges[i + 1]]) + entry * (i == 0) for i in range(len(layers))]
    # The fused loss makes all three of the head's matmuls in the last stage's I.
    inputs = (*work[:-1], work[-1] + 3 * head)
    plan = dataclasses.replace(
        plan,
        stage_layers=layers,
        chunks=sum(0 in holders for holders in placement),
        microbatches=own.microbatches if own else plan.microbatches or (4 * ranks if ranks > 1 else 1),
    )
    stages = StagePlan(plan, placement, edges, Costs(tuple(work), inputs, tuple(work)), own)
    stages.table(plan.microbatches or 1)
    return stages
