"""The transformers model that a recipe describes, and where its weights are."""

from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from torch_5d.core.errors import suggest
from torch_5d.train.errors import InputError
from torch_5d.train.recipe import Recipe


def assets_of(recipe: Recipe) -> str:
    return _folder_or_name("model.hf_assets_path", recipe.model.hf_assets_path)


def config_of(recipe: Recipe) -> PreTrainedConfig:
    """`[torch_5d.config]`: alone if it has a `model_type`, else laid over the assets' config.json."""
    ours = dict(recipe.torch_5d.config)
    values = {} if "model_type" in ours else _stored_config(assets_of(recipe))
    model_type = str(ours.pop("model_type", values.pop("model_type", ""))).lower()
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, CONFIG_MAPPING.keys())
        hint = hint if len(hint) < 80 else "Use the model_type of a config.json, such as 'llama'."
        raise InputError(f"transformers has no model_type {model_type!r}. {hint}")
    try:
        stock = AutoConfig.for_model(model_type, **values)
        known = [*stock.to_dict(), *stock.attribute_map]
        # transformers would keep a misspelt key, and build the default in its place.
        if unknown := [key for key in ours if key not in known]:
            raise InputError(f"Unknown key 'torch_5d.config.{unknown[0]}'. {suggest(unknown[0], known)}")
        return AutoConfig.for_model(model_type, **(values | ours))
    except InputError:
        raise
    except Exception as error:  # Each config class validates in its own way.
        raise InputError(f"The model's config is not valid: {_one_line(error)}") from None


def empty_model(config: PreTrainedConfig, dtype: str) -> PreTrainedModel:
    """The model on the meta device."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    except Exception as error:
        raise InputError(f"transformers cannot build this {config.model_type}: {_one_line(error)}") from None


def weights_of(recipe: Recipe) -> str | None:
    """The folder or hub name to start from, or None for the model's initialiser."""
    checkpoint = recipe.checkpoint
    if not checkpoint.initial_load_in_hf:
        if checkpoint.initial_load_path:
            raise InputError(
                "checkpoint.initial_load_path is read only in Hugging Face's format. "
                "Set checkpoint.initial_load_in_hf = true."
            )
        return None
    given = _folder_or_name("checkpoint.initial_load_path", checkpoint.initial_load_path)
    if not (source := given or assets_of(recipe)):
        raise InputError("checkpoint.initial_load_in_hf needs initial_load_path or model.hf_assets_path.")
    if single := _file(source, "model.safetensors"):
        return str(Path(single).parent)  # Fetched once, so that no rank asks the hub again.
    if not _file(source, "model.safetensors.index.json"):
        raise InputError(f"{source!r} has neither model.safetensors nor model.safetensors.index.json.")
    return source


def _folder_or_name(key: str, source: str) -> str:
    path = Path(source).expanduser()
    if source and path.is_dir():
        return str(path)
    if path.is_file() or source.startswith((".", "/", "~")) or source.count("/") > 1:
        raise InputError(f"{key} = {source!r} is no folder (looked from {Path.cwd()}).")
    return source


def _stored_config(assets: str) -> dict[str, Any]:
    way_out = "Name a folder or hub model that has one, or describe the model in [torch_5d.config]."
    if not assets:
        raise InputError("The recipe has no model. Set model.hf_assets_path, or torch_5d.config.model_type.")
    try:
        values, _ = PreTrainedConfig.get_config_dict(assets)
    except (OSError, ValueError) as error:
        raise InputError(f"model.hf_assets_path = {assets!r}: {_one_line(error)}") from None
    if "model_type" not in values:
        raise InputError(f"model.hf_assets_path = {assets!r} has no config.json with a model_type. {way_out}")
    return values


def _file(source: str, name: str) -> str | None:
    try:
        return cached_file(source, name)
    except OSError:
        return None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
