"""What an export may replace in its folder. Its safetensors headers say which run wrote it, and what else."""

import contextlib
import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch_5d.config.repository import ADAPTER, CONFIG, GENERATION, TOKENIZER, read_header
from torch_5d.core.errors import PlanError
from torch_5d.weights.errors import CheckpointError, some

_MARK = "torch_5d"
_MODEL = re.compile(r"(pytorch_)?model([.-].*)?\.(safetensors|bin)(\.index\.json)?")
_ADAPTER = re.compile(r"adapter_(model\.(safetensors|bin)|config\.json)")
_UNREADABLE = (PlanError, OSError, KeyError, TypeError, ValueError)


def mark(
    origin: Mapping[str, Any], written: Collection[str], side_files: Mapping[str, int]
) -> dict[str, str]:
    """A header's metadata. `side_files` have their CRC-32, by which the user's later changes are known."""
    owner = {"run": origin["run"], "script": origin.get("script")}
    return {_MARK: json.dumps(owner | {"written": sorted(written), "side_files": dict(side_files)})}


def _is_same_run(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    a, b = one.get("script"), other.get("script")
    return one["run"] == other["run"] or bool(a and b and a[0] == b[0] and a[1] != b[1])


class Target:
    """Raises `CheckpointError` if the folder holds a model that is not this run's export, unless `force`."""

    def __init__(
        self,
        folder: Path,
        origin: Mapping[str, Any],
        writes: Collection[str],
        shapes: Iterable[Sequence[int]],
        force: bool,
    ) -> None:
        """The export `writes` these files, with tensors of these `shapes`."""
        self.folder, self.whole_model = folder, not any(name.endswith(ADAPTER) for name in writes)
        present = [path.name for path in folder.glob("*") if path.is_file()]
        self.present = present + [name for name in writes if "/" in name and (folder / name).is_file()]
        self.ours: set[str] = set()
        for name in (name for name in self.present if name.endswith(".safetensors")):
            self.ours |= self._written_with(name, origin)
        self.foreign = sorted(name for name in self.present if name not in self.ours and _is_model(name))
        is_source = str(folder.resolve()) == origin.get("source", {}).get("folder")
        if origin.get("unmarked") and not is_source and self._is_unmarked_export(shapes):
            self.ours, self.foreign = self.ours | {*self.foreign, GENERATION}, []
        if self.foreign and not force:
            raise CheckpointError(
                f"{folder} holds a model or an adapter that this run did not export ({some(self.foreign)}). "
                "Name another folder, or force it (force=True, or --force) to replace that."
            )

    def _written_with(self, name: str, origin: Mapping[str, Any]) -> set[str]:
        with contextlib.suppress(*_UNREADABLE):
            found = json.loads(read_header(self.folder / name).metadata[_MARK])
            if _is_same_run(found, origin):
                named = {x for x in (*found["written"], *found["side_files"]) if self._is_inside(x)}
                changed = {
                    x
                    for x, crc in found["side_files"].items()
                    if x in named - self.ours and self._crc(x) != crc
                }
                return {name} | (named - changed)
        return set()

    def _is_unmarked_export(self, shapes: Iterable[Sequence[int]]) -> bool:
        """Of this model, from before exports named their run. safetensors' own writer sorts by name."""
        found, orders = Counter[tuple[int, ...]](), defaultdict(list)
        try:
            for name in (name for name in self.foreign if not name.endswith(".json")):
                if _MARK in (header := read_header(self.folder / name)).metadata:
                    return False
                for key, entry in header.tensors.items():
                    found[tuple(entry["shape"])] += 1
                    orders[name, entry["dtype"]].append(key)
        except _UNREADABLE:
            return False
        return found <= Counter(map(tuple, shapes)) and any(keys != sorted(keys) for keys in orders.values())

    def _is_inside(self, name: str) -> bool:
        return not Path(name).anchor and ".." not in Path(name).parts and (self.folder / name).is_file()

    def _crc(self, name: str) -> int:
        return zlib.crc32((self.folder / name).read_bytes())

    def to_write(self, side_files: Mapping[str, bytes]) -> dict[str, bytes]:
        """A file that the user put there stays, and with a tokenizer of theirs none of ours is mixed."""
        theirs = set() if self.foreign else set(self.present) - self.ours
        has_tokenizer = any(map(TOKENIZER.fullmatch, theirs))
        return {
            name: content
            for name, content in side_files.items()
            if name not in theirs and not (has_tokenizer and TOKENIZER.fullmatch(name))
        }

    def remove_stale(self, written: Collection[str]) -> None:
        """All that would be loaded along with the new files. An adapter leaves its base model in place."""
        stale = self.ours | {x for x in self.foreign if self.whole_model or _ADAPTER.fullmatch(x)}
        if self.foreign and self.whole_model:
            replaced = any(map(TOKENIZER.fullmatch, written))
            stale |= {x for x in self.present if x == GENERATION or (replaced and TOKENIZER.fullmatch(x))}
        for name in stale - set(written):
            (self.folder / name).unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # An adapter's own folder, if that is now empty.
                if "/" in name:
                    (self.folder / name).parent.rmdir()


def _is_model(name: str) -> bool:
    name = Path(name).name
    return name == CONFIG or bool(_MODEL.fullmatch(name) or _ADAPTER.fullmatch(name))
