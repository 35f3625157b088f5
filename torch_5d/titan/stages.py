"""From torchtitan's pipeline settings to our table, and to the modules of each stage."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline.partition import spread_evenly
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Cell, Pair, Table
from torch_5d.recipe.settings import SCHEDULES
from torch_5d.titan.settings import Settings

Names = list[list[str]]  # each stage's modules


@dataclass(frozen=True)
class PipelineRequest:
    """What a config of either release says about its pipeline. `keys` is its `parallelism` section."""

    keys: Any
    schedule: str
    microbatches: int
    layers: int
    names: Names | None
    head: str
    overlap: bool = True

    @property
    def ranks(self) -> int:
        return self.keys.pipeline_parallel_degree


def plan(request: PipelineRequest, settings: Settings) -> tuple[Table, Names]:
    keys = request.keys
    # The embedding and the head count as this many blocks each.
    ends = keys.pipeline_parallel_first_stage_less_layers, keys.pipeline_parallel_last_stage_less_layers
    names = _given_names(request, settings)
    count = len(names) if names else None
    if not names and (each := keys.pipeline_parallel_layers_per_stage):
        count = math.ceil((request.layers + sum(ends)) / each)
    table = _table(request, settings, count)
    if count not in (None, table.stages):
        raise PlanError(
            f"The model is cut into {count} stages, and the schedule has {table.stages} on {request.ranks} "
            "ranks. Change the schedule, or the key that cuts the stages."
        )
    if request.layers + sum(ends) < table.stages and not names:
        raise PlanError(f"{request.layers} blocks cannot fill {table.stages} stages. Use fewer stages.")
    names = names or _names(spread_evenly(request.layers, table.stages, *ends), request.head)
    return _paired_as_allowed(table, request.overlap), names


def _names(layers: Sequence[int], head: str) -> Names:
    names = [[f"layers.{i}" for i in range(a, b)] for a, b in pairwise(accumulate(layers, initial=0))]
    names[0].insert(0, "tok_embeddings")
    names[-1] += ["norm", head]
    return names


def _given_names(request: PipelineRequest, settings: Settings) -> Names | None:
    names = request.names
    if counts := settings.stage_layers:
        if sum(counts) != request.layers:
            raise PlanError(
                f"stage_layers={list(counts)} has {sum(counts)} blocks, and the model {request.layers}."
            )
        names = _names(counts, request.head)
    if names is None:
        return None
    # FSDP2 holds the norm and the head as one unit.
    (whole,) = _names([request.layers], request.head)
    if [name for stage in names for name in stage] != whole or not all(names) or "norm" not in names[-1]:
        raise PlanError(
            f"The stages must hold tok_embeddings, layers.0 to layers.{request.layers - 1}, norm and "
            f"{request.head}, once each and in order, with no stage empty and the last two together. "
            f"They hold {names}."
        )
    return names


def _table(request: PipelineRequest, settings: Settings, stages: int | None) -> Table:
    if path := request.keys.pipeline_parallel_schedule_csv:
        return _read(request, os.path.expanduser(path))
    known = {name.lower(): ours for name, ours in SCHEDULES.items()}
    if (given := request.schedule.strip().lower()) not in known:
        raise PlanError(f"There is no schedule {request.schedule!r}. {suggest(given, known)}")
    name, chunks = known[given], settings.chunks
    if stages and not chunks and registry.SCHEDULES[name].any_chunks:
        chunks = math.ceil(stages / request.ranks)
    depth = settings.schedule_depth or (request.microbatches if given == "loopedbfs" else None)
    return registry.build(
        name, request.ranks, request.microbatches, chunks, memory=settings.schedule_memory, depth=depth
    )


def _read(request: PipelineRequest, path: str) -> Table:
    table = Table.from_file(path)
    if (table.ranks, table.microbatches) != (request.ranks, request.microbatches) or not table.trains:
        raise PlanError(
            f"{path} has {table.ranks} rows and {table.microbatches} microbatches. The run needs forward and "
            f"backward passes of {request.microbatches} microbatches on {request.ranks} ranks."
        )
    if len({ranks[0] for ranks in table.placement}) < request.ranks or max(map(len, table.placement)) > 2:
        raise PlanError(f"In {path}, microbatch 0 must pass every rank, and a stage may lie on two at most.")
    return table


def _paired_as_allowed(table: Table, overlap: bool) -> Table:
    """FSDP2 cannot be in a forward and a backward pass of one stage at once."""

    def cells(cell: Cell) -> Sequence[Cell]:
        apart = isinstance(cell, Pair) and (not overlap or cell.forward.stage == cell.backward.stage)
        return tuple(cell) if isinstance(cell, Pair) and apart else (cell,)

    rows = tuple(tuple(part for cell in row for part in cells(cell)) for row in table.rows)
    return table if rows == table.rows else Table(rows, table.placement, table.costs)


def cut(model: nn.Module, names: list[str]) -> nn.Module:
    """A copy of the meta model with only these modules. torchtitan's forwards skip what is None."""
    part = copy.deepcopy(model)
    for name, child in model.named_children():
        if isinstance(child, nn.ModuleDict):
            for key in child:
                if f"{name}.{key}" not in names:
                    del getattr(part, name)[key]
        elif name not in names:
            setattr(part, name, None)
    return part
