"""What a command's MODEL or RECIPE argument names. transformers is imported only when it is needed."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch_5d.train import unhonoured
from torch_5d.train.described import is_local
from torch_5d.train.errors import InputError
from torch_5d.train.flavors import HUB_CONFIGS
from torch_5d.train.reader import MAX_BYTES, read_recipe, shipped
from torch_5d.train.recipe import Recipe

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
    from torch_5d.train import architecture

    return Subject(architecture.config_from(values, {}), None, [])


def open_recipe(source: str, overrides: Mapping[str, str]) -> Subject:
    """Keys that we do not honour are named, and none is refused."""
    recipe, left = read_recipe(source, overrides)
    from torch_5d.train import architecture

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
    if path.suffix.lower() == ".json":
        return _read(path)
    return _read(path / "config.json") if is_local(source) else HUB_CONFIGS.get(source) or _fetched(source)


def _read(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise InputError(f"There is no file {path}. Name a config.json, its folder, a hub model or a recipe.")
    if (size := path.stat().st_size) > 16 * MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and a config has at most {16 * MAX_BYTES:,}.")
    try:
        values = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict) or "model_type" not in values:
        raise InputError(f"{path} has no model_type. Name the config.json of a transformers model.")
    return values


def _special_float(table: dict[str, Any]) -> Any:
    """transformers writes an infinity as a table."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _fetched(name: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    try:
        values, _ = PreTrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        values, reason = {}, " ".join(str(error).split())[:120]
    else:
        reason = "It has no config.json with a model_type"
    if "model_type" not in values:
        raise InputError(
            f"{name!r} is no file, folder or shipped recipe ({', '.join(shipped())}), and no model that the "
            f"hub gives: {reason}"
        )
    return values
