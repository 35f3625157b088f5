"""The transformers model that a recipe describes, and where its weights are."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from torch_5d.core.errors import suggest
from torch_5d.train.described import base_values, is_local, uses_flavor
from torch_5d.train.errors import InputError
from torch_5d.train.flavors import flavor_values
from torch_5d.train.recipe import Recipe


class WholeConfig(dict[str, Any]):
    """Values for `[torch_5d.config]` that come from a config and not from a person, so none is misspelt."""


def assets_of(recipe: Recipe) -> str:
    return _folder_or_name("model.hf_assets_path", recipe.model.hf_assets_path)


def config_of(recipe: Recipe, *, download: bool = True) -> PreTrainedConfig:
    """`[torch_5d.config]`: alone if it has a `model_type`, else over the assets' config.json or the flavor.

    Without `download`, the hub is asked only for a model that the recipe describes in no other way.
    """
    ours = recipe.torch_5d.config
    if isinstance(ours, WholeConfig):
        return config_from(ours, {})
    if "model_type" in ours:
        return config_from({}, ours)
    return config_from(base_values(recipe, download) or _stored_config(assets_of(recipe)), ours)


def notes(recipe: Recipe, *, download: bool = True) -> list[str]:
    """Warnings about how the model differs from what the recipe may seem to say."""
    model = recipe.model
    if not (model.name or model.flavor):
        return []
    if not uses_flavor(recipe, download):
        return ["The model is the one in config.json or [torch_5d.config], whatever its name and flavor."]
    values = flavor_values(model.name, model.flavor, recipe.training.seq_len)
    routed = any(key.endswith("_experts") for key in values) and recipe.torch_5d.bias_rate is None
    own = "initialiser and router, and without torchtitan's balancing bias" if routed else "initialiser"
    return [f"The model is transformers' {values['model_type']} in that flavor's sizes, with its own {own}."]


def config_from(stored: Mapping[str, Any], typed: Mapping[str, Any]) -> PreTrainedConfig:
    """`typed` lies over `stored`, and only its keys are checked for spelling."""
    values, ours = copy.deepcopy(dict(stored)), copy.deepcopy(dict(typed))
    model_type = str(ours.pop("model_type", values.pop("model_type", ""))).lower()
    if model_type not in CONFIG_MAPPING:
        hint = suggest(model_type, CONFIG_MAPPING.keys())
        hint = hint if len(hint) < 80 else "Use the model_type of a config.json, such as 'llama'."
        raise InputError(f"transformers has no model_type {model_type!r}. {hint}")
    try:
        stock = AutoConfig.for_model(model_type, **copy.deepcopy(values))
        known = [*stock.to_dict(), *stock.attribute_map, "head_dim"]  # Many read it, and do not declare it.
        # transformers would keep a misspelt key, and build the default in its place.
        if unknown := [key for key in ours if key not in known]:
            raise InputError(f"Unknown key 'torch_5d.config.{unknown[0]}'. {suggest(unknown[0], known)}")
        return AutoConfig.for_model(model_type, **(values | ours))
    except InputError:
        raise
    except Exception as error:  # Each config class validates in its own way.
        raise InputError(f"The model's config is not valid: {one_line(error)}") from None


def empty_model(config: PreTrainedConfig, dtype: str) -> PreTrainedModel:
    """The model on the meta device."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    except Exception as error:
        raise InputError(f"transformers cannot build this {config.model_type}: {one_line(error)}") from None


def weights_of(recipe: Recipe) -> str | None:
    """The folder or hub name to start from, or None for the model's initialiser."""
    checkpoint = recipe.checkpoint
    if not checkpoint.initial_load_in_hf:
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
    if is_local(source):
        raise InputError(f"{key} = {source!r} is no folder (looked from {Path.cwd()}).")
    return source


def _stored_config(assets: str) -> dict[str, Any]:
    way_out = "Name a folder or hub model that has one, or describe the model in [torch_5d.config]."
    if not assets:
        raise InputError("The recipe has no model. Set model.hf_assets_path, or torch_5d.config.model_type.")
    try:
        values, _ = PreTrainedConfig.get_config_dict(assets)
    except (OSError, ValueError) as error:
        raise InputError(f"model.hf_assets_path = {assets!r}: {one_line(error)}") from None
    if "model_type" not in values:
        raise InputError(f"model.hf_assets_path = {assets!r} has no config.json with a model_type. {way_out}")
    return values


def _file(source: str, name: str) -> str | None:
    try:
        return cached_file(source, name)
    except OSError:
        return None


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300]
