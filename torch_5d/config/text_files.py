"""The small files that people write: recipes, hardware files and chat templates."""

import tomllib
from pathlib import Path
from typing import Any

MAX_BYTES = 2**20


def read_text(path: Path, name: str, kind: str, error: type[Exception]) -> str:
    """A message calls the file `name`, and files like it `kind`."""
    try:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise error(f"{name} has {size:,} bytes, and {kind} has at most {MAX_BYTES:,}.")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise error(f"{name} is not UTF-8. Save it as UTF-8.") from None
    except OSError as cause:
        raise error(f"{name} cannot be read: {cause.strerror}. Name a file with {kind}.") from None


def read_toml(path: Path, name: str, kind: str, error: type[Exception]) -> dict[str, Any]:
    text = read_text(path, name, kind, error)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        raise error(f"{name} cannot be read as TOML: {cause}.") from None
