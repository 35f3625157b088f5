"""The keys of a recipe as text, for `--help`."""

import json
from dataclasses import fields
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, is_typeddict

from torch_5d.config.options import HELP, RECIPE_KEYS
from torch_5d.recipe.keys import Recipe

_SCALARS = {bool: "true|false", int: "N", float: "X", str: "TEXT"}
_MEANINGS = {key: HELP[name] for name, key in RECIPE_KEYS.items()} | {
    "torch_5d.config": "transformers' config values, as in --torch_5d.config.vocab_size 50000",
    "torch_5d.lora": "arguments of PEFT's LoraConfig, as in --torch_5d.lora.r 16",
    "torch_5d.epochs": "in place of training.steps",
    "torch_5d.freeze": "patterns of the names of weights or modules",
}


def listing() -> str:
    lines = []
    for section in fields(Recipe):
        kind: Any = section.type
        lines.append(f"\n[{section.name}]")
        for key in fields(kind):
            name, default = f"{section.name}.{key.name}", getattr(kind(), key.name)
            notes = [] if default in (None, "", (), {}) else [f"default: {json.dumps(default)}"]
            notes += [_MEANINGS[name]] if name in _MEANINGS else []
            lines.append(f"  --{name} {_values(key.type)}  ".ljust(64) + "; ".join(notes))
    return "\n".join(line.rstrip() for line in lines)


def _values(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType, Annotated):
        return _values(arguments[0])
    if origin is Literal:
        return "|".join(arguments)
    if origin is tuple:
        return f"[{_values(arguments[0])}, ...]"
    return f"{{{', '.join(kind.__annotations__)}}}" if is_typeddict(kind) else _SCALARS.get(kind, "TABLE")
