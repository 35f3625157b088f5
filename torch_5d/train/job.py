"""Everything about a run that can be checked before a rank starts."""

import os
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from torch_5d.config.source import ModelSource
from torch_5d.export.folder import EXPORT
from torch_5d.recipe import architecture, lora, resuming, trainable, unhonoured
from torch_5d.recipe.described import initial_checkpoint, origin_of, stored_sources, weights_name
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.identity import RANDOM, RunIdentity
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.layout import RecipeLayout, lay_out
from torch_5d.train.data import Data, open_data, prompt_ids
from torch_5d.train.data.preview import image_share
from torch_5d.train.metrics import flops_per_token
from torch_5d.train.sample import MAX_PARAMETERS
from torch_5d.train.schedules import check_warmup
from torch_5d.weights import weight_files

_SAMPLED_ROWS = 8


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    device: str
    layout: RecipeLayout
    source: ModelSource
    resumes: Path | None  # If so, the source's weights have not been fetched.
    stored: dict[str, Any]  # The dtype and shape of each of the starting weights.
    parameters: int
    trained: int  # Of the parameters.
    flops_per_token: int  # Without attention, which depends on the documents.
    training: Data
    validation: Data | None
    prompt: list[int]  # Empty for no sample.
    undecayed: frozenset[str]
    # Folders, each None if the run has no use for it.
    tensorboard: Path | None
    checkpoints: Path | None
    export: Path | None
    traces: Path | None
    warnings: list[str]

    @property
    def config(self) -> PreTrainedConfig:
        return self.source.config

    @property
    def locked(self) -> list[Path]:
        """The folders that no other job may write to meanwhile."""
        saved = None if self.recipe.checkpoint.load_only else self.checkpoints
        dump = Path(self.recipe.job.dump_folder).expanduser()
        if saved and not saved.resolve().is_relative_to(dump.resolve()):
            return [dump, saved]
        return [dump] if saved or self.export else []

    def identity(self) -> RunIdentity:
        """Of a new run. It reads samples of all starting weights, so one rank should call it."""
        known, pretrained, tokenizer = self.source.identity(), self.source.pretrained, self.training.tokenizer
        start = weights_name(self.recipe) or RANDOM
        weights: str | None = None
        if path := initial_checkpoint(self.recipe):
            saved = resuming.Saved.if_readable(path)
            start, weights = self.recipe.checkpoint.initial_load_path, saved.id if saved else None
        elif pretrained and pretrained.has_weights:
            weights = known["weights"]
        return RunIdentity(
            config=known["config"],
            start=start,
            weights=weights,
            seed=self.recipe.debug.seed,
            tokenizer=tokenizer.fingerprint if self.training.encoder.needs_tokenizer else None,
            data=self.training.fingerprint,
            learnt_tokenizer=tokenizer.backend.to_str() if tokenizer.learnt else None,
            lora=lora.identity_of(self.recipe.torch_5d.lora),
        )


def prepare(recipe: Recipe, left: dict[str, Any], world_size: int, device: str, local_ranks: int = 0) -> Job:
    """Checks the recipe against the world, the model and the start of the data. `left` is not honoured."""
    unhonoured.refuse_decisive(left)
    warnings = unhonoured.warnings(left)
    for key in ("offload_optimizer", "moments_dtype"):
        if getattr(recipe.torch_5d, key) and recipe.optimizer.name != "AdamW":
            raise InputError(f"torch_5d.{key} has no {recipe.optimizer.name}. Use optimizer.name = 'AdamW'.")
    layout = lay_out(recipe, world_size)
    check_warmup(layout.rows * layout.data_size, recipe.torch_5d)
    checkpoints = _checkpoints(recipe)
    resumed = resuming.resumed(recipe, checkpoints)
    earlier = resumed or _initial_checkpoint(recipe)
    stored, resumes = (source_folder(recipe, resumed.run), resumed.path) if resumed else (None, None)
    source = architecture.source_of(recipe, stored=stored, resumes=resumes)
    config = source.config
    warnings += architecture.notes(recipe)
    forms = _stored_forms(source, resumes or initial_checkpoint(recipe))
    model = trainable.empty_model(recipe, config, forms)
    if device == "cpu":
        _check_memory(model, local_ranks / world_size)
    kept = earlier.run.learnt_tokenizer if earlier else None
    training, validation, notes = open_data(recipe, config, source.tokenizer, kept)
    warnings += notes
    if training.encoder.processor and layout.mesh["pp"] > 1 and recipe.torch_5d.image_share is None:
        # Only the first rank may read from the network.
        streamed = any(x.corpus.streamed for x in training.parts)
        share = None if streamed else image_share(training, _SAMPLED_ROWS)
        layout = replace(layout, plan=replace(layout.plan, image_share=share))
    prompt = prompt_ids(recipe.torch_5d.sample_prompt, training)
    if prompt and model.num_parameters() > MAX_PARAMETERS:
        warnings.append(f"No sample is drawn from a model of more than {MAX_PARAMETERS:,} parameters.")
        prompt = []
    if recipe.metrics.enable_wandb:
        import wandb  # noqa: F401  (so that a missing package is found now)
    traced = recipe.profiling
    return Job(
        recipe=recipe,
        device=device,
        layout=layout,
        source=source,
        resumes=resumes,
        stored=forms,
        parameters=model.num_parameters(),
        trained=model.num_parameters(only_trainable=True),
        flops_per_token=flops_per_token(model),
        training=training,
        validation=validation,
        prompt=prompt,
        undecayed=trainable.picked(model, "torch_5d.no_weight_decay", recipe.torch_5d.no_weight_decay),
        tensorboard=_tensorboard(recipe),
        checkpoints=checkpoints,
        export=_folder(recipe, EXPORT, "The export") if recipe.checkpoint.last_save_in_hf else None,
        traces=_folder(recipe, traced.save_traces_folder, "Traces") if traced.enable_profiling else None,
        warnings=warnings,
    )


