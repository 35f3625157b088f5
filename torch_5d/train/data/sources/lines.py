"""Text and JSON Lines files. A mark is a byte offset, and the lines between the shard's start and it."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from torch_5d.train.data.sources import START, BadRecord, Mark, Record, Shard
from torch_5d.train.errors import InputError, RecordError

MAX_LINE = 2**24  # Characters.
PIECE = 2**16  # Characters of a text file that are tokenised at once.
TEXT = (".txt", ".md", ".rst")
JSON_LINES = (".jsonl", ".ndjson", ".json")
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")


def format_of(path: Path) -> str:
    """The suffix, or the one before that of a compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def shards(path: Path, part: int | None) -> list[Shard]:
    """The file whole, or in parts of about `part` bytes. A compressed one cannot be entered midway."""
    whole = part is None or path.suffix.lower() in COMPRESSED
    starts = [0] if part is None or whole else list(range(0, path.stat().st_size, part))
    ranges = [_Range(path, *ends) for ends in zip(starts, [*starts[1:], None], strict=False)]
    return [lines.text if format_of(path) in TEXT else lines.records for lines in ranges]


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


@dataclass(frozen=True)
class _Range:
    """The lines that begin from byte `start` and before byte `stop`."""

    path: Path
    start: int = 0
    stop: int | None = None

    def records(self, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        for line, after in self._lines(mark):
            if line.strip():
                yield Record(partial(_parsed, line), len(line), partial(self._where, after[1])), after

    def text(self, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        lines: list[str] = []
        size, end = 0, mark
        for line, after in self._lines(mark):
            if size >= PIECE:
                yield self._piece(lines, mark, last=False), end
                lines, size, mark = [], 0, end
            lines.append(line)
            size, end = size + len(line), after
        if lines and (mark != START or self.start or any(map(str.strip, lines))):
            yield self._piece(lines, mark, last=self.stop is None), end

    def _piece(self, lines: list[str], mark: Mark, last: bool) -> Record:
        text, first = "".join(lines), mark == START and not self.start
        return Record(lambda: text, len(text), partial(self._where, mark[1] + 1, ", from line "), first, last)

    def _where(self, number: int, link: str = ":") -> str:
        if self.start:
            number += sum(1 for _ in _raw_lines(self.path, 0, self.start))
        return f"{self.path}{link}{number}"

    def _lines(self, mark: Mark) -> Iterator[tuple[str, Mark]]:
        offset, number = mark
        if mark == START and self.start:  # The line that holds the byte before belongs to the range before.
            offset = next(_raw_lines(self.path, self.start - 1, None))[1]
        for line, after in _raw_lines(self.path, offset, self.stop):
            number += 1
            if problem := _problem(line):
                raise RecordError(f"{self._where(number)}: {problem}")
            if line.endswith(("\r", "\r\n")):
                line = line.rstrip("\r\n") + "\n"
            # Files that were joined with `cat` have a BOM on later lines too.
            yield line.removeprefix("\ufeff"), (after, number)


def _raw_lines(path: Path, offset: int, stop: int | None) -> Iterator[tuple[str, int]]:
    """Each line as it is stored, and the offset after it."""
    try:
        # Strict decoding would fail a whole buffer at a time, and not tell which line.
        with _opened(path, offset) as raw, io.TextIOWrapper(raw, "utf-8", "surrogateescape", "") as file:
            while (stop is None or offset < stop) and (line := file.readline(MAX_LINE + 1)):
                offset += len(line) if line.isascii() else len(line.encode(errors="surrogateescape"))
                yield line, offset
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


@contextlib.contextmanager
def _opened(path: Path, offset: int) -> Iterator[IO[bytes]]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": _open_zstd}
    with openers.get(path.suffix.lower(), open)(path, "rb") as file:
        if file.seekable():
            file.seek(offset)
        else:
            while offset and (skipped := len(file.read(min(offset, 2**20)))):
                offset -= skipped
        yield file


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


def _problem(line: str) -> str | None:
    if len(line) > MAX_LINE:
        return f"a line has at most {MAX_LINE:,} characters."
    if "\0" in line:
        return "a NUL, as in UTF-16 or binary data. Use UTF-8 text."
    if not line.isascii() and not is_unicode(line):
        return "this is not UTF-8 text. Save the file as UTF-8."
    return None


def _parsed(line: str) -> dict[str, Any]:
    if line.lstrip().startswith("["):
        raise BadRecord("a JSON array, where each line must be one object. `jq -c '.[]'` converts a file.")
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"not JSON ({reason}). Each line must be one whole object.") from None
    if not isinstance(fields, dict):
        raise BadRecord('each line must be one object, such as {"text": "..."}.')
    return fields
