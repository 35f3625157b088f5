"""Parquet and Arrow files, and Hugging Face data sets. A mark counts the rows that a shard has given."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from torch_5d.core import hf_compat
from torch_5d.recipe.errors import InputError, Interruption
from torch_5d.train.data.sources import Mark, Record, Shard, held

PARQUET = (".parquet", ".pq")
ARROW = (".arrow", ".feather")
_ROWS = 64  # Decoded at once.
_SAVED_SHARDS = 1024  # The most that a data set on disk is cut into.

Rows = Iterator[tuple[Record, Mark]]


def parquet_shards(path: Path, fields: Collection[str], by_group: bool) -> list[Shard]:
    if not by_group:
        return [partial(_parquet_rows, path, fields, None)]
    with _reading(path, "Parquet"), _parquet(path) as file:
        return [partial(_parquet_rows, path, fields, group) for group in range(file.num_row_groups)]


def _parquet_rows(path: Path, fields: Collection[str], only: int | None, mark: Mark) -> Rows:
    with _reading(path, "Parquet"), _parquet(path) as file:
        yield from _groups(file, str(path), fields, only, mark)


def _parquet(source: Any) -> Any:
    import pyarrow.parquet

    # Unbuffered, a row group's whole column would be read at once.
    return pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)


def _groups(file: Any, where: str, fields: Collection[str], only: int | None, mark: Mark) -> Rows:
    """Reads only the columns that are wanted, and no row group before the mark."""
    names, end = file.schema_arrow.names, 0
    columns = [name for name in names if name in fields] or names[:1]
    for group in range(file.num_row_groups if only is None else only + 1):
        start, end = end, end + file.metadata.row_group(group).num_rows
        if end > mark[0] and only in (None, group):
            batches = file.iter_batches(_ROWS, [group], columns, use_threads=False)
            yield from _rows(batches, names, fields, where, start, mark)


def arrow_rows(path: Path, fields: Collection[str], mark: Mark) -> Rows:
    import pyarrow

    with _reading(path, "Arrow"), pyarrow.memory_map(str(path)) as file:
        indexed = file.read(6) == b"ARROW1"  # `datasets` writes the other form, a stream.
        file.seek(0)
        reader = pyarrow.ipc.open_file(file) if indexed else pyarrow.ipc.open_stream(file)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
        yield from _rows(batches, reader.schema.names, fields, str(path), 0, mark)


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} cannot be read as {kind}: {_brief(error)}") from None


def _rows(
    batches: Any, names: list[str], fields: Collection[str], where: str, start: int, mark: Mark
) -> Rows:
    """The rows after the mark, of batches that begin after row `start`."""
    for batch in batches:
        wanted = batch.select([name for name in batch.schema.names if name in fields])
        for first in range(max(mark[0] - start, 0), len(batch), _ROWS):
            part = wanted.slice(first, _ROWS)
            rows = part.to_pylist() if part.num_columns else [{}] * min(_ROWS, len(batch) - first)
            for number, row in enumerate(rows, start + first + 1):
                record = held(row, f"{where}, row {number}")
                yield record._replace(value=partial(_fields, row, part.schema, names)), (number, 0)
        start += len(batch)


def _fields(row: dict[str, Any], schema: Any, names: list[str]) -> dict[str, Any]:
    return dict.fromkeys(names) | {
        column.name: _as_written(row[column.name], column.type) for column in schema
    }


def _as_written(value: Any, kind: Any) -> Any:
    """As in JSON. Arrow gives every object in a column the keys of all, and nulls where it had none."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, dict):
        return {key: _as_written(x, kind.field(key).type) for key, x in value.items() if x is not None}
    if hasattr(kind, "item_type"):
        return {key: _as_written(x, kind.item_type) for key, x in value}
    if isinstance(value, list) and hasattr(kind, "value_type") and value and not isinstance(value[0], int):
        return [_as_written(x, kind.value_type) for x in value]
    return value


