"""A recipe at the size of a laptop: the same kind of model, the same dimensions, a few short steps."""

import math
from dataclasses import replace

from torch_5d.models.hf import shrink as models
from torch_5d.models.shrink_layout import shrink_layout
from torch_5d.pipeline.schedules import registry
from torch_5d.pipeline.table import Table
from torch_5d.recipe import layout, stages
from torch_5d.recipe.architecture import WholeConfig, config_of
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Model, Parallelism, Recipe

LENGTH, STEPS = 64, 4
ROWS = 4  # of a data rank: what DualPipe needs to fill two ranks from both ends
VOCABULARY = 264  # a token for each byte, and the end of a document
NODES = 4  # of a routing


def shrink(recipe: Recipe, world_size: int | None = None) -> tuple[Recipe, int]:
    """The shrunk recipe, and its ranks. Given a `world_size`, `dp` takes the ranks that are left."""
    full = layout.lay_out(recipe, layout.world_of(recipe))
    schedule = full.plan.schedule
    table = Table.from_file(schedule) if schedule and schedule not in registry.NAMES else None
    degrees = _degrees(recipe, full.mesh, world_size, table.ranks if table else 2)
    mesh = layout.degrees_of(replace(recipe, parallelism=degrees))
    ranks, data_size = math.prod(mesh.values()), mesh["dp_replicate"] * mesh["dp"]
    rows = (table.microbatches if table else ROWS) * data_size
    small = _as_a_run(replace(recipe, parallelism=degrees), rows, data_size)

    ours, ep = small.torch_5d, degrees.expert_parallel_degree
    chunks = full.plan.chunks and min(full.plan.chunks, 2)
    count = stages.stage_count(schedule, mesh["pp"], chunks) if schedule else 1
    config = models.shrink(
        config_of(recipe, download=False), blocks=max(2, count), tp=mesh["tp"], ep=ep, vocabulary=VOCABULARY
    )
    blocks = config.get_text_config().num_hidden_layers
    nodes = ours.routing_nodes and math.gcd(ours.routing_nodes, NODES)
    reach = ours.routing_max_nodes and max(
        1, ours.routing_max_nodes * (nodes or 1) // (ours.routing_nodes or 1)
    )
    ours = replace(
        ours,
        config=WholeConfig(config.to_dict()),
        world_size=ranks,
        chunks=chunks,
        # Balanced by cost, a tiny model would leave the stage with the head no block.
        stage_layers=tuple((blocks + stage) // count for stage in range(count)) if schedule else None,
        schedule_depth=ours.schedule_depth and min(ours.schedule_depth, ROWS),
        schedule_memory=None,
        routing_nodes=nodes,
        routing_max_nodes=reach,
        ranks_per_node=2 if ep > 2 or (ours.ranks_per_node and ranks > 2) else None,
    )
    return replace(small, torch_5d=ours), ranks


def _degrees(recipe: Recipe, full: dict[str, int], world_size: int | None, most_stages: int) -> Parallelism:
    keys = recipe.parallelism
    mesh = {name: min(size, most_stages if name == "pp" else 2) for name, size in full.items()}
    ep, expert_tp = min(keys.expert_parallel_degree, 2), min(keys.expert_tensor_parallel_degree, 2)
    inner = mesh["cp"] * mesh["tp"]
    # Two nodes of two ranks are the fewest with which a token takes both hops.
    wanted = 4 if recipe.torch_5d.routing_nodes and keys.expert_parallel_degree >= 4 else ep
    if world_size is None:
        mesh["dp"] = max(mesh["dp"], wanted * expert_tp // inner)
        mesh, ep, expert_tp = shrink_layout(mesh, wanted, expert_tp, fixed=("pp", "cp", "tp"))
    else:
        fixed = math.prod(mesh.values()) // mesh["dp"]
        if world_size % (needed := fixed * max(1, ep * expert_tp // inner)):
            raise InputError(
                f"Shrunk, the recipe needs a multiple of {needed} ranks, not {world_size}. "
                f"Start {math.ceil(world_size / needed) * needed}, or leave the number out."
            )
        mesh["dp"] = world_size // fixed
        ep = ep if mesh["dp"] * inner % (wanted * expert_tp) else wanted
    return Parallelism(
        data_parallel_replicate_degree=mesh["dp_replicate"],
        data_parallel_shard_degree=mesh["dp"],
        fsdp_reshard_after_forward=keys.fsdp_reshard_after_forward,
        tensor_parallel_degree=mesh["tp"],
        context_parallel_degree=mesh["cp"],
        pipeline_parallel_degree=mesh["pp"],
        pipeline_parallel_schedule=keys.pipeline_parallel_schedule,
        pipeline_parallel_schedule_csv=keys.pipeline_parallel_schedule_csv,
        expert_parallel_degree=ep,
        expert_tensor_parallel_degree=expert_tp,
    )


def _as_a_run(recipe: Recipe, rows: int, data_size: int) -> Recipe:
    """All but the model and its layout: built-in data, fp32, no download and no compiler."""
    ours, training, validation = recipe.torch_5d, recipe.training, recipe.validation
    dataset = "pydoc_chat" if training.dataset == "pydoc_chat" or ours.messages_key else "pydoc"
    warms = ours.batch_warmup_steps > 0
    return replace(
        recipe,
        model=Model(),
        # Apart, so that the full-size run never resumes from this one's checkpoints.
        job=replace(recipe.job, dump_folder=f"{recipe.job.dump_folder.rstrip('/')}/shrunk"),
        training=replace(
            training,
            dataset=dataset,
            dataset_path="",
            local_batch_size=ROWS // 2,
            global_batch_size=rows,
            seq_len=LENGTH,
            steps=min(training.steps, STEPS),
            dtype="float32",
            mixed_precision_param="float32",
        ),
        optimizer=replace(recipe.optimizer, lr=max(recipe.optimizer.lr, 3e-3)),
        lr_scheduler=replace(
            recipe.lr_scheduler, warmup_steps=min(recipe.lr_scheduler.warmup_steps, 1), total_steps=None
        ),
        validation=replace(
            validation,
            dataset=f"{dataset}_validation",
            dataset_path="",
            local_batch_size=2,
            seq_len=None,
            steps=1,
        ),
        compile=replace(recipe.compile, enable=False),
        checkpoint=replace(recipe.checkpoint, initial_load_in_hf=False, initial_load_path="", load_step=-1),
        metrics=replace(recipe.metrics, log_freq=1),
        torch_5d=replace(
            ours,
            tokenizer="bytes",
            epochs=None,
            mixture=(),
            sample_prompt=ours.sample_prompt.encode()[: LENGTH // 2].decode(errors="ignore"),
            text_key="text",
            messages_key="",
            dataset_config="",
            token_dtype=None,
            batch_warmup_steps=2 * warms,
            batch_warmup_start=max(1, rows // data_size // 2) * data_size if warms else None,
            batch_warmup_increment=data_size if warms else None,
        ),
    )
