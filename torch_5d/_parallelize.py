"""From a model, a mesh and a plan to a parallel model."""

import dataclasses
import math
import os
from collections.abc import Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.config.source import ModelSource
from torch_5d.core import float8
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import DIMENSIONS, Axes, Grid, ranks_per_node
from torch_5d.core.patch import commit
from torch_5d.expert import apply as experts
from torch_5d.health.arguments import same_everywhere
from torch_5d.model import ParallelModel
from torch_5d.models import economies, inventory, tiled_mlps
from torch_5d.models.analysis import Analysis, analyse, warn_of_repeats
from torch_5d.models.costs import segment_costs, token_costs
from torch_5d.models.hf import fused_kernels, latents
from torch_5d.models.moe_layers import find_moe_layers
from torch_5d.models.parts import ModelParts
from torch_5d.models.spec import ModelSpec
from torch_5d.models.trace import tail
from torch_5d.plan import Plan, resolve
from torch_5d.runtime.batch import InputSpec
from torch_5d.runtime.block_inputs import BlockInputRecorder
from torch_5d.runtime.compiled import compile_blocks
from torch_5d.runtime.program import Program
from torch_5d.runtime.stage_plan import StagePlan, cut_stages
from torch_5d.runtime.state import ModelState
from torch_5d.weights.materialise import materialise, take_first_ranks_values
from torch_5d.weights.sources import open_source
from torch_5d.zero.engine import ZeroEngine


class Validated(NamedTuple):
    parts: ModelParts
    analysis: Analysis
    stages: StagePlan
    entries: list[inventory.TensorEntry]
    mixtures: list[experts.MoELayer]


def validate(
    model: nn.Module,
    sizes: Mapping[str, int],
    plan: Plan | None,
    spec: ModelSpec | None = None,
    device: torch.device | None = None,
) -> Validated:
    """Raises what `parallelize` would for a mesh of these sizes. It needs no ranks, and changes nothing."""
    if not isinstance(plan, Plan | None):
        raise PlanError(f"plan is a {type(plan).__name__}, not a Plan.")
    parts, sizes = ModelParts(model, spec), dict.fromkeys(DIMENSIONS, 1) | dict(sizes)
    plan = resolve(
        plan or Plan(), sizes, ranks_per_node() if dist.is_initialized() else math.prod(sizes.values())
    )
    device = device or torch.device("cpu")
    if plan.fp8:
        float8.require(device, plan.param_dtype)
    found = analyse(parts, plan, sizes, device)
    if found.adapter.recomputes and plan.recompute == "none":
        plan = dataclasses.replace(plan, recompute="full")
    costs = segment_costs(parts, found.adapter.experts_per_token, plan, sizes["tp"], device.type == "cpu")
    stages = cut_stages(plan, sizes["pp"], costs, len(parts.blocks))
    entries = inventory.parameters(parts, parts.tensor.cuts(sizes["tp"]), stages.plan)
    return Validated(
        parts, found, stages, entries, find_moe_layers(parts, plan.routing, found.adapter.verified)
    )


def parallelize(
    model: nn.Module,
    mesh: DeviceMesh,
    plan: Plan | None = None,
    *,
    weights: str | os.PathLike[str] | ModelSource | None = None,
    spec: ModelSpec | None = None,
) -> ParallelModel:
    """Lays `model` over `mesh`, and consumes it. Every rank calls this with the same arguments.

    A model on the meta device gets only this rank's shards: from `weights` (a Hugging Face folder or name),
    or else from its own initialiser. What cannot run raises `PlanError`, and leaves the model as it was.
    """
    # First all that can fail, with no collective and no change to the model.
    with same_everywhere(model, mesh, plan, weights):
        grid = Grid(mesh)
        parts, found, stages, entries, mixed = validate(model, grid.sizes, plan, spec, grid.device)
        plan, sizes, wiring = stages.plan, grid.sizes, found.wiring
        inputs = InputSpec.of(parts, found.adapter, wiring, found.maskable)
        costs = token_costs(parts, found.adapter.config, found.adapter.experts_per_token)
        narrowed = economies.in_fp8(parts, plan, sizes["tp"], grid.device) if plan.fp8 else []
        mlps = tiled_mlps.find(parts, plan, sizes["tp"], found.adapter.verified)
        source = open_source(model, weights, plan.seed)
    warn_of_repeats(parts, sizes)

    axes = Axes(grid, sharded=plan.zero != 0, ep=plan.ep, expert_tp=plan.expert_tp)
    if mixed:
        axes.connect(axes.dispatch, axes.expert.replicas, axes.expert.shards)
    if weights is None:
        take_first_ranks_values([*model.parameters(), *model.buffers()], grid.device)
    zeros = tail.entry_zeros(parts, plan.param_dtype, axes.device)
    holders, routers = stages.holders(), [mixture.routed for mixture in mixed if mixture.routed]
    for routed in routers:
        routed.add_bias()
    buffers = inventory.buffers(parts, holders, sizes["pp"])
    placed = inventory.weights(entries, parts, holders, wiring.lookups, axes)

    # Context, tensor and experts change what modules do. None touches a weight, so ZeRO can then allocate
    # just the shards, and compilation sees blocks as they will run. Stages recompute blocks themselves.
    commit(found.changes)
    commit(latents.changes(parts, plan, sizes, narrowed))
    commit(fused_kernels.changes(parts, plan.compile))
    parts.tensor.products = dict.fromkeys(narrowed, float8.product(axes.device)) if narrowed else {}
    found.adapter.tp = axes.tp
    parts.tensor.apply(axes.tp, plan.sequence_parallel)
    commit(tiled_mlps.changes(mlps, plan))
    experts.apply(mixed, axes, plan.ranks_per_node or 1, plan.sequence_parallel, plan.recompute == "full")
    blocks = compile_blocks(parts.blocks, plan) if plan.compile else list(parts.blocks.values())
    zero = ZeroEngine(placed, axes, plan.zero or 0, plan.param_dtype, plan.reduce_dtype, plan.offload_weights)
    economies.mark(zero.weights, narrowed)
    materialise(source, zero, buffers)

    state = ModelState(parts.model, axes, zero.everything, buffers, routers, plan.seed)
    recorder = BlockInputRecorder(parts, found.adapter, wiring, zero, axes, zeros, plan.recompute != "none")
    return ParallelModel(Program(state, inputs, stages, zero, blocks, recorder, costs, found.movable), mesh)
