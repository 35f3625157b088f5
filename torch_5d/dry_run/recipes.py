"""A dry run of a recipe, as the document that the command prints."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch_5d.config.hardware import Hardware
from torch_5d.core.errors import PlanError
from torch_5d.dry_run.meter import Measurement
from torch_5d.dry_run.step import DryRunJob, dry_run
from torch_5d.dry_run.traffic import HOST
from torch_5d.planner import documents
from torch_5d.recipe import architecture, command, trainable, unhonoured
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.layout import lay_out, world_of
from torch_5d.tensor.loss import ZLoss
from torch_5d.train import optimizer

GIB = 2**30
_SHOWN = (
    *("ep", "expert_tp", "zero", "schedule", "chunks", "stage_layers", "microbatches", "recompute"),
    *("offload_activations", "offload_weights", "fp8"),
)


def warnings_about(recipe: Recipe, left: Mapping[str, Any]) -> list[str]:
    found = unhonoured.warnings(left) + architecture.notes(recipe, download=False)
    if recipe.compile.enable and "model" in recipe.compile.components:
        found.append("A dry run does not compile. Compiled blocks usually keep fewer activations.")
    return found


def step_of(recipe: Recipe, world_size: int | None = None) -> DryRunJob:
    layout = lay_out(recipe, world_size or world_of(recipe), "--world-size")
    config = architecture.config_of(recipe, download=False)
    build = partial(trainable.empty_model, recipe, config)
    return DryRunJob(
        build,
        layout.mesh,
        layout.plan,
        layout.rows,
        recipe.training.seq_len,
        optimizer=partial(optimizer.build, recipe=recipe),
        loss_fn=ZLoss(weight) if (weight := recipe.torch_5d.z_loss) else None,
    )


def _with_documents(recipe: Recipe, step: DryRunJob, rank: int) -> dict[str, Any] | None:
    """The rank's step on the run's first rows, if its data is at hand."""
    if not documents.is_at_hand(recipe):
        return None
    try:
        batch = documents.first_rows(recipe, step.length, step.rows)
    except (InputError, PlanError) as error:
        command.warn([f"Each row is run as one document, since the data cannot be read. {error}"])
        return None
    measured = dry_run(replace(step, batch=batch), rank).measured
    return documents.of_batch(batch).as_dict() | {"memory_gib": measured.memory / GIB} | _sent(measured)


def _sent(measured: Measurement) -> dict[str, Any]:
    return {
        "collective_bytes": measured.sent_by("collective"),
        "dimension_bytes": measured.sent_by("dimension"),
        "collectives": [asdict(line) for line in measured.collectives if line.dimension != HOST],
    }


def dry_run_recipe(recipe: Recipe, world_size: int | None = None, rank: int | None = None) -> dict[str, Any]:
    step = step_of(recipe, world_size)
    gpu = Hardware.load(recipe.torch_5d.gpu) if recipe.torch_5d.gpu else None
    report = dry_run(step, rank)
    measured, plan = report.measured, report.plan
    host = sum(measured.host_items.values()) / GIB
    node = host * min(step.world_size, gpu.gpus_per_node if gpu else plan.ranks_per_node or 1)
    link = measured.sent_by("collective", to_ranks=False)
    return {
        "parameters": report.parameters,
        "world_size": step.world_size,
        "rank": report.rank,
        "mesh": dict(step.mesh),
        "plan": {name: getattr(plan, name) for name in _SHOWN},
        "extrapolated": report.extrapolated,
        "memory_gib": measured.memory / GIB,
        "memory_items_gib": {item: size / GIB for item, size in measured.items.items()},
        "gpu": gpu and gpu.name,
        "usable_gib": gpu and gpu.usable_gib,
        "fits": gpu and measured.memory / GIB <= gpu.usable_gib and node <= gpu.host_gib,
        "host_gib": host,
        "host_items_gib": {item: size / GIB for item, size in measured.host_items.items() if size},
        "node_host_gib": node,
        "usable_host_gib": gpu and gpu.host_gib,
        "host_link_bytes": link,
        "host_link_seconds": gpu and max(link.values(), default=0) / (gpu.host_gb_per_s * 1e9),
        "memory_warnings": gpu.memory_warnings(measured.memory / GIB) if gpu else [],
        **_sent(measured),
        "documents": _with_documents(recipe, step, report.rank),
    }
