"""Writes the planner's files: pages, recipes and hardware."""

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
    import tomlkit  # slow to import

    return "".join(f"# {note}\n" for note in notes) + "\n" * bool(notes) + tomlkit.dumps(_without_none(table))


def _without_none(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_none(x) for key, x in value.items() if x is not None}
    return [_without_none(x) for x in value] if isinstance(value, list | tuple) else value
