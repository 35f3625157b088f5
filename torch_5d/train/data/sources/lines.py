"""Text files, whatever they hold: the one place where bytes become text.

A mark is a byte offset, and the lines between the shard's start and it.
"""

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from torch_5d.recipe.errors import InputError, RecordError
from torch_5d.train.data.sources import CONTEXT, START, Mark, Record, Text

MAX_LINE = 2**24  # Characters of a record. Plain text may have lines of any length.
PIECE = 2**16  # Characters of a text file that are tokenised at once.
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")


def format_of(path: Path) -> str:
    """The suffix, or the one before that of a compression."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in COMPRESSED else name).suffix


def ranges(path: Path, part: int | None) -> list["LineRange"]:
    """The file whole, or in parts of about `part` bytes. A compressed one cannot be entered midway."""
    whole = part is None or path.suffix.lower() in COMPRESSED
    starts = [0] if part is None or whole else list(range(0, path.stat().st_size, part))
    return [LineRange(path, *ends) for ends in zip(starts, [*starts[1:], None], strict=False)]


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def stored_size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogateescape"))


def plain(text: str) -> str:
    """With Unix's line ends, and no BOM. Files that were joined with `cat` have one on later lines too."""
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    return text.removeprefix("\ufeff").replace("\n\ufeff", "\n")


@dataclass(frozen=True)
class LineRange:
    """The lines that begin from byte `start` and before byte `stop`."""

    path: Path
    start: int = 0
    stop: int | None = None

    def where(self, number: int, link: str = ":") -> str:
        if self.start:
            number += sum(_ends(line) for line, _ in _stored(self.path, 0, self.start, PIECE))
        return f"{self.path}{link}{number}"

    def lines(self, mark: Mark) -> Iterator[tuple[str, Mark]]:
        """Each line as it is stored."""
        for line, after in self.fragments(mark, MAX_LINE + 1):
            if len(line) > MAX_LINE:
                where = self.where(after[1] + (not _ends(line)))
                raise RecordError(f"{where}: a line has at most {MAX_LINE:,} characters.")
            yield line, (after[0], after[1] + (not _ends(line)))

    def fragments(self, mark: Mark, most: int) -> Iterator[tuple[str, Mark]]:
        """Lines as they are stored, in fragments of at most `most` characters."""
        offset, number = mark
        if mark == START and self.start:  # The line that holds the byte before belongs to the range before.
            rest = _stored(self.path, self.start - 1, None, PIECE)
            stop = self.stop or self.path.stat().st_size
            offset = next((after for line, after in rest if _ends(line) or after >= stop), stop)
        midway = self.stop is not None and self._is_midway(mark)
        for line, after in _stored(self.path, offset, self.stop, most, midway):
            if problem := _problem(line):
                raise RecordError(f"{self.where(number + 1)}: {problem}")
            number += _ends(line)
            yield line, (after, number)

    def text(self, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        """One document, in pieces. Each knows the text around it, so they give the whole's tokens."""
        before = self._before(mark[0])
        pieces = self._pieces(mark)
        following = next(pieces, None)
        while following:
            (text, end), following = following, next(pieces, None)
            first = mark == START and not self.start
            if first and not following and not text.strip():
                return
            last = not following and self._is_last(end)
            piece = Text(text, first, last, before, following[0][:CONTEXT] if following else "")
            where = partial(self.where, mark[1] + 1, ", from line ")
            yield Record(partial(Text._make, piece), len(text), where), end
            before, mark = (before + text[-CONTEXT:])[-CONTEXT:], end

    def _pieces(self, mark: Mark) -> Iterator[tuple[str, Mark]]:
        """A piece ends with a line, unless that is longer than a piece."""
        lines: list[str] = []
        size, split = 0, self._is_midway(mark)
        for line, mark in self.fragments(mark, PIECE):  # noqa: B020
            lines.append(plain(line))
            size += len(lines[-1])
            if size >= PIECE or split or not _ends(line):
                yield "".join(lines), mark
                lines, size = [], 0
            split = not _ends(line)
        if lines:
            yield "".join(lines), mark

    def _is_last(self, end: Mark) -> bool:
        return self.stop is None or end[0] >= self.path.stat().st_size

    def _is_midway(self, mark: Mark) -> bool:
        return mark != START and not self._before(mark[0]).endswith("\n")

    def _before(self, offset: int) -> str:
        """The `CONTEXT` characters before `offset`, where the file has them."""
        if not offset:
            return ""
        characters = _stored(self.path, max(offset - 4 * (CONTEXT + 1), 0), None, most=1)
        return plain("".join(x for x, _ in itertools.takewhile(lambda x: x[1] <= offset, characters)))[
            -CONTEXT:
        ]


def _ends(line: str) -> bool:
    return line.endswith(("\n", "\r"))


def _stored(
    path: Path, offset: int, stop: int | None, most: int, midway: bool = False
) -> Iterator[tuple[str, int]]:
    """Each line in fragments, and the offset after each. `midway` is whether `offset` is within a line."""
    with _opened(path, offset) as file:
        line = file.readline(most)
        while line and (midway or stop is None or offset < stop):
            following = file.readline(most) if len(line) == most and line.endswith("\r") else None
            if following == "\n":  # The limit fell within a CRLF.
                line, following = line + "\n", None
            offset += stored_size(line)
            yield line, offset
            midway, line = not _ends(line), following or file.readline(most)


@contextlib.contextmanager
def _opened(path: Path, offset: int) -> Iterator[IO[str]]:
    openers: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
    openers |= dict.fromkeys((".zst", ".zstd"), _open_zstd)
    try:
        with openers.get(path.suffix.lower(), open)(path, "rb") as file:
            if file.seekable():
                file.seek(offset)
            else:
                while offset and (skipped := len(file.read(min(offset, 2**20)))):
                    offset -= skipped
            # Strict decoding would fail a whole buffer at a time, and not tell which line.
            with io.TextIOWrapper(file, "utf-8", "surrogateescape", "") as text:
                yield text
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _open_zstd(path: Path, mode: str) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(str(path), compression="zstd"))


def _problem(line: str) -> str | None:
    if "\0" in line:
        return "a NUL, as in UTF-16 or binary data. Use UTF-8 text."
    if not line.isascii() and not is_unicode(line):
        return "this is not UTF-8 text. Save the file as UTF-8."
    return None
