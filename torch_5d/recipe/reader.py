"""Reads a recipe: a TOML file or a shipped name, then the command line's overrides."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch_5d.config.text_files import read_toml
from torch_5d.core.errors import suggest_key
from torch_5d.recipe import unhonoured
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.values import Typed, checked

_SHIPPED = Path(__file__).parent / "recipes"
_CONFIG, _LORA = "torch_5d.config", "torch_5d.lora"  # Their keys are transformers' and PEFT's, and not ours.
_PROCESSOR = "torch_5d.image_processor"  # Likewise.
# A recipe has one key of each pair. An override of either replaces the other too.
_ALTERNATIVES = (
    ("training.steps", "torch_5d.epochs"),
    ("training.dataset_path", "torch_5d.mixture"),
    ("training.dataset", "torch_5d.mixture"),
)
_SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Recipe)}
KEYS = {f"{name}.{key.name}": key.type for name, section in _SECTIONS.items() for key in fields(section)}


def shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_SHIPPED.glob("*.toml"))}


def read_recipe(source: str, overrides: Mapping[str, str]) -> tuple[Recipe, dict[str, Any]]:
    """The recipe, and the torchtitan keys in it that we do not honour."""
    stored, typed = read_keys(found(source)), _typed(overrides)
    for pair in _ALTERNATIVES:
        if typed.keys() & pair:
            stored = {key: x for key, x in stored.items() if key not in pair}
    for pair in _ALTERNATIVES:
        if all((stored | typed).get(key) for key in pair):
            raise InputError(f"The recipe has both {pair[0]} and {pair[1]}. Keep one.")
    return _laid_over({name: {} for name in _SECTIONS}, stored | typed)


def overridden(recipe: Recipe, overrides: Mapping[str, str]) -> Recipe:
    return _laid_over(asdict(recipe), _typed(overrides))[0]


def read_keys(path: Path) -> dict[str, Any]:
    """A file's values, unchecked, under names such as `training.steps`."""
    return dict(_flattened(read_toml(path, str(path), "a recipe", InputError)))


def _typed(overrides: Mapping[str, str]) -> dict[str, Typed]:
    """torchtitan switches a key off with `--section.no_key`."""
    typed: dict[str, Typed] = {}
    for key, value in overrides.items():
        plain = key.replace(".no_", ".")
        off = key not in KEYS and plain != key and (plain in KEYS or plain in unhonoured.KEYS)
        typed |= {plain: Typed("false")} if off and value == "true" else {key: Typed(value)}
    return typed


def _laid_over(sections: dict[str, dict[str, Any]], given: dict[str, Any]) -> tuple[Recipe, dict[str, Any]]:
    left = {}
    for key, value in given.items():
        section, _, name = key.partition(".")
        if key.startswith((f"{_CONFIG}.", f"{_PROCESSOR}.")):
            _insert(sections[section], name, value.parsed() if isinstance(value, Typed) else value)
        elif key.startswith(f"{_LORA}."):
            _insert(sections[section], name, _lora_value(value) if isinstance(value, Typed) else value)
        elif key == _CONFIG:
            raise InputError(f"{key} is a table. Set its keys one by one, as {key}.hidden_size.")
        elif key == _PROCESSOR:
            raise InputError(f"{key} is a table. Set its keys one by one, as {key}.max_pixels.")
        elif key in KEYS:
            sections[section][name] = checked(key, value, KEYS[key])
        elif key in unhonoured.KEYS:
            left[key] = value
        else:
            raise InputError(f"Unknown key {key!r}. {suggest_key(key, KEYS, unhonoured.KEYS)}")
    return Recipe(**{name: _SECTIONS[name](**values) for name, values in sections.items()}), left


def _lora_value(value: Typed) -> Any:
    """PEFT would take `q_proj,v_proj` for one regular expression."""
    parsed = value.parsed()
    is_list = isinstance(parsed, str) and re.fullmatch(r"[\w.]+(,[\w.]+)+", parsed)
    return [Typed(item).parsed() for item in parsed.split(",")] if is_list else parsed


def found(source: str) -> Path:
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source.lower() not in shipped():
        raise InputError(f"{source!r} is neither a file nor a shipped recipe ({', '.join(shipped())}).")
    return shipped()[source.lower()]


def _flattened(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict) and prefix + name not in KEYS.keys() - {_CONFIG, _PROCESSOR}:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _insert(table: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(table.get(parent), dict):
            table[parent] = {}
        table = table[parent]
    table[name] = value
