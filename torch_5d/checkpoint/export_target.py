"""What an export may replace in its folder. Its safetensors headers say which run wrote it, and what else."""

import contextlib
import json
import re
import zlib
from collections.abc import Collection, Mapping
from pathlib import Path

from safetensors import SafetensorError, safe_open

from torch_5d.checkpoint.errors import CheckpointError, some
from torch_5d.config.repository import ADAPTER, CONFIG, GENERATION, INDEX, TOKENIZER

_MARK = "torch_5d"
_WEIGHTS = re.compile(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_ADAPTER = re.compile(r"adapter_(model\.(safetensors|bin)|config\.json)")


def mark(run: str, written: Collection[str], side_files: Mapping[str, int]) -> dict[str, str]:
    """A header's metadata. `side_files` have their CRC-32, by which the user's later changes are known."""
    return {_MARK: json.dumps({"run": run, "written": sorted(written), "side_files": dict(side_files)})}


class Target:
    """Raises `CheckpointError` if the folder holds a model that is not this run's export, unless `force`."""

    def __init__(self, folder: Path, run: str, writes: Collection[str], force: bool) -> None:
        self.folder, self.whole_model = folder, not any(name.endswith(ADAPTER) for name in writes)
        present = [path.name for path in folder.glob("*") if path.is_file()]
        self.present = present + [name for name in writes if "/" in name and (folder / name).is_file()]
        self.ours: set[str] = set()
        for name in (name for name in self.present if name.endswith(".safetensors")):
            self.ours |= self._written_with(name, run)
        self.foreign = sorted(name for name in self.present if name not in self.ours and _is_model(name))
        if self.foreign and not force:
            raise CheckpointError(
                f"{folder} holds a model or an adapter that this run did not export ({some(self.foreign)}). "
                "Name another folder, or force it (force=True, or --force) to replace that."
            )

    def _written_with(self, name: str, run: str) -> set[str]:
        with contextlib.suppress(SafetensorError, OSError, KeyError, TypeError, ValueError):
            with safe_open(self.folder / name, framework="pt") as file:
                found = json.loads(file.metadata()[_MARK])
            if found["run"] == run:
                named = {x for x in (*found["written"], *found["side_files"]) if self._is_inside(x)}
                changed = {
                    x
                    for x, crc in found["side_files"].items()
                    if x in named - self.ours and self._crc(x) != crc
                }
                return {name} | (named - changed)
        return set()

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
    is_index = name in (INDEX, "pytorch_model.bin.index.json")
    return name == CONFIG or is_index or bool(_WEIGHTS.fullmatch(name) or _ADAPTER.fullmatch(name))