def source_folder(recipe: Recipe, run: RunIdentity) -> Path:
    """Where a run keeps the config and tokenizer that it started from."""
    return stored_sources(recipe) / run.id


def _stored_forms(source: ModelSource, checkpoint: Path | None) -> dict[str, Any]:
    if not source.weights:
        return origin_of(checkpoint).get("source", {}).get("tensors", {})
    tensors = weight_files.tensors_of(weight_files.open_weights(source.weights))
    return {key: (x.pieces[0].dtype, x.shape) for key, x in tensors.items()}


def _check_memory(model: PreTrainedModel, share: float) -> None:
    """At the least, this machine holds its `share` of the weights, and the trained ones' state."""
    # That is a gradient and two moments.
    needed = share * sum(weight.nbytes * (1 + 3 * weight.requires_grad) for weight in model.parameters())
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InputError(
            f"Training {model.num_parameters():,} parameters takes at least {needed / 2**30:,.0f} GiB here, "
            f"and the machine has {present / 2**30:,.0f}. Try --shrink, or torch-5d dry-run."
        )


def _tensorboard(recipe: Recipe) -> Path | None:
    if not recipe.metrics.enable_tensorboard:
        return None
    folder = _folder(recipe, recipe.metrics.save_tb_folder, "TensorBoard's files")
    # Imported here so that forked ranks share the import, and a missing package is found now.
    import torch.utils.tensorboard  # noqa: F401

    return folder / f"{datetime.now():%Y%m%d-%H%M%S}"


def _initial_checkpoint(recipe: Recipe) -> resuming.Saved | None:
    if (start := initial_checkpoint(recipe)) is None:
        return None
    saved = resuming.Saved.if_readable(start)
    if saved is None and ((start / "config.json").is_file() or not start.is_dir()):
        raise InputError(
            f"checkpoint.initial_load_path = {recipe.checkpoint.initial_load_path!r} is no checkpoint's "
            "folder. For a model in Hugging Face's format, set checkpoint.initial_load_in_hf = true."
        )
    if saved and saved.run.start and bool(saved.run.lora) != (recipe.torch_5d.lora is not None):
        has, merge = ("a", " --merge") if saved.run.lora else ("no", "")
        raise InputError(
            f"{start} cannot start this run: it has {has} LoRA adapter. Make a model of it with "
            f"torch-5d export{merge}, and start from that with checkpoint.initial_load_in_hf = true."
        )
    if saved and (found := saved.run.adapter_differences(lora.identity_of(recipe.torch_5d.lora))):
        raise InputError(f"{start} cannot start this run: {found[0]}. Give [torch_5d.lora] its values.")
    return saved


def _checkpoints(recipe: Recipe) -> Path | None:
    keys = recipe.checkpoint
    if not keys.enable:
        if keys.load_step != -1:
            raise InputError("checkpoint.load_step needs checkpoint.enable = true.")
        return None
    return _folder(recipe, keys.folder, None if keys.load_only else "Checkpoints")


def _folder(recipe: Recipe, name: str, written: str | None) -> Path:
    """A folder in the dump folder, and what will be written there."""
    folder = Path(recipe.job.dump_folder, name).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if written and not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"{written} cannot be written under {existing}. Change job.dump_folder.")
    return folder
