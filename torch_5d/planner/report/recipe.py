"""Writes a layout as a recipe: the one that was planned for with its layout changed, or else a new one."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_5d.config.hardware import presets
from torch_5d.config.repository import Repository, is_local
from torch_5d.core.errors import PlanError
from torch_5d.planner.cost.estimate import Estimate
from torch_5d.planner.layout import Workload
from torch_5d.planner.report import text
from torch_5d.planner.report.files import as_toml, require_folder, save
from torch_5d.planner.shape import ceil_div
from torch_5d.planner.subject import PlanSubject
from torch_5d.recipe.flavors import HUB_CONFIGS
from torch_5d.recipe.keys import Recipe

Values = dict[str, Any]  # by `section.key`


def write(path: str | os.PathLike[str], subject: PlanSubject, work: Workload, layout: Estimate) -> None:
    require_folder(path)
    if work.global_batch % layout.dp:
        raise PlanError(
            f"A recipe shares its batch equally, and dp={layout.dp} does not divide {work.global_batch}. "
            f"Use a batch of {ceil_div(work.global_batch, layout.dp) * layout.dp}."
        )
    if work.param_dtype not in ("bfloat16", "float32"):
        raise PlanError(f"A recipe computes in bfloat16 or float32, not in {work.param_dtype}.")
    notes = [
        text.described(layout),
        f"Predicted: {layout.memory_gib:.1f} GiB and {layout.step_seconds:.4g} s a step.",
    ]
    if subject.recipe:
        values = dict(_changed(subject.recipe)) | dict(subject.unhonoured)
    else:
        values = _new(Path(path), subject)
        notes.append(
            "It trains on Python's documentation. Set training.dataset_path, and the rates and steps."
        )
    values = {key: value for key, value in values.items() if not _is_layout(key)} | _layout(work, layout)
    values["torch_5d.gpu"] = _gpu(Path(path), subject, work)
    values |= _start(values)
    sections: dict[str, Values] = {}
    for key, value in values.items():
        section, _, name = key.partition(".")
        sections.setdefault(section, {})[name] = value
    save(path, as_toml(notes, sections))


def _is_layout(key: str) -> bool:
    section, _, name = key.partition(".")
    cuts = name.startswith("pipeline_parallel") or name in (
        "module_fqns_per_model_part",
        "fsdp_reshard_after_forward",
    )
    return section == "parallelism" and cuts


def _changed(recipe: Recipe) -> Iterator[tuple[str, Any]]:
    for section, keys in vars(recipe).items():
        defaults = vars(type(keys)())
        yield from (
            (f"{section}.{key}", value) for key, value in vars(keys).items() if value != defaults[key]
        )


def _new(path: Path, subject: PlanSubject) -> Values:
    """A config that lies in no folder of its own gets one beside the recipe, since TOML has no null."""
    values: Values = {"job.dump_folder": f"./outputs/{path.stem}", "training.dataset": "pydoc"}
    source = Path(subject.source).expanduser().resolve()
    if subject.source and not is_local(subject.source):
        return values | {"model.hf_assets_path": subject.source}
    folder = source.parent if source.name == "config.json" else source
    if not subject.source or not folder.is_dir():
        folder = path.resolve().with_name(f"{path.stem}-model")
        try:
            folder.mkdir(exist_ok=True)
        except OSError as error:
            raise PlanError(f"Cannot make {folder}: {error.strerror}.") from None
        save(folder / "config.json", json.dumps(dict(subject.values), indent=2, default=str) + "\n")
    tokenizer = None if Repository.open(str(folder)).has_tokenizer else "bytes"
    return values | {"model.hf_assets_path": str(folder), "torch_5d.tokenizer": tokenizer}


def _start(values: Values) -> Values:
    """A model that has weights is fine-tuned, and the recipe must say so."""
    assets, said = values.get("model.hf_assets_path"), ("initial_load_in_hf", "initial_load_path")
    if not assets or values.get("model.flavor") or any(f"checkpoint.{key}" in values for key in said):
        return {}
    if "model_type" in values.get("torch_5d.config", {}):  # The assets may be there for the tokenizer alone.
        return {}
    with contextlib.suppress(PlanError):  # The hub may be out of reach. Training will then ask for the key.
        if assets in HUB_CONFIGS or Repository.open(assets).has_weights:
            return {"checkpoint.initial_load_in_hf": True}
    return {}


def _gpu(path: Path, subject: PlanSubject, work: Workload) -> str:
    """A preset's name or a hardware file. Hardware that was made in Python gets a file beside the recipe."""
    hardware, own = work.hardware, subject.recipe.torch_5d.gpu if subject.recipe else ""
    for name in filter(None, (own, *presets(), subject.gpu)):
        with contextlib.suppress(PlanError):
            if hardware.load(name) == hardware:
                return name
    save(file := path.resolve().with_name(f"{path.stem}-gpu.toml"), as_toml([], hardware.as_dict()))
    return str(file)


def _layout(work: Workload, x: Estimate) -> Values:
    piped = x.pp > 1
    return {
        "training.seq_len": work.seq_len,
        "training.global_batch_size": work.global_batch,
        "training.local_batch_size": work.global_batch // x.dp if piped else x.micro_batch,
        "training.mixed_precision_param": work.param_dtype,
        "parallelism.pipeline_parallel_degree": x.pp,
        "parallelism.data_parallel_replicate_degree": x.dp_replicate,
        "parallelism.data_parallel_shard_degree": x.dp // x.dp_replicate,
        "parallelism.context_parallel_degree": x.cp,
        "parallelism.tensor_parallel_degree": x.tp,
        "parallelism.expert_parallel_degree": x.ep,
        "parallelism.expert_tensor_parallel_degree": x.expert_tp,
        "parallelism.pipeline_parallel_schedule": x.schedule if piped else None,
        "parallelism.pipeline_parallel_microbatch_size": x.micro_batch if piped else None,
        "activation_checkpoint.mode": x.recompute,
        "torch_5d.world_size": work.gpus,
        "torch_5d.zero": x.zero,
        "torch_5d.offload_activations": x.offload_activations or None,
        "torch_5d.offload_weights": x.offload_weights or None,
        "training.enable_cpu_offload": None,
        "torch_5d.context": work.context,
        "torch_5d.chunks": x.chunks if piped else None,
        "torch_5d.stage_layers": x.stage_layers if piped else None,
        "torch_5d.schedule_depth": work.schedule_depth,
        "torch_5d.schedule_memory": work.schedule_memory,
    }
