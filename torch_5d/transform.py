"""From a model, a mesh and a plan to a parallel model."""

import dataclasses
import os
import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d import inventory
from torch_5d.checkpoint.materialise import materialise, take_first_ranks_values
from torch_5d.checkpoint.sources import open_source
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import Axes, Grid, ranks_per_node
from torch_5d.core.patch import commit, patched
from torch_5d.core.together import together
from torch_5d.expert import apply as experts
from torch_5d.model import ParallelModel
from torch_5d.models import trials
from torch_5d.models.mixtures import mixtures
from torch_5d.models.parts import Parts
from torch_5d.models.probe import probe
from torch_5d.models.spec import ModelSpec
from torch_5d.plan import Plan, resolve
from torch_5d.step.batch import Limits
from torch_5d.step.program import Program
from torch_5d.step.staging import cut_stages
from torch_5d.zero.store import Store


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Plan | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    spec: ModelSpec | None = None,
) -> ParallelModel:
    """Lays `model` over `mesh`, and consumes it. Every rank calls this with the same arguments.

    A model on the meta device gets only this rank's shards: from `weights` (a Hugging Face folder or name),
    or else from its own initialiser. What cannot run raises `PlanError`, and leaves the model as it was.
    """
    # First all that can fail, with no collective and no change to the model.
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}, not a Plan.")
    grid, parts = Grid(mesh), Parts(model, spec)
    sizes, adapter = grid.sizes, parts.adapter()
    plan = resolve(plan or Plan(), sizes, ranks_per_node())
    if adapter.recomputes and plan.recompute == "none":
        plan = dataclasses.replace(plan, recompute="full")
    stages = cut_stages(plan, sizes["pp"], parts.costs(adapter.experts_per_token), len(parts.blocks))
    plan, cuts = stages.plan, parts.tensor.cuts(sizes["tp"])
    entries, mixed = inventory.parameters(parts, cuts, plan), mixtures(parts, plan.routing)
    with patched(attention := adapter.changes()):
        wiring = probe(parts, adapter, plan.param_dtype, grid.device)
        maskable = trials.check(parts, adapter, wiring, cuts, plan, grid)
    _warn_of_16_bits(entries)
    with together(weights is not None):  # A file may be missing on only some machines.
        source = open_source(model, weights, plan.seed)

    axes = Axes(grid, sharded=plan.zero != 0, ep=plan.ep, expert_tp=plan.expert_tp)
    if weights is None:
        take_first_ranks_values([*model.parameters(), *model.buffers()], grid.device)
    holders, routers = stages.holders(), [mixture.routed for mixture in mixed if mixture.routed]
    for routed in routers:
        routed.add_bias()
    buffers = inventory.buffers(parts, holders, sizes["pp"])
    placed = inventory.weights(entries, parts, holders, wiring.lookups, axes)

    # Context, tensor and experts change what modules do. None touches a weight, so ZeRO can then allocate
    # just the shards, and compilation sees blocks as they will run. Stages recompute blocks themselves.
    commit(attention)
    parts.tensor.apply(axes.tp, plan.sequence_parallel)
    experts.apply(mixed, axes, plan.ranks_per_node or 1, plan.sequence_parallel)
    blocks = [torch.compile(block) if plan.compile else block for block in parts.blocks.values()]
    store = Store(placed, axes, plan.zero or 0, plan.param_dtype, plan.reduce_dtype)
    materialise(source, store, buffers)

    limits = Limits.of(parts, adapter, wiring, maskable)
    program = Program(parts, adapter, wiring, limits, stages, axes, store, buffers, blocks, routers)
    return ParallelModel(program, mesh)


def _warn_of_16_bits(entries: list[inventory.Entry]) -> None:
    for entry in entries:
        if entry.tensor.requires_grad and entry.tensor.element_size() <= 2:
            warnings.warn(
                f"{entry.names[0]} is trained in {entry.tensor.dtype}, which loses small updates. Load "
                f"the model with dtype=torch.float32, and use Plan(param_dtype={entry.tensor.dtype}).",
                stacklevel=3,
            )
            return
