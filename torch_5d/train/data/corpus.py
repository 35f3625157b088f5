"""From a recipe's `dataset` and `dataset_path` to the shards of a corpus."""

import glob
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from torch_5d.core.errors import suggest
from torch_5d.train.data.encoder import fields_of
from torch_5d.train.data.sources import Shard, arrays, lines, pydoc, tables
from torch_5d.train.errors import InputError
from torch_5d.train.recipe import Torch5D

PART = 2**20  # Bytes of a file that shuffling moves as one, while that gives at most MAX_PARTS.
MAX_PARTS = 2**16
_LINES = lines.TEXT + lines.JSON_LINES
_ALL = _LINES + tables.PARQUET + arrays.ARRAYS
_FORMATS = f"{', '.join(_LINES)}, each also with {', '.join(lines.COMPRESSED)}; .parquet, .bin, .npy"
_ABOUT_DATA = re.compile(r"readme.*|(dataset_infos?|meta|metadata|tokenizer|tokenizer_config)\.json")
_C4_SPLITS = {"c4": "train", "c4_validation": "validation"}
_C4_TEST = "tests/assets/c4_test"


class Corpus(Protocol):
    @property
    def unordered(self) -> bool:
        """Whether its shards take a new order in each epoch, shuffled or not."""

    def shards(self, piece: int | None) -> list[Shard]:
        """With a `piece`, cut finely for shuffling, and stored tokens into records of that many."""


def open_corpus(section: str, dataset: str, path: str, keys: Torch5D, vocab_size: int) -> Corpus:
    """The corpus that `[section]` names. As in torchtitan, a path wins over a name."""
    name, fields = dataset.strip().lower(), fields_of(keys)
    split = keys.dataset_split if section == "training" else keys.validation_split
    if name in _C4_SPLITS and (path in ("", "allenai/c4") or Path(path, "en").is_dir()):
        return tables.Dataset(path or "allenai/c4", keys.dataset_config or "en", _C4_SPLITS[name], fields)
    if name == "c4_test" and not path and not Path(path := _C4_TEST).is_dir():
        raise InputError(
            f"{section}.dataset = 'c4_test' is {_C4_TEST} in torchtitan's repository, which is not "
            f"under {Path.cwd()}. Set {section}.dataset_path, or {section}.dataset = 'pydoc'."
        )
    if path and tables.is_saved_dataset(folder := Path(path).expanduser()):
        return tables.Dataset(str(folder), "", split, fields)
    if path:
        return Files(_files(f"{section}.dataset_path", path), fields, keys.token_dtype, vocab_size)
    if name in pydoc.NAMES:
        return pydoc.PythonDocs(name)
    local = Path(dataset).expanduser()
    if dataset and (local.is_dir() or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", dataset) and not local.exists())):
        return tables.Dataset(str(local), keys.dataset_config, split, fields)
    way_out = f"Set {section}.dataset_path to a file, a folder or a glob"
    if not dataset:
        raise InputError(f"[{section}] has no data. {way_out}.")
    raise InputError(
        f"{section}.dataset = {dataset!r} is not built in. "
        f"{suggest(dataset, [*pydoc.NAMES, *_C4_SPLITS, 'c4_test'])} "
        f"{way_out}, or name a Hugging Face data set as 'owner/name'."
    )


@dataclass(frozen=True)
class Files:
    paths: tuple[Path, ...]
    fields: Collection[str]
    token_dtype: str | None
    vocab_size: int
    unordered = False

    @property
    def tokenised(self) -> bool:
        return all(lines.format_of(path) in arrays.ARRAYS for path in self.paths)

    def shards(self, piece: int | None) -> list[Shard]:
        try:
            part = self._part() if piece else None
            return [shard for path in self.paths for shard in self._shards_of(path, piece, part)]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None

    def _part(self) -> int:
        """A power of two, so that mending a line moves no other file's parts."""
        total = sum(path.stat().st_size for path in self.paths)
        return max(PART, 2 ** (total // MAX_PARTS).bit_length())

    def _shards_of(self, path: Path, piece: int | None, part: int | None) -> list[Shard]:
        if lines.format_of(path) in tables.PARQUET:
            return tables.parquet_shards(path, self.fields, by_group=part is not None)
        if lines.format_of(path) in arrays.ARRAYS:
            return arrays.shards(path, self.token_dtype, self.vocab_size, piece, part)
        return lines.shards(path, part)


def _files(key: str, pattern: str) -> tuple[Path, ...]:
    root = Path(pattern).expanduser()
    matches = [root] if root.exists() else [Path(name) for name in glob.glob(str(root), recursive=True)]
    # Megatron names a pair of files by what their names share.
    matches = matches or [path for path in [Path(f"{root}.bin")] if path.is_file()]
    if not matches:
        raise InputError(f"{key} = {pattern!r} matches no file (looked from {Path.cwd()}).")
    found = set()
    for match in matches:
        if match.is_dir():
            found.update(_inside(match))
        elif match.suffix == ".idx" and match.with_suffix(".bin").is_file():
            found.add(match.with_suffix(".bin"))
        elif _is_readable(match):
            found.add(match)
        else:
            raise InputError(f"{key}: {match} is of no format that we read ({_FORMATS}).")
    if not found:
        raise InputError(f"{key} = {pattern!r} holds no file of a format that we read ({_FORMATS}).")
    return tuple(sorted(found))


def _inside(folder: Path) -> list[Path]:
    """Its text, else its tokens, which beside text are that text again."""
    paths = [folder / name for name in glob.glob("**", root_dir=folder, recursive=True)]
    data = [
        p for p in paths if _is_readable(p) and not p.is_dir() and not _ABOUT_DATA.fullmatch(p.name.lower())
    ]
    return [path for path in data if lines.format_of(path) not in arrays.ARRAYS] or data


def _is_readable(path: Path) -> bool:
    return lines.format_of(path) in _LINES or path.suffix.lower() in _ALL
