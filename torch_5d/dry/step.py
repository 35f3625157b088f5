"""One rank's step: `parallelize`, `forward_backward`, clipping and the optimizer."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import init_mesh
from torch_5d.dry import worst
from torch_5d.dry.device import fake_rank
from torch_5d.dry.experts import evenly_loaded
from torch_5d.dry.meter import Measured
from torch_5d.dry.repeats import repeating_attention
from torch_5d.model import program_of
from torch_5d.plan import Plan
from torch_5d.tensor.loss import LossFn
from torch_5d.transform import parallelize

MAX_RANKS = 2**17
MAX_PASSES = 2**14  # of a microbatch through a block, on one rank
NODE = 8  # ranks, unless the plan says otherwise
_TRIES, _MARGIN = 3, 0.005


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


@dataclass(frozen=True)
class Step:
    """What to run. `build` makes the model on the meta device, and `mesh` has no -1."""

    build: Callable[[], nn.Module]
    mesh: Mapping[str, int]
    plan: Plan
    rows: int  # of a data rank
    length: int
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] = _adamw
    loss_fn: LossFn | None = None

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())


@dataclass
class Report:
    rank: int
    parameters: int  # of the whole model
    plan: Plan  # with our choices filled in
    measured: Measured
    others: list[float]  # for each pipeline rank, the bytes that it is estimated to need more


def dry_run(step: Step, rank: int | None = None) -> Report:
    """With no `rank`, that which needs the most memory: pipeline ranks are run while one may need more."""
    world_size = step.world_size
    if world_size > MAX_RANKS:
        raise PlanError(f"A dry run takes at most {MAX_RANKS:,} ranks, not {world_size:,}.")
    if rank is not None:
        if not 0 <= rank < world_size:
            raise PlanError(f"There is no rank {rank} in a world of {world_size}. Use 0 to {world_size - 1}.")
        return _run(step, rank)
    # Of a stage's ranks the first has the largest share of whatever does not divide.
    reports, stride = {0: (best := _run(step, 0))}, world_size // step.mesh.get("pp", 1)
    while len(reports) < _TRIES:
        more, stage = max(((x, -i) for i, x in enumerate(best.others) if i not in reports), default=(0, 0))
        if more <= _MARGIN * best.measured.memory:
            break
        reports[-stage] = _run(step, -stage * stride)
        best = max(reports.values(), key=lambda report: report.measured.memory)
    return best


def _run(step: Step, rank: int) -> Report:
    plan, empty = _as_run(step.plan), step.build()
    _require_few_passes(step, empty)
    parameters = sum(weight.numel() for weight in empty.parameters())
    with fake_rank(rank, step.world_size) as meter:
        mesh = init_mesh(**step.mesh, device="meta")
        with meter:
            model = parallelize(empty.train(), mesh, plan)
            program, optimizer = program_of(model), step.optimizer(model)
            _make_state(model, optimizer)
            batch = {"input_ids": torch.zeros(step.rows, step.length, dtype=torch.long, device="cpu")}
            with (
                evenly_loaded(*_groups(model)),
                repeating_attention(meter),
                meter.measuring(model, optimizer) as measured,
            ):
                model.forward_backward(batch, loss_fn=step.loss_fn)
                model.clip_grad_norm_(1.0)
                optimizer.step()
        tokens = math.ceil(step.rows / (model.plan.microbatches or 1)) * step.length // program.axes.cp.size
        return Report(rank, parameters, model.plan, measured, worst.estimates(program, measured, tokens))


def _as_run(plan: Plan) -> Plan:
    """A compiler cannot run without data, and an even load drops no token."""
    routing = plan.routing and dataclasses.replace(plan.routing, capacity_factor=None)
    return dataclasses.replace(
        plan, compile=False, routing=routing, ranks_per_node=plan.ranks_per_node or NODE
    )


def _require_few_passes(step: Step, model: nn.Module) -> None:
    microbatches = min(step.plan.microbatches or 1, step.rows)
    blocks = max((len(x) for x in model.modules() if isinstance(x, nn.ModuleList)), default=1)
    if (passes := microbatches * blocks // step.mesh.get("pp", 1)) > MAX_PASSES:
        raise PlanError(
            f"{microbatches:,} microbatches make {passes:,} passes through a block on each rank, and a dry "
            f"run takes at most {MAX_PASSES:,}. Use a smaller batch or more ranks: memory stops growing once "
            "the pipeline is full."
        )


def _make_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """An optimizer allocates in its first step, so only later steps show the peak."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()


def _groups(model: Any) -> tuple[int, int]:
    """The groups of experts, and how many a token may reach."""
    if (routing := model.plan.routing) and routing.nodes > 1:
        return routing.nodes, routing.reach
    groups = getattr(model.config, "n_group", None) or 1
    return groups, getattr(model.config, "topk_group", None) or groups
