"""Writes files: any text, and TOML, for which the standard library has only a reader."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_5d.core.errors import PlanError


def require_folder(path: str | os.PathLike[str]) -> None:
    if os.path.isdir(path) or not os.path.isdir(Path(path).parent):
        raise PlanError(f"Cannot write {os.fspath(path)!r}. Name a file in a folder that exists.")


def save(path: str | os.PathLike[str], content: str) -> None:
    try:
        Path(path).write_text(content, encoding="utf-8", errors="replace")
    except OSError as error:
        raise PlanError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from None


def as_toml(notes: Sequence[str], table: Mapping[str, Any]) -> str:
    """Values of `None` are left out."""
    return "".join(f"{line}\n" for line in [*(f"# {note}" for note in notes), *_lines(table, "")])


def _lines(table: Mapping[str, Any], prefix: str) -> list[str]:
    plain, tables = [], []
    for key, value in table.items():
        name = prefix + _key(key)
        if isinstance(value, Mapping):
            tables += ["", f"[{name}]", *_lines(value, f"{name}.")]
        elif isinstance(value, list) and value and all(isinstance(x, Mapping) for x in value):
            tables += [line for x in value for line in ("", f"[[{name}]]", *_lines(x, f"{name}."))]
        elif value is not None:
            plain.append(f"{_key(key)} = {_literal(value)}")
    return plain + tables


def _key(key: Any) -> str:
    return key if str(key).isidentifier() and key.isascii() else _literal(str(key))


def _literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    # JSON's strings and numbers are TOML's, but for DEL and the infinities.
    text = repr(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False, default=str)
    return text.replace("\x7f", "\\u007f")
