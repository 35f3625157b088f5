"""What a command's MODEL or RECIPE argument names."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from torch_5d.train import architecture, unhonoured
from torch_5d.train.described import is_local
from torch_5d.train.errors import InputError
from torch_5d.train.flavors import HUB_CONFIGS
from torch_5d.train.reader import MAX_BYTES, read_recipe, shipped
from torch_5d.train.recipe import Recipe


@dataclass(frozen=True)
class Subject:
    config: PreTrainedConfig
    recipe: Recipe | None
    warnings: list[str]


def open_subject(source: str, overrides: Mapping[str, str] | None = None) -> Subject:
    """A hub name, a folder, a config.json, a recipe's file or a shipped name. No code in it is run."""
    path = Path(source).expanduser()
    is_config = path.suffix.lower() == ".json" or (path.is_dir() and (path / "config.json").is_file())
    if not is_config and (path.is_file() or path.suffix.lower() == ".toml" or source.lower() in shipped()):
        return open_recipe(source, overrides or {})
    if overrides:
        raise InputError(f"--{next(iter(overrides))} overrides a key of a recipe, and {source!r} is a model.")
    if is_config or is_local(source):
        values = _read(path if path.suffix.lower() == ".json" else path / "config.json")
    else:
        values = HUB_CONFIGS.get(source) or _fetched(source)
    return Subject(architecture.config_from(values, {}), None, [])


def open_recipe(source: str, overrides: Mapping[str, str]) -> Subject:
    """Keys that we do not honour are named, and none is refused."""
    recipe, left = read_recipe(source, overrides)
    config = architecture.config_of(recipe, download=False)
    return Subject(config, recipe, unhonoured.warnings(left) + architecture.notes(recipe, download=False))


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}. Name a config.json, its folder, a hub model or a recipe.")
    if (size := path.stat().st_size) > 16 * MAX_BYTES:
        raise InputError(f"{path} has {size:,} bytes, and a config has at most {16 * MAX_BYTES:,}.")
    try:
        values = json.loads(path.read_bytes(), object_hook=_special_float)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read as JSON: {error}.") from None
    if not isinstance(values, dict) or "model_type" not in values:
        raise InputError(f"{path} has no model_type. Name the config.json of a transformers model.")
    return values


def _special_float(table: dict[str, Any]) -> Any:
    """transformers writes an infinity as a table."""
    return float(table["__float__"]) if table.keys() == {"__float__"} else table


def _fetched(name: str) -> dict[str, Any]:
    try:
        values, _ = PreTrainedConfig.get_config_dict(name)
    except (OSError, ValueError) as error:
        values, reason = {}, architecture.one_line(error)[:120]
    else:
        reason = "It has no config.json with a model_type"
    if "model_type" not in values:
        raise InputError(
            f"{name!r} is no file, folder or shipped recipe ({', '.join(shipped())}), and no model that the "
            f"hub gives: {reason}"
        )
    return values
