"""torchtitan's keys for cutting a pipeline, as the blocks of each stage."""

import math

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.partition import spread_evenly
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Table
from torch_5d.recipe.described import config_values, stored_sources
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe


def stage_count(schedule: str, ranks: int, chunks: int | None) -> int:
    named = schedule in registry.NAMES
    return len(registry.layout(schedule, ranks, chunks) if named else Table.from_file(schedule).placement)


def stage_layers(recipe: Recipe, schedule: str) -> tuple[int, ...] | None:
    """None if the recipe has none of the keys, which leaves the cut to the plan's balance."""
    keys = recipe.parallelism
    if keys.module_fqns_per_model_part is not None:
        return tuple(sum("layers." in name for name in part) for part in keys.module_fqns_per_model_part)
    each, ranks = keys.pipeline_parallel_layers_per_stage, keys.pipeline_parallel_degree
    ends = keys.pipeline_parallel_first_stage_less_layers, keys.pipeline_parallel_last_stage_less_layers
    if each is None and ends == (None, None):
        return None
    # The embedding and the head count as this many blocks each.
    first, last = (1 if weight is None else weight for weight in ends)
    total = first + _blocks(recipe) + last
    stages = math.ceil(total / each) if each else stage_count(schedule, ranks, recipe.torch_5d.chunks)
    if stages % ranks:
        working = [str(n) for n in range(1, total + 1) if math.ceil(total / n) % ranks == 0]
        way_out = f"Use one of: {', '.join(working[:12])}" if working else "Remove the key"
        raise InputError(
            f"parallelism.pipeline_parallel_layers_per_stage = {each} makes {stages} stages, which {ranks} "
            f"ranks cannot share. {way_out}."
        )
    try:
        return spread_evenly(total - first - last, stages, first, last)
    except PlanError as error:
        raise InputError(str(error)) from None


def _blocks(recipe: Recipe) -> int:
    # A run's copy of a config.json that is gone comes before the flavor.
    values = None if stored_sources(recipe).is_dir() else config_values(recipe)
    if type(blocks := (values or {}).get("num_hidden_layers")) is int:
        return blocks
    from torch_5d.recipe.architecture import config_of  # It imports transformers.

    return config_of(recipe).get_text_config().num_hidden_layers
