"""Records in text files: JSON Lines, JSON arrays and CSV."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch_5d.recipe.errors import RecordError
from torch_5d.train.data.sources import START, BadRecord, Mark, Record, Shard, held, lines
from torch_5d.train.data.sources.lines import LineRange, plain, stored_size

JSON = (".jsonl", ".ndjson", ".json")
CSV = (".csv", ".tsv")
_TITLE_LINES = 20  # That may stand above a table's header.
_BETWEEN = re.compile(r"[\s,\ufeff]*")  # The records of an array.
_DECODER = json.JSONDecoder()
_ONE_OBJECT = 'each record must be one object, such as {"text": "..."}.'


def json_shards(path: Path, part: int | None) -> list[Shard]:
    """Only a record on each line can be entered midway."""
    with contextlib.suppress(RecordError):  # Whoever reads the line will meet it.
        starts = (plain(line).strip() for line, _ in LineRange(path).fragments(START, 2**10))
        first = next(filter(None, starts), "")
        if first.startswith("[") or first == "{":
            return [partial(_values, path, first.startswith("["))]
    return [partial(_json_lines, each) for each in lines.ranges(path, part)]


def _json_lines(source: LineRange, mark: Mark) -> Iterator[tuple[Record, Mark]]:
    for stored, after in source.lines(mark):
        if (line := plain(stored)).strip():
            yield Record(partial(_parsed, line), len(line), partial(source.where, after[1])), after


def _parsed(line: str) -> dict[str, Any]:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(f"not JSON ({reason}). Each line must be one whole object.") from None
    if not isinstance(fields, dict):
        raise BadRecord(_ONE_OBJECT)
    return fields


class _Window:
    """The part of a file that is being parsed."""

    def __init__(self, path: Path, mark: Mark) -> None:
        self._fragments = LineRange(path).fragments(mark, lines.PIECE)
        self.text, self.at, self.mark = "", 0, mark

    def extend(self) -> bool:
        """Doubles what is left of it, so that a long record is not parsed many times."""
        parts = [self.text[self.at :]]
        wanted = max(len(parts[0]), lines.PIECE)
        for fragment, _ in self._fragments:
            parts.append(fragment)
            if (wanted := wanted - len(fragment)) <= 0:
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def advance(self, to: int) -> None:
        passed, self.at = self.text[self.at : to], to
        self.mark = self.mark[0] + stored_size(passed), self.mark[1] + passed.count("\n")

    def peek(self) -> str:
        """Passes what stands between records, and gives the next character, if there is one."""
        while True:
            between = _BETWEEN.match(self.text, self.at)
            assert between
            self.advance(between.end())
            if self.at < len(self.text) or not self.extend():
                return self.text[self.at : self.at + 1]


def _values(path: Path, in_array: bool, mark: Mark) -> Iterator[tuple[Record, Mark]]:
    """Objects over any number of lines. `json.load` would hold the whole file on every rank."""
    window = _Window(path, mark)
    inside = in_array and mark != START
    while character := window.peek():
        if character == "[]"[inside]:
            window.advance(window.at + 1)
            inside = not inside
            continue
        where = f"{path}:{window.mark[1] + 1}"
        if character != "{":
            raise RecordError(f"{where}: {_ONE_OBJECT}")
        yield held(_value(window, path), where), window.mark
    if inside:
        raise RecordError(f"{path}:{window.mark[1] + 1}: the array does not end. The file is cut short.")


def _value(window: _Window, path: Path) -> Any:
    while True:
        try:
            value, end = _DECODER.raw_decode(window.text, window.at)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", window.at)
            line = window.mark[1] + window.text.count("\n", window.at, at) + 1
            if len(window.text) - window.at > lines.MAX_LINE or not window.extend():
                raise RecordError(
                    f"{path}:{line}: not JSON ({getattr(error, 'msg', error)}), or a record of more than "
                    f"{lines.MAX_LINE:,} characters."
                ) from None
        else:
            window.advance(end)
            return value


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    spaced: bool  # Whether a space follows each delimiter.
    end: Mark


def csv_rows(path: Path, fields: Collection[str], mark: Mark) -> Iterator[tuple[Record, Mark]]:
    if not (header := _header(path, fields)):
        return
    after = mark = max(mark, header.end)

    def stored() -> Iterator[str]:
        nonlocal after
        for line, after in LineRange(path).lines(mark):  # noqa: B007
            yield line

    csv.field_size_limit(max(csv.field_size_limit(), lines.MAX_LINE))
    where = f"{path}:{mark[1] + 1}"
    try:
        for cells in csv.reader(
            stored(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True
        ):
            if any(map(str.strip, cells)):
                if len(cells) < len(header.names) or any(map(str.strip, cells[len(header.names) :])):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(header.names)}")
                yield held(dict(zip(header.names, cells, strict=False)), where), after
            where = f"{path}:{after[1] + 1}"
    except csv.Error as error:
        raise RecordError(
            f"{where}: not CSV ({error}). Put a cell in quotes if it holds {header.delimiter!r}, a line "
            "break or a quote, and double its own quotes."
        ) from None


def _header(path: Path, fields: Collection[str]) -> _Header | None:
    """The first line that names a field, in any letter case, else the first line."""
    known = {name.lower(): name for name in fields}
    delimiters = "\t,;|" if lines.format_of(path) == ".tsv" else ",;\t|"
    first = None
    for line, after in itertools.islice(LineRange(path).lines(START), _TITLE_LINES):
        if not (line := plain(line).strip("\n")).strip() or len(line) > csv.field_size_limit():
            continue
        headers = [
            _Header(_names(line, x, known), x, 0 < line.count(x) == line.count(f"{x} "), after)
            for x in delimiters
        ]
        header = max(headers, key=lambda x: (sum(name in fields for name in x.names), len(x.names)))
        if twice := [name for name in known.values() if header.names.count(name) > 1]:
            raise RecordError(f"{path}:{after[1]}: the header has {twice[0]!r} twice. Rename one.")
        if any(name in fields for name in header.names):
            return header
        first = first or header
    return first


def _names(line: str, delimiter: str, known: dict[str, str]) -> list[str]:
    names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return [name if name in known.values() else known.get(name.lower(), name) for name in names]
