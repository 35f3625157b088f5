"""One rank's step: `parallelize`, `forward_backward`, clipping and the optimizer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d._parallelize import parallelize
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import init_mesh
from torch_5d.dry_run import worst
from torch_5d.dry_run.device import fake_rank
from torch_5d.dry_run.experts import evenly_loaded
from torch_5d.dry_run.images import with_images
from torch_5d.dry_run.kernels import Kernels
from torch_5d.dry_run.meter import Measurement
from torch_5d.dry_run.recurrent import fast_kernels
from torch_5d.dry_run.repeats import repeating_attention
from torch_5d.dry_run.traffic import Traffic
from torch_5d.model import program_of
from torch_5d.models.hf import lora
from torch_5d.pipeline.schedules import registry
from torch_5d.plan import Plan
from torch_5d.tensor.loss import LossFn

MAX_RANKS = 2**17
# Passes of a microbatch through a block, on one rank: the most that are all run, and that may have to be.
WHOLE_PASSES, MAX_PASSES = 2**10, 2**13
_PERIODIC = {None, *(name for name, entry in registry.SCHEDULES.items() if entry.periodic)}
NODE = 8  # ranks, unless the plan says otherwise
_TRIES, _MARGIN = 4, 0.005


def _adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True)


@dataclass(frozen=True)
class DryRunJob:
    """What to run. `build` makes the model on the meta device, and `mesh` has no -1."""

    build: Callable[[], nn.Module]
    mesh: Mapping[str, int]
    plan: Plan
    rows: int  # of a data rank
    length: int
    optimizer: Callable[[nn.Module], torch.optim.Optimizer] = _adamw
    loss_fn: LossFn | None = None
    batch: Mapping[str, Tensor] | None = None  # by default, each row is one document

    @property
    def world_size(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def microbatches(self) -> int:
        return min(self.plan.microbatches or 1, self.rows)

    def shortened(self, microbatches: int) -> "DryRunJob":
        rows = microbatches * math.ceil(self.rows / self.microbatches)
        return replace(self, rows=rows, plan=replace(self.plan, microbatches=microbatches))


@dataclass
class DryRunReport:
    rank: int
    parameters: int  # of the whole model
    plan: Plan  # with our choices filled in
    measured: Measurement
    others: list[float]  # for each pipeline rank, the bytes that it is estimated to need more
    head_rank: int  # the first pipeline rank that computes the loss
    extrapolated: bool = False


def dry_run(step: DryRunJob, rank: int | None = None) -> DryRunReport:
    """With no `rank`, that which needs the most memory."""
    world_size, microbatches = step.world_size, step.microbatches
    if world_size > MAX_RANKS:
        raise PlanError(f"A dry run takes at most {MAX_RANKS:,} ranks, not {world_size:,}.")
    if rank is not None and not 0 <= rank < world_size:
        raise PlanError(f"There is no rank {rank} in a world of {world_size}. Use 0 to {world_size - 1}.")
    depth = step.mesh.get("pp", 1)
    blocks = max((len(x) for x in step.build().modules() if isinstance(x, nn.ModuleList)), default=1)
    passes = microbatches * blocks // depth
    periodic = step.plan.schedule in _PERIODIC and step.plan.schedule_depth is None
    if not periodic and passes > MAX_PASSES:
        raise PlanError(
            f"{microbatches:,} microbatches make {passes:,} passes through a block on each rank, and under "
            f"this schedule a dry run takes at most {MAX_PASSES:,}. Use a smaller batch, or more ranks."
        )
    if rank is None and depth > 1:
        short = step.shortened(2 * depth) if periodic and microbatches >= 6 * depth else step
        found = _worst(short)
        if short is step:
            return found
        rank = found.rank
    if periodic and passes > WHOLE_PASSES and microbatches > 12 * depth:
        return _extrapolated(step, rank or 0, 4 * depth, 6 * depth)
    return _run(step, rank or 0)


def _worst(step: DryRunJob) -> DryRunReport:
    """Runs the first pipeline rank and the head's, and then others while one may need more.

    A stage's first rank has the largest shares.
    """
    reports, stride = {0: (first := _run(step, 0))}, step.world_size // step.mesh["pp"]
    if first.head_rank:
        reports[first.head_rank] = _run(step, first.head_rank * stride)
    best = max(reports.values(), key=lambda report: report.measured.memory)
    while len(reports) < _TRIES:
        more, stage = max(((x, -i) for i, x in enumerate(best.others) if i not in reports), default=(0, 0))
        if more <= _MARGIN * best.measured.memory:
            break
        reports[-stage] = _run(step, -stage * stride)
        best = max(reports.values(), key=lambda report: report.measured.memory)
    return best


def _extrapolated(step: DryRunJob, rank: int, few: int, more: int) -> DryRunReport:
    """Once the pipeline is full, memory stays as it is, and every microbatch adds the same traffic."""
    first, second = (_run(step.shortened(count), rank) for count in (few, more))
    times = (step.rows / step.shortened(1).rows - more) / (more - few)
    lines = Traffic()
    for weight, report in ((1 + times, second), (-times, first)):
        for line in report.measured.collectives:
            lines.count(replace(line, calls=round(weight * line.calls), bytes=round(weight * line.bytes)))
    return replace(
        second,
        plan=replace(second.plan, microbatches=step.microbatches),
        measured=replace(second.measured, collectives=lines.lines()),
        extrapolated=True,
    )


def _run(step: DryRunJob, rank: int) -> DryRunReport:
    plan, empty = _as_run(step.plan), step.build()
    parameters = sum(weight.numel() for weight in empty.parameters())
    with fake_rank(rank, step.world_size) as meter:
        mesh = init_mesh(**step.mesh, device="meta")
        with meter:
            model = parallelize(empty.train(), mesh, plan)
            program, optimizer = program_of(model), step.optimizer(model)
            _make_state(model, optimizer)
            ids = torch.arange(step.rows, device="cpu") % program.inputs.inputs  # Equal rows would be one.
            batch = {"input_ids": ids[:, None].expand(-1, step.length)}
            batch = {key: x[: step.rows] for key, x in (step.batch or batch).items()}
            if plan.image_share and program.inputs.vision:
                assert isinstance(meter.run, Kernels)
                plain, values = lora.core(step.build())[1], meter.run.values
                batch = with_images(plain, program, values, batch["input_ids"], plan.image_share)
            with (
                evenly_loaded(*_groups(model)),
                repeating_attention(meter),
                fast_kernels(),
                meter.measuring(model, optimizer) as measured,
            ):
                model.forward_backward(batch, loss_fn=step.loss_fn)
                model.clip_grad_norm_(1.0)
                optimizer.step()
        tokens = math.ceil(step.rows / (model.plan.microbatches or 1)) * step.length // program.axes.cp.size
        others, head_rank = worst.estimates(program, measured, tokens), min(program.stages.placement[-1])
        return DryRunReport(rank, parameters, model.plan, measured, others, head_rank)


def _as_run(plan: Plan) -> Plan:
    """A compiler cannot run without data, and an even load drops no token."""
    routing = plan.routing and replace(plan.routing, capacity_factor=None)
    return replace(plan, compile=False, routing=routing, ranks_per_node=plan.ranks_per_node or NODE)


def _make_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """An optimizer allocates in its first step, so only later steps show the peak."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()


def _groups(model: Any) -> tuple[int, int]:
    """The groups of experts, and how many a token may reach."""
    if (routing := model.plan.routing) and routing.nodes is not None:
        return routing.nodes, routing.reach
    groups = getattr(model.config, "n_group", None) or 1
    return groups, getattr(model.config, "topk_group", None) or groups
