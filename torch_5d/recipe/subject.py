"""What a command's MODEL or RECIPE argument names. transformers is imported only when it is needed."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_5d.config.limits import check_sizes
from torch_5d.config.repository import CONFIG, Repository, is_local, read_json
from torch_5d.core.errors import PlanError
from torch_5d.recipe import unhonoured
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.flavors import HUB_CONFIGS
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.reader import read_recipe, shipped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


@dataclass(frozen=True)
class Subject:
    config: "PreTrainedConfig"
    recipe: Recipe | None
    warnings: list[str]


def open_subject(source: str, overrides: Mapping[str, str] | None = None) -> Subject:
    """A hub name, a folder, a config.json, a recipe's file or a shipped name. No code in it is run."""
    if is_recipe(source):
        return open_recipe(source, overrides or {})
    if overrides:
        raise InputError(f"--{next(iter(overrides))} overrides a key of a recipe, and {source!r} is a model.")
    values = model_values(source)
    from torch_5d.recipe import architecture

    return Subject(architecture.config_from(values, {}), None, [])


def open_recipe(source: str, overrides: Mapping[str, str]) -> Subject:
    """Keys that we do not honour are named, and none is refused."""
    recipe, left = read_recipe(source, overrides)
    from torch_5d.recipe import architecture

    config = architecture.config_of(recipe, download=False)
    return Subject(config, recipe, unhonoured.warnings(left) + architecture.notes(recipe, download=False))


def is_recipe(source: str) -> bool:
    path = Path(source).expanduser()
    if path.suffix.lower() == ".json" or os.path.isfile(path / "config.json"):
        return False
    return os.path.isfile(path) or path.suffix.lower() == ".toml" or source.lower() in shipped()


def model_values(source: str) -> dict[str, Any]:
    """What a model's config.json holds."""
    path = Path(source).expanduser()
    is_file = path.suffix.lower() == ".json"
    if (is_file or is_local(source)) and not os.path.isfile(path := path if is_file else path / CONFIG):
        raise InputError(f"There is no file {path}. Name a config.json, its folder, a hub model or a recipe.")
    try:
        values = read_json(path) if is_local(source) else HUB_CONFIGS.get(source) or _fetched(source)
        check_sizes(values)
    except PlanError as error:
        raise InputError(str(error)) from None
    if "model_type" not in values:
        raise InputError(f"{path} has no model_type. Name the config.json of a transformers model.")
    return values


def _fetched(name: str) -> dict[str, Any]:
    try:
        return Repository.open(name).read(CONFIG) or {}
    except PlanError as error:
        hint = "" if "/" in name else f" Nor is it a shipped recipe ({', '.join(shipped())})."
        raise PlanError(f"{error}{hint}") from None
