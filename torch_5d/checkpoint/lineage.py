"""Where a checkpoint stands in the history of its run. It is kept in the checkpoint's `extra`."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from torch_5d.checkpoint import origin
from torch_5d.checkpoint.manifest import Manifest

_KEY = "torch_5d.lineage"


@dataclass(frozen=True)
class Lineage:
    """A checkpoint that was saved without one has the defaults, and is placed by its time and step."""

    serial: int = 0  # Counts the saves to a folder, since the clocks of machines differ.
    parent_serial: int | None = None  # Of the checkpoint that this one was trained from.
    parent_step: int | None = None  # Its step. -1 makes no other checkpoint in the folder an ancestor.
    sound_step: int | None = None  # The latest ancestor from which training went on soundly.

    def as_extra(self) -> dict[str, Any]:
        return {_KEY: asdict(self)}

    @staticmethod
    def of(record: Manifest) -> "Lineage":
        stored = extra_item(record, _KEY) or {}
        return Lineage(**{key.name: stored[key.name] for key in fields(Lineage) if key.name in stored})


def extra_item(record: Manifest, key: str) -> Any:
    """An item of a checkpoint's `extra` that holds no tensor, or None. No shard is read."""
    items = record.extra.get("dict", {}) if isinstance(record.extra, dict) else {}
    return origin.decoded(items.get(key))
