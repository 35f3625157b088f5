"""A recipe's layout as plain values. It imports neither torch nor transformers."""

import math
import os
from operator import attrgetter
from typing import Any

from torch_5d.config.options import RECIPE_KEYS
from torch_5d.core.errors import nearest
from torch_5d.pipeline.schedules import registry
from torch_5d.recipe import stages
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.values import chosen

MAX_STEP_TOKENS = 2**28
NODE = 8  # ranks, as torchtitan's launcher has it
# In the order that messages list them: ours, then torchtitan's looped schedules, then its V-shaped ones.
SCHEDULES = {name: name for name in registry.NAMES} | {
    theirs: name
    for name, entry in sorted(registry.SCHEDULES.items(), key=lambda item: not item[1].any_chunks)
    for theirs in entry.titan_names
}
_ZERO_OF_RESHARD = {"default": None, "always": 3, "never": 2}
_ROUTING = ("routing_nodes", "routing_max_nodes", "balance_loss", "bias_rate")
_PIPED = ("schedule_depth", "schedule_memory", "chunks", "stage_layers")  # Read only under a pipeline.


def degrees_of(recipe: Recipe) -> dict[str, int]:
    """The mesh's sizes as the recipe has them: `dp` may be -1."""
    degrees = recipe.parallelism
    return {
        "pp": degrees.pipeline_parallel_degree,
        "dp_replicate": degrees.data_parallel_replicate_degree,
        "dp": degrees.data_parallel_shard_degree,
        "cp": degrees.context_parallel_degree,
        "tp": degrees.tensor_parallel_degree,
    }


def world_of(recipe: Recipe) -> int:
    """The ranks that the recipe names, else the fewest whole nodes that run it."""
    mesh, degrees = degrees_of(recipe), recipe.parallelism
    fixed = math.prod(size for size in mesh.values() if size != -1)
    if mesh["dp"] != -1:
        return fixed
    if recipe.torch_5d.world_size:
        return recipe.torch_5d.world_size
    experts = degrees.expert_parallel_degree * degrees.expert_tensor_parallel_degree
    least = fixed * experts // math.gcd(experts, mesh["cp"] * mesh["tp"])
    filled = math.lcm(least, NODE)
    rows, data_size = recipe.training.global_batch_size, filled // fixed * mesh["dp_replicate"]
    return filled if rows == -1 or rows % data_size == 0 else least


def rows_of(recipe: Recipe, data_size: int) -> int:
    """Of a step, on one data rank."""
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


def schedule_of(recipe: Recipe) -> str | None:
    """One of our names or a table's path. torchtitan's recipes name one even where they have no pipeline."""
    degrees = recipe.parallelism
    if degrees.pipeline_parallel_degree == 1:
        return None
    if table := degrees.pipeline_parallel_schedule_csv:
        return os.path.expanduser(table)
    return chosen("parallelism.pipeline_parallel_schedule", degrees.pipeline_parallel_schedule, SCHEDULES)


def _routing(recipe: Recipe) -> dict[str, Any] | None:
    given = {name.removeprefix("routing_"): getattr(recipe.torch_5d, name) for name in _ROUTING}
    return {name: value for name, value in given.items() if value is not None} or None


def _pipeline(recipe: Recipe, microbatches: int) -> dict[str, Any]:
    if (schedule := schedule_of(recipe)) is None:
        return {}
    ours, named = recipe.torch_5d, recipe.parallelism.pipeline_parallel_schedule
    breadth_first = schedule == "interleaved" and named.strip().lower() == "loopedbfs"
    return {
        "schedule": schedule,
        "schedule_depth": ours.schedule_depth or (microbatches if breadth_first else None),
        "schedule_memory": ours.schedule_memory,
        "chunks": ours.chunks,
        "stage_layers": ours.stage_layers or stages.stage_layers(recipe, schedule),
    }


def plan_fields(recipe: Recipe, rows: int) -> dict[str, Any]:
    """With dtypes by name, and the routing as a dict."""
    degrees, training, ours = recipe.parallelism, recipe.training, recipe.torch_5d
    piped = degrees.pipeline_parallel_degree > 1
    microbatch = degrees.pipeline_parallel_microbatch_size if piped else training.local_batch_size
    microbatches = math.ceil(rows / microbatch)
    plain = {name: attrgetter(key)(recipe) for name, key in RECIPE_KEYS.items() if name not in _PIPED}
    return plain | dict(
        zero=_ZERO_OF_RESHARD[degrees.fsdp_reshard_after_forward] if ours.zero is None else ours.zero,
        microbatches=microbatches,
        **_pipeline(recipe, microbatches),
        routing=_routing(recipe),
        image_share=ours.image_share or 0,
        offload_weights=ours.offload_weights or training.enable_cpu_offload,
        master_dtype=None if training.dtype == "float32" else training.dtype,
        compile=recipe.compile.enable and "model" in recipe.compile.components,
    )
