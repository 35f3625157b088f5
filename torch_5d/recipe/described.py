"""What a recipe says of its model with no config read. It imports neither torch nor transformers."""

import os
from pathlib import Path
from typing import Any

from torch_5d.checkpoint import manifest
from torch_5d.config.limits import check_sizes
from torch_5d.config.repository import is_local
from torch_5d.recipe.flavors import HUB_CONFIGS, Values, flavor_values
from torch_5d.recipe.keys import Recipe
from torch_5d.weights.errors import CheckpointError


def weights_name(recipe: Recipe) -> str:
    """The folder or hub model whose weights the run starts from, or empty."""
    keys = recipe.checkpoint
    if recipe.torch_5d.lora is not None and (path := initial_checkpoint(recipe)):
        base = origin_of(path).get("base", {}).get("name", "")  # Its adapter's, unless that has been moved.
        return recipe.model.hf_assets_path if is_local(base) and not os.path.isdir(base) else base
    in_hf = keys.initial_load_in_hf and not initial_checkpoint(recipe)
    return keys.initial_load_path or recipe.model.hf_assets_path if in_hf else ""


def initial_checkpoint(recipe: Recipe) -> Path | None:
    """Another run's checkpoint, which this one starts from. A folder with a manifest is always one."""
    keys, path = recipe.checkpoint, Path(recipe.checkpoint.initial_load_path).expanduser()
    if keys.initial_load_path and (not keys.initial_load_in_hf or os.path.isfile(path / manifest.NAME)):
        return path
    return None


def origin_of(checkpoint: Path | None) -> dict[str, Any]:
    """Loading it will say what is wrong with one that cannot be read."""
    try:
        return manifest.Manifest.read(checkpoint).origin if checkpoint else {}
    except CheckpointError:
        return {}


def stored_sources(recipe: Recipe) -> Path:
    """Here each run keeps, under its id, the config and tokenizer that it started from."""
    return Path(recipe.job.dump_folder, "source").expanduser()


def uses_flavor(recipe: Recipe, download: bool) -> bool:
    model, path = recipe.model, Path(recipe.model.hf_assets_path).expanduser()
    if not (model.name or model.flavor) or "model_type" in recipe.torch_5d.config:
        return False
    if not model.hf_assets_path or is_local(model.hf_assets_path):
        return not (model.hf_assets_path and (path / "config.json").is_file())
    return not download


def base_values(recipe: Recipe, download: bool) -> Values | None:
    """What `[torch_5d.config]` lies over, or None if that is a config.json still to be read."""
    model = recipe.model
    if uses_flavor(recipe, download):
        return flavor_values(model.name, model.flavor, recipe.training.seq_len)
    return None if download or is_local(model.hf_assets_path) else HUB_CONFIGS.get(model.hf_assets_path)


def config_values(recipe: Recipe) -> Values | None:
    """The model's config as config.json would have it, less the defaults, or None if it is in such a file."""
    ours = recipe.torch_5d.config
    check_sizes(ours)
    base = {} if "model_type" in ours else base_values(recipe, download=False)
    return None if base is None else base | ours
