"""Everything about a run that can be checked before a rank starts."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from torch_5d.train import architecture, optimizer, unhonoured
from torch_5d.train.batch_size import check_warmup
from torch_5d.train.data import Data, open_data, prompt_ids
from torch_5d.train.errors import InputError
from torch_5d.train.layout import Layout, lay_out
from torch_5d.train.metrics import flops_per_token
from torch_5d.train.recipe import Recipe
from torch_5d.train.sample import MAX_PARAMETERS

MAX_BLOCKS = 4096
EXPORT = "hf"  # In the dump folder.


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    device: str
    layout: Layout
    config: PreTrainedConfig
    weights: str | None
    parameters: int
    flops_per_token: int
    training: Data
    validation: Data | None
    prompt: list[int]  # Empty for no sample.
    undecayed: frozenset[str]
    # Folders, each None if the run has no use for it.
    board: Path | None
    checkpoints: Path | None
    export: Path | None
    traces: Path | None
    warnings: list[str]


def prepare(recipe: Recipe, left: dict[str, Any], world_size: int, device: str, local_ranks: int = 0) -> Job:
    """Checks the recipe against the world, the model and the start of the data. `left` is not honoured."""
    unhonoured.refuse_decisive(left)
    warnings = unhonoured.warnings(left)
    if recipe.torch_5d.offload_optimizer and recipe.optimizer.name != "AdamW":
        raise InputError(
            f"torch_5d.offload_optimizer has no {recipe.optimizer.name}. Use optimizer.name = 'AdamW'."
        )
    layout = lay_out(recipe, world_size)
    check_warmup(layout.rows * layout.data_size, recipe.torch_5d)
    config = architecture.config_of(recipe)
    warnings += architecture.notes(recipe)
    weights = architecture.weights_of(recipe)
    if (blocks := getattr(config.get_text_config(), "num_hidden_layers", 0)) > MAX_BLOCKS:
        raise InputError(f"The model has {blocks:,} layers, and the limit is {MAX_BLOCKS:,}.")
    model = architecture.empty_model(config, recipe.training.dtype)
    if device == "cpu":
        _check_memory(model, local_ranks / world_size)
    training, validation, notes = open_data(recipe, config, architecture.assets_of(recipe))
    warnings += notes
    prompt = prompt_ids(recipe.torch_5d.sample_prompt, training)
    if prompt and model.num_parameters() > MAX_PARAMETERS:
        warnings.append(f"No sample is drawn from a model of more than {MAX_PARAMETERS:,} parameters.")
        prompt = []
    traced = recipe.profiling
    return Job(
        recipe=recipe,
        device=device,
        layout=layout,
        config=config,
        weights=weights,
        parameters=model.num_parameters(),
        flops_per_token=flops_per_token(model, training.length),
        training=training,
        validation=validation,
        prompt=prompt,
        undecayed=optimizer.undecayed(model, recipe.torch_5d.no_weight_decay),
        board=_board(recipe),
        checkpoints=_checkpoints(recipe),
        export=_folder(recipe, EXPORT, "The export") if recipe.checkpoint.last_save_in_hf else None,
        traces=_folder(recipe, traced.save_traces_folder, "Traces") if traced.enable_profiling else None,
        warnings=warnings,
    )


def _check_memory(model: PreTrainedModel, share: float) -> None:
    """At the least, this machine holds its `share` of the weights, their gradients and two moments."""
    needed = 4 * share * sum(weight.nbytes for weight in model.parameters())
    if needed > (present := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise InputError(
            f"Training {model.num_parameters():,} parameters takes at least {needed / 2**30:,.0f} GiB here, "
            f"and the machine has {present / 2**30:,.0f}. Try --shrink, or torch-5d dry-run."
        )


def _board(recipe: Recipe) -> Path | None:
    if not recipe.metrics.enable_tensorboard:
        return None
    folder = _folder(recipe, recipe.metrics.save_tb_folder, "TensorBoard's files")
    # Imported here so that forked ranks share the import, and a missing package is found now.
    import torch.utils.tensorboard  # noqa: F401

    return folder / f"{datetime.now():%Y%m%d-%H%M%S}"


def _checkpoints(recipe: Recipe) -> Path | None:
    keys = recipe.checkpoint
    if keys.initial_load_path and not keys.initial_load_in_hf:
        start = Path(keys.initial_load_path).expanduser()
        if (start / "config.json").is_file() or not start.is_dir():
            raise InputError(
                f"checkpoint.initial_load_path = {keys.initial_load_path!r} is no checkpoint's folder. For a "
                "model in Hugging Face's format, set checkpoint.initial_load_in_hf = true."
            )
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
