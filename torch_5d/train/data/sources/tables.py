"""Parquet files and Hugging Face data sets. A mark counts the rows that a shard has given."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch_5d.train.data.sources import Mark, Record, Shard, held
from torch_5d.train.errors import InputError, Interruption

PARQUET = (".parquet", ".pq")
_ROWS = 64  # Decoded at once.
_SAVED_SHARDS = 1024  # The most that a data set on disk is cut into.


def parquet_shards(path: Path, fields: Collection[str], by_group: bool) -> list[Shard]:
    if not by_group:
        return [partial(_parquet_rows, path, fields, None)]
    with _parquet(path) as file:
        return [partial(_parquet_rows, path, fields, group) for group in range(file.num_row_groups)]


def _parquet_rows(
    path: Path, fields: Collection[str], only: int | None, mark: Mark
) -> Iterator[tuple[Record, Mark]]:
    with _parquet(path) as file:
        columns = [name for name in file.schema_arrow.names if name in fields] or None
        end = 0
        for group in range(file.num_row_groups if only is None else only + 1):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if end <= mark[0] or only not in (None, group):
                continue
            for batch in file.iter_batches(_ROWS, [group], columns, use_threads=False):
                rows = batch.to_pylist() if start + len(batch) > mark[0] else []
                for number, row in enumerate(rows, start + 1):
                    if number > mark[0]:
                        yield held(row, f"{path}, row {number}"), (number, 0)
                start += len(batch)


@contextlib.contextmanager
def _parquet(path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        # Unbuffered, a row group's whole column would be read at once.
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {_brief(error)}") from None


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    whole = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return whole or (folder / "dataset_dict.json").is_file()


@dataclass(frozen=True)
class Dataset:
    """One split of a data set of the `datasets` library, streamed from the hub or from a folder."""

    name: str
    config: str
    split: str
    fields: Collection[str]
    unordered = False

    def shards(self, piece: int | None) -> list[Shard]:
        stream = self._stream()
        return [partial(self._rows, stream, index) for index in range(stream.num_shards)]

    def _stream(self) -> Any:
        import datasets

        try:
            if not is_saved_dataset(Path(self.name)):
                return datasets.load_dataset(self.name, self.config or None, split=self.split, streaming=True)
            saved = datasets.load_from_disk(self.name)
            if isinstance(saved, dict):
                if self.split not in saved:
                    raise ValueError(f"Its splits are {', '.join(saved)}.")
                saved = saved[self.split]
            return saved.to_iterable_dataset(max(1, min(len(saved), _SAVED_SHARDS)))
        except Exception as error:  # The hub, the file systems and each format raise their own.
            raise InputError(
                f"The split {self.split!r} of the data set {self.name!r} cannot be opened: {_brief(error)} "
                "For files of your own, set dataset_path."
            ) from None

    def _rows(self, stream: Any, index: int, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        where, number = f"{self.name}, shard {index}", mark[0]
        try:
            for row in itertools.islice(stream.shard(stream.num_shards, index), number, None):
                number += 1
                wanted = {name: value for name, value in row.items() if name in self.fields}
                yield held(wanted or dict.fromkeys(row), f"{where}, row {number}"), (number, 0)
        except Exception as error:
            kind = InputError if isinstance(error, ValueError | TypeError) else Interruption
            raise kind(f"{where} cannot be read after row {number}: {_brief(error)}") from None


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."
