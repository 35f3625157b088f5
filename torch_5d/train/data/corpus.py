"""From a recipe's `dataset` and `dataset_path` to the shards of a corpus."""

import math
import re
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

from torch_5d.core.errors import suggest
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import files
from torch_5d.train.data.encoder import fields_of
from torch_5d.train.data.sources import Shard, arrays, lines, pydoc, records, tables

PART = 2**20  # Bytes of a file that shuffling moves as one, while that gives at most MAX_PARTS.
MAX_PARTS = 2**16
CHECKSUM_BYTES, CHECKSUM_BLOCKS = 2**28, 2**8  # Data with more bytes is sampled, in so many blocks.
_C4_SPLITS = {"c4": "train", "c4_validation": "validation"}
_C4_TEST = "tests/assets/c4_test"


class Corpus(Protocol):
    @property
    def unordered(self) -> bool:
        """Whether its shards take a new order in each epoch, shuffled or not."""

    @property
    def streamed(self) -> bool:
        """Whether it may come over the network, so that one rank reads it for all."""

    @property
    def names(self) -> list[str]:
        """Of what is read."""

    def shards(self, piece: int | None) -> list[Shard]:
        """With a `piece`, cut finely for shuffling, and stored tokens into records of that many."""


def open_corpus(
    section: str,
    dataset: str,
    path: str,
    keys: Torch5D,
    vocab_size: int,
    outputs: Collection[Path] = (),
    held_out: Collection[Path] = (),
) -> Corpus:
    """The corpus that `[section]` names. As in torchtitan, a path wins over a name.

    A folder or a glob never gives the run's own `outputs`, or the files that are `held_out`.
    """
    name, fields = dataset.strip().lower(), fields_of(keys)
    split = keys.dataset_split if section == "training" else keys.validation_split
    if name in _C4_SPLITS and (path in ("", "allenai/c4") or Path(path, "en").is_dir()):
        return tables.Dataset(path or "allenai/c4", keys.dataset_config or "en", _C4_SPLITS[name], fields)
    if name == "c4_test" and not path and not Path(path := _C4_TEST).is_dir():
        raise InputError(
            f"{section}.dataset = 'c4_test' is {_C4_TEST} in torchtitan's repository, which is not "
            f"under {Path.cwd()}. Set {section}.dataset_path, or {section}.dataset = 'pydoc'."
        )
    if not path and dataset and tables.is_saved_dataset(Path(dataset).expanduser()):
        path = dataset
    if path:
        found = files.select(f"{section}.dataset_path", path, split, outputs, held_out)
        return Files(found.paths, fields, keys.token_dtype, vocab_size, split, path, found.left_out)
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
    split: str  # Of a saved data set that has several.
    pattern: str  # That named them.
    left_out: tuple[tuple[Path, str], ...]
    unordered = False
    streamed = False

    @property
    def names(self) -> list[str]:
        return [str(path) for path in self.paths]

    @property
    def tokenised(self) -> bool:
        return all(lines.format_of(path) in arrays.ARRAYS for path in self.paths)

    @property
    def named_itself(self) -> bool:
        """Rather than found in a folder or by a glob."""
        root = Path(self.pattern).expanduser()
        if self.pattern == _C4_TEST:
            return True
        return self.paths[0] in (root, Path(f"{root}.bin")) or (root.is_file() and root.suffix == ".idx")

    def shared_with(self, other: "Files") -> list[Path]:
        """Under any name. Two splits of one saved data set share nothing."""
        theirs = {files.identity(path) for path in other.paths}
        apart = self.split != other.split
        shared = [path for path in self.paths if files.identity(path) in theirs]
        return [path for path in shared if not (apart and (path / "dataset_dict.json").is_file())]

    def checksum(self) -> int:
        """Of the files' sizes and bytes, and not of their names."""
        paths = [
            x for path in self.paths for x in (sorted(path.rglob("data-*")) if path.is_dir() else [path])
        ]
        try:
            sizes = [path.stat().st_size for path in paths]
            block = CHECKSUM_BYTES // CHECKSUM_BLOCKS
            stride = block * max(math.ceil(sum(sizes) / CHECKSUM_BYTES), 1)
            crc, start = zlib.crc32(repr(sizes).encode()), 0
            for path, size in zip(paths, sizes, strict=True):
                for offset in range(0 if stride == block else -start % stride, size, stride):
                    with path.open("rb") as file:
                        file.seek(offset)
                        crc = zlib.crc32(file.read(block), crc)
                start += size
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
        return crc

    def shards(self, piece: int | None) -> list[Shard]:
        return [shard for _, shard in self.shards_by_path(piece)]

    def shards_by_path(self, piece: int | None) -> list[tuple[Path, Shard]]:
        try:
            part = self._part() if piece else None
            return [(path, shard) for path in self.paths for shard in self._shards_of(path, piece, part)]
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None

    def _part(self) -> int:
        """A power of two, so that mending a line moves no other file's parts."""
        total = sum(path.stat().st_size for path in self.paths)
        return max(PART, 2 ** (total // MAX_PARTS).bit_length())

    def _shards_of(self, path: Path, piece: int | None, part: int | None) -> list[Shard]:
        suffix = lines.format_of(path)
        if path.is_dir():
            return tables.saved_shards(path, self.split, self.fields)
        if suffix in tables.PARQUET:
            return tables.parquet_shards(path, self.fields, by_group=part is not None)
        if suffix in tables.ARROW:
            return [partial(tables.arrow_rows, path, self.fields)]
        if suffix in arrays.ARRAYS:
            return arrays.shards(path, self.token_dtype, self.vocab_size, piece, part)
        if suffix in records.CSV:
            return [partial(records.csv_rows, path, self.fields)]
        if suffix in records.JSON:
            return records.json_shards(path, part)
        return [each.text for each in lines.ranges(path, part)]