def is_saved_dataset(folder: Path) -> bool:
    """Whether `save_to_disk` wrote it."""
    whole = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    return whole or (folder / "dataset_dict.json").is_file()


def saved_shards(folder: Path, split: str, fields: Collection[str]) -> list[Shard]:
    import datasets

    try:
        saved = datasets.load_from_disk(str(folder))
        if isinstance(saved, dict):
            if split not in saved:
                raise ValueError(f"Its splits are {', '.join(saved)}.")
            saved = saved[split]
    except Exception as error:  # Each file system and format raises its own.
        raise InputError(
            f"The split {split!r} of the data set {str(folder)!r} cannot be opened: {_brief(error)}"
        ) from None
    count = max(1, min(len(saved), _SAVED_SHARDS))
    saved = saved.with_format(None).with_format("arrow")  # It may have been saved with a format for tensors.
    return [partial(_saved_rows, saved, count, index, str(folder), fields) for index in range(count)]


def _saved_rows(saved: Any, count: int, index: int, name: str, fields: Collection[str], mark: Mark) -> Rows:
    batches = saved.shard(count, index, contiguous=True).iter(_ROWS) if len(saved) else ()
    return _rows(batches, saved.column_names, fields, f"{name}, shard {index}", 0, mark)


@dataclass(frozen=True)
class Dataset:
    """One split of a data set of the `datasets` library, streamed from the hub or from a folder."""

    name: str
    config: str
    split: str
    fields: Collection[str]
    unordered = False
    streamed = True

    @property
    def names(self) -> list[str]:
        return [f"{self.name} ({', '.join(filter(None, (self.config, self.split)))})"]

    def shards(self, piece: int | None) -> list[Shard]:
        stream, files = self._opened
        if len(files) == stream.num_shards:
            return [
                partial(self._read, index, partial(self._parquet, file)) for index, file in enumerate(files)
            ]
        shards = range(stream.num_shards)
        return [partial(self._read, index, partial(self._streamed, stream, index)) for index in shards]

    @cached_property
    def _opened(self) -> tuple[Any, list[str]]:
        """The stream, and its files if they are Parquet that the data set's card takes as it is."""
        import datasets

        try:
            builder = datasets.load_dataset_builder(self.name, self.config or None)
            stream = builder.as_streaming_dataset(self.split)
        except Exception as error:  # The hub, the file systems and each format raise their own.
            raise InputError(
                f"The split {self.split!r} of the data set {self.name!r} cannot be opened: {_brief(error)} "
                "For files of your own, set dataset_path."
            ) from None
        config = builder.config
        as_stored = builder.name == "parquet" and config.filters is None and config.columns is None
        return stream, list(config.data_files[self.split]) if as_stored else []

    def _read(self, index: int, rows: Any, mark: Mark) -> Rows:
        where, number = f"{self.name}, shard {index}", mark[0]
        try:
            for record, (number, _) in rows(where, mark):
                yield record, (number, 0)
        except Exception as error:
            kind = InputError if isinstance(error, ValueError | TypeError) else Interruption
            raise kind(f"{where} cannot be read after row {number}: {_brief(error)}") from None

    def _parquet(self, url: str, where: str, mark: Mark) -> Rows:
        """Seeks to the mark's row group. `datasets`, given its `state_dict`, reads the file up to there."""
        with hf_compat.open_dataset_file(url) as source, _parquet(source) as file:
            yield from _groups(file, where, self.fields, None, mark)

    def _streamed(self, stream: Any, index: int, where: str, mark: Mark) -> Rows:
        rows = itertools.islice(stream.shard(stream.num_shards, index), mark[0], None)
        for number, row in enumerate(rows, mark[0] + 1):
            wanted = {name: value for name, value in row.items() if name in self.fields}
            fields = dict.fromkeys(row) | {name: _without_nulls(value) for name, value in wanted.items()}
            yield held(wanted, f"{where}, row {number}")._replace(value=fields.copy), (number, 0)


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return [_without_nulls(x) for x in value] if isinstance(value, list) else value


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") + "."
