"""From a recipe and a number of ranks to the mesh's sizes and the plan."""

import math
from dataclasses import dataclass

import torch

from torch_5d.core.errors import nearest
from torch_5d.pipeline import schedules
from torch_5d.plan import Plan, resolve
from torch_5d.train.errors import InputError
from torch_5d.train.recipe import Recipe
from torch_5d.train.values import chosen

MAX_STEP_TOKENS = 2**28
_SCHEDULES = {name: name for name in schedules.NAMES} | {
    "Interleaved1F1B": "interleaved",
    "ZBVZeroBubble": "zb-v",
    "DualPipeV": "dualpipe-v",
}
_ZERO_OF_RESHARD = {"default": None, "always": 3, "never": 2}


@dataclass(frozen=True)
class Layout:
    mesh: dict[str, int]
    plan: Plan
    rows: int  # Of a step, on one data rank.

    @property
    def data_size(self) -> int:
        return self.mesh["dp_replicate"] * self.mesh["dp"]


def lay_out(recipe: Recipe, world_size: int) -> Layout:
    mesh = _mesh(recipe, world_size)
    rows = _rows(recipe, mesh["dp_replicate"] * mesh["dp"])
    plan = _plan(recipe, rows)
    # `parallelize` would raise the same errors, but only once the ranks have started.
    resolve(plan, mesh, ranks_per_node=world_size)
    if plan.schedule:
        schedules.layout(plan.schedule, mesh["pp"], plan.chunks)
    return Layout(mesh, plan, rows)


def _mesh(recipe: Recipe, world_size: int) -> dict[str, int]:
    degrees = recipe.parallelism
    mesh = {
        "pp": degrees.pipeline_parallel_degree,
        "dp_replicate": degrees.data_parallel_replicate_degree,
        "dp": degrees.data_parallel_shard_degree,
        "cp": degrees.context_parallel_degree,
        "tp": degrees.tensor_parallel_degree,
    }
    fixed = {name: size for name, size in mesh.items() if size != -1}
    needed, free = math.prod(fixed.values()), mesh["dp"] == -1
    if world_size % needed or (world_size != needed and not free):
        product = f"{' x '.join(fixed)} = {' x '.join(map(str, fixed.values()))} = {needed}"
        working = math.ceil(world_size / needed) * needed if free else needed
        raise InputError(
            f"The recipe needs {'a multiple of ' if free else ''}{product} ranks, and the run has "
            f"{world_size}. Start {working} (--nproc {working}), or change [parallelism]."
        )
    mesh["dp"] = world_size // needed if free else mesh["dp"]
    return mesh


def _rows(recipe: Recipe, data_size: int) -> int:
    training = recipe.training
    rows = training.global_batch_size
    if rows == -1:
        rows = training.local_batch_size * data_size
    if rows % data_size:
        working = [n for n in (rows - rows % data_size, rows + -rows % data_size) if n]
        raise InputError(
            f"training.global_batch_size = {rows} cannot be shared among {data_size} data ranks. "
            f"Use {nearest('global_batch_size', rows, working)}."
        )
    validation = recipe.validation
    held_out = validation.local_batch_size * data_size, validation.seq_len or training.seq_len
    for count, length in [(rows, training.seq_len)] + [held_out] * validation.enable:
        if count * length > MAX_STEP_TOKENS:
            raise InputError(
                f"A batch of {count:,} rows of {length:,} tokens is past the limit of "
                f"{MAX_STEP_TOKENS:,} tokens. Lower the batch size or seq_len."
            )
    return rows // data_size


def _plan(recipe: Recipe, rows: int) -> Plan:
    degrees, training, ours = recipe.parallelism, recipe.training, recipe.torch_5d
    piped = degrees.pipeline_parallel_degree > 1
    microbatch = degrees.pipeline_parallel_microbatch_size if piped else training.local_batch_size
    key = "parallelism.pipeline_parallel_schedule"
    return Plan(
        zero=_ZERO_OF_RESHARD[degrees.fsdp_reshard_after_forward] if ours.zero is None else ours.zero,
        microbatches=math.ceil(rows / microbatch),
        # torchtitan's recipes name a schedule even where they have no pipeline.
        schedule=chosen(key, degrees.pipeline_parallel_schedule, _SCHEDULES) if piped else None,
        chunks=ours.chunks if piped else None,
        stage_layers=ours.stage_layers if piped else None,
        ep=degrees.expert_parallel_degree,
        expert_tp=degrees.expert_tensor_parallel_degree,
        sequence_parallel=ours.sequence_parallel,
        context=ours.context,
        recompute=recipe.activation_checkpoint.mode,
        param_dtype=getattr(torch, training.mixed_precision_param),
        reduce_dtype=getattr(torch, training.mixed_precision_reduce),
        compile=recipe.compile.enable and "model" in recipe.compile.components,
        seed=recipe.debug.seed,
    )
