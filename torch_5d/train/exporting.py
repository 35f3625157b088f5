"""A run's export: what it will hold is settled, and found possible, before step 1."""

import hashlib
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from torch_5d.config.repository import CHAT_TEMPLATE, GENERATION, TOKENIZER, is_local
from torch_5d.config.source import fingerprint
from torch_5d.export.folder import check_export, export_hf
from torch_5d.model import state_of
from torch_5d.recipe.errors import InputError
from torch_5d.train.consensus import from_coordinator
from torch_5d.train.data import chat
from torch_5d.weights import carried
from torch_5d.weights.errors import CheckpointError

if TYPE_CHECKING:
    from torch_5d.train.job import Job


def prepare_export(job: "Job", model: Any, run_id: str) -> None:
    """All ranks call it once the model has its weights."""
    carries = carried.of(state_of(model).module)
    carries.run, carries.script, carries.record["from_recipe"] = run_id, None, True
    carries.unmarked &= job.resumes is not None  # One that starts from another's checkpoint is a new run.
    if job.recipe.torch_5d.lora is not None and carries.weight_files:
        _name_base(job, state_of(model).module, carries)
    if dist.get_rank() == 0:
        _add_tokenizer(job, carries)
        # With no checkpoint to resume, the same recipe on the same files makes the same run anew.
        made_of = repr((job.recipe, job.source.identity(), job.training.fingerprint))
        carries.script = [hashlib.sha256(made_of.encode()).hexdigest()[:16], run_id]
    if job.export is None:
        return
    try:
        check_export(job.export, model, job.recipe.torch_5d.merge_lora)
    except CheckpointError as error:
        # A run has no `force`: it could only make a wrong model, or destroy another.
        problem = str(error).partition(" Force it")[0].partition(" Name another folder")[0]
        off = "set checkpoint.last_save_in_hf = false"
        if str(job.export.absolute()) in problem:
            raise InputError(
                f"{problem} Move it away, or {off} and run torch-5d export afterwards."
            ) from None
        if "an adapter's files have no place" in problem:
            lost = problem.partition(" Name those")[0]
            raise InputError(f"{lost} Set torch_5d.merge_lora = true to export the whole model.") from None
        way = "Train without torch_5d.bias_rate" if "balancing bias" in problem else "Change that"
        raise InputError(
            f"{problem} {way}, or {off} to keep only checkpoints, which torch-5d export will refuse too."
        ) from None


def export(job: "Job", model: Any) -> None:
    assert job.export is not None
    dtype, merge = job.recipe.checkpoint.export_dtype, job.recipe.torch_5d.merge_lora
    export_hf(job.export, model, dtype=getattr(torch, dtype) if dtype else None, merge=merge)


def _name_base(job: "Job", model: Any, carries: carried.CarriedState) -> None:
    """Checkpoints then hold only the adapter, and `from_pretrained` finds the base of its export."""
    name = place = str(job.source.weights)
    revision = None
    if not is_local(shown := job.source.origins["weights"]) and "@" in shown:  # On the hub, at one commit.
        name, (place, _, revision) = shown, shown.partition("@")
    carries.base = {"name": name, "weights": from_coordinator(lambda: fingerprint(carries.weight_files))}
    config = model.active_peft_config
    config.base_model_name_or_path, config.revision = place, revision


def _add_tokenizer(job: "Job", carries: carried.CarriedState) -> None:
    """The one that the data is read with, which need not be that of the weights."""
    source, tokenizer = job.source, job.training.tokenizer
    pretrained = bool(carries.record.get("tensors"))
    files = {}
    if source.vocabulary and source.vocabulary.has_tokenizer:
        paths = source.side_files().items()
        files = {name: x.read_bytes() for name, x in paths if TOKENIZER.fullmatch(name) or name == GENERATION}
    if job.training.encoder.needs_tokenizer and (not files or getattr(tokenizer, "overridden", False)):
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save(Path(folder))
            saved = [path for path in sorted(Path(folder).rglob("*")) if path.is_file()]
            files = {name: x for name, x in files.items() if name == GENERATION}
            files |= {str(path.relative_to(folder)): path.read_bytes() for path in saved}
    if not files:
        return
    carries.drop_tokenizer()
    carries.add_files(files)
    if source.vocabulary and job.training.encoder.processor:
        theirs = source.vocabulary.side_files().items()
        carries.add_files(
            {name: x.read_bytes() for name, x in theirs if name.endswith("processor_config.json")}
        )
    if job.training.encoder.needs_tokenizer:
        _add_chat_format(job, carries)
    if not pretrained and job.training.encoder.needs_tokenizer:
        # A config class's defaults are the ids of some other tokenizer.
        ids = {
            "bos_token_id": next(iter(tokenizer.begin), None),
            "eos_token_id": next(iter(tokenizer.end), None),
        }
        carries.record["token_ids"] = ids | {"pad_token_id": getattr(tokenizer.loaded, "pad_token_id", None)}


def _add_chat_format(job: "Job", carries: carried.CarriedState) -> None:
    """So that the export is prompted, and stops, as it was trained."""
    tokenizer, day = job.training.tokenizer, job.training.encoder.day
    if tokenizer.overridden:
        carries.record["chat_template"] = job.recipe.torch_5d.chat_template
    if tokenizer.roles and tokenizer.template(day) is None:
        carries.add_files({CHAT_TEMPLATE: chat.plain_template(tokenizer).encode()})
    if tokenizer.roles or tokenizer.overridden or "stop_ids" in carries.record:
        carries.record["stop_ids"] = chat.stop_ids(tokenizer, day)
