"""From torchtitan's pipeline settings to our table, and to the modules of each stage."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn

from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Cell, Pair, Table
from torch_5d.recipe.settings import SCHEDULES
from torch_5d.titan.settings import Settings

Names = list[list[str]]  # each stage's modules


@dataclass(frozen=True)
class Wish:
    """What a config of either release says about its pipeline."""

    schedule: str
    csv: str | None
    ranks: int
    microbatches: int
    layers: int
    ends: tuple[int, int]  # how many blocks the embedding and the head count as
    layers_per_stage: int | None
    names: Names | None
    head: str
    overlap: bool = True


def plan(
    wish: Wish, settings: Settings, spread: Callable[[int, int, int, int], Names]
) -> tuple[Table, Names]:
    """`spread` is torchtitan's way to deal blocks out to a number of stages."""
    names = _given_names(wish, settings)
    count = len(names) if names else None
    if not names and wish.layers_per_stage:
        count = math.ceil((wish.layers + sum(wish.ends)) / wish.layers_per_stage)
    table = _table(wish, settings, count)
    if count not in (None, table.stages):
        raise PlanError(
            f"The model is cut into {count} stages, and the schedule has {table.stages} on {wish.ranks} "
            "ranks. Change the schedule, or the key that cuts the stages."
        )
    if wish.layers + sum(wish.ends) < table.stages and not names:
        raise PlanError(f"{wish.layers} blocks cannot fill {table.stages} stages. Use fewer stages.")
    try:
        names = names or spread(table.stages, wish.layers, *wish.ends)
    except ValueError as error:
        raise PlanError(str(error)) from None
    return _paired_as_allowed(table, wish.overlap), names


def _given_names(wish: Wish, settings: Settings) -> Names | None:
    blocks = [f"layers.{i}" for i in range(wish.layers)]
    names = wish.names
    if counts := settings.stage_layers:
        if sum(counts) != wish.layers:
            raise PlanError(
                f"stage_layers={list(counts)} has {sum(counts)} blocks, and the model {wish.layers}."
            )
        names = [blocks[sum(counts[:i]) :][:n] for i, n in enumerate(counts)]
        names[0].insert(0, "tok_embeddings")
        names[-1] += ["norm", wish.head]
    if names is None:
        return None
    # FSDP2 holds the norm and the head as one unit.
    whole = ["tok_embeddings", *blocks, "norm", wish.head]
    if [name for stage in names for name in stage] != whole or not all(names) or "norm" not in names[-1]:
        raise PlanError(
            f"The stages must hold tok_embeddings, layers.0 to layers.{wish.layers - 1}, norm and "
            f"{wish.head}, once each and in order, with no stage empty and the last two together. "
            f"They hold {names}."
        )
    return names


def _table(wish: Wish, settings: Settings, stages: int | None) -> Table:
    if wish.csv:
        return _read(wish, os.path.expanduser(wish.csv))
    known = {name.lower(): ours for name, ours in SCHEDULES.items()}
    if (given := wish.schedule.strip().lower()) not in known:
        raise PlanError(f"There is no schedule {wish.schedule!r}. {suggest(given, known)}")
    name, chunks = known[given], settings.chunks
    if stages and not chunks and registry.SCHEDULES[name].any_chunks:
        chunks = math.ceil(stages / wish.ranks)
    depth = settings.schedule_depth or (wish.microbatches if given == "loopedbfs" else None)
    return registry.build(
        name, wish.ranks, wish.microbatches, chunks, memory=settings.schedule_memory, depth=depth
    )


def _read(wish: Wish, path: str) -> Table:
    table = Table.from_file(path)
    if (table.ranks, table.microbatches) != (wish.ranks, wish.microbatches) or not table.trains:
        raise PlanError(
            f"{path} has {table.ranks} rows and {table.microbatches} microbatches. The run needs forward and "
            f"backward passes of {wish.microbatches} microbatches on {wish.ranks} ranks."
        )
    if len({ranks[0] for ranks in table.placement}) < wish.ranks or max(map(len, table.placement)) > 2:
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
