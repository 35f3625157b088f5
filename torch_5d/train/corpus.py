"""Where text comes from: files, or Python's own documentation."""

import glob
import gzip
import itertools
import json
import random
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from torch_5d.train.errors import InputError
from torch_5d.train.values import chosen

MAX_LINE = 2**24  # Characters.
PIECE = 2**16  # Characters of a text file that are tokenised at once.
_TEXT = (".txt", ".md", ".rst")
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FORMATS = f"{', '.join(_TEXT + _JSON_LINES)}, each also with .gz"


class Piece(NamedTuple):
    """A document, or a part of one too long to hold."""

    text: str
    where: str
    first: bool = True
    last: bool = True


class Corpus(Protocol):
    def read(self, epoch: int) -> Iterator[Piece]: ...


def open_corpus(section: str, dataset: str, path: str, text_key: str) -> Corpus:
    """The corpus that `[section]` names. As in torchtitan, a path wins over a name."""
    if path:
        return Files(_files(f"{section}.dataset_path", path), text_key)
    if not dataset.lower().startswith("pydoc"):
        problem = (
            f"{section}.dataset = {dataset!r} is not built in" if dataset else f"[{section}] has no data"
        )
        raise InputError(f"{problem}. Set {section}.dataset_path to a file, a folder or a glob.")
    name = chosen(f"{section}.dataset", dataset, {name: name for name in ("pydoc", "pydoc_validation")})
    return PythonDocs(held_out=name == "pydoc_validation")


@dataclass(frozen=True)
class Files:
    """A text file is one document, and so is each line of a JSON Lines file."""

    paths: tuple[Path, ...]
    text_key: str

    def read(self, epoch: int) -> Iterator[Piece]:
        for path in self.paths:
            yield from _text(path) if _format(path) in _TEXT else _records(path, self.text_key)


@dataclass(frozen=True)
class PythonDocs:
    """The prose of `help()`'s topics, in documents of a few paragraphs. One in twenty is held out."""

    held_out: bool

    def read(self, epoch: int) -> Iterator[Piece]:
        from pydoc_data.topics import topics

        # Topics quote each other at length, which would leak held-out text into training.
        paragraphs = dict.fromkeys(
            " ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")
        )
        documents = [""]
        for paragraph in filter(_is_prose, paragraphs):
            if len(documents[-1]) > 400:
                documents.append("")
            documents[-1] += f"{paragraph}\n"
        share = [text for text in documents if (zlib.crc32(text.encode()) % 20 == 0) == self.held_out]
        random.Random(epoch).shuffle(share)
        return (Piece(text, "pydoc_data") for text in share)


def _is_prose(paragraph: str) -> bool:
    """Not a table, a heading, a grammar rule or code."""
    return paragraph.endswith((".", ":")) and not any(mark in paragraph for mark in (">>>", "::=", "|"))


def _format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files(key: str, pattern: str) -> tuple[Path, ...]:
    root = Path(pattern).expanduser()
    matches = [root] if root.exists() else [Path(name) for name in glob.glob(str(root), recursive=True)]
    if not matches:
        raise InputError(f"{key} = {pattern!r} matches no file (looked from {Path.cwd()}).")
    found = set()
    for match in matches:
        if match.is_dir():
            inside = (match / name for name in glob.glob("**", root_dir=match, recursive=True))
            found |= {path for path in inside if not path.is_dir() and _is_data(path)}
        elif _format(match) in _TEXT + _JSON_LINES:
            found.add(match)
        else:
            raise InputError(f"{key}: {match} is of no format that we read ({_FORMATS}).")
    if not found:
        raise InputError(f"{key} = {pattern!r} holds no file of a format that we read ({_FORMATS}).")
    return tuple(sorted(found))


def _is_data(path: Path) -> bool:
    return _format(path) in _TEXT + _JSON_LINES and not path.name.lower().startswith("readme")


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # Strict decoding would fail a whole buffer at a time, and not tell which line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), start=1):
                if len(line) > MAX_LINE:
                    raise InputError(f"{path}:{number}: a line has at most {MAX_LINE:,} characters.")
                if "\0" in line:
                    raise InputError(f"{path}:{number}: a NUL, as in UTF-16 or binary data. Use UTF-8 text.")
                if not _is_unicode(line):
                    raise InputError(f"{path}:{number}: this is not UTF-8 text. Save the file as UTF-8.")
                yield number, line
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _text(path: Path) -> Iterator[Piece]:
    held: list[str] = []
    size, start = 0, 1
    for number, line in _lines(path):
        if size >= PIECE:
            yield Piece("".join(held), f"{path}, from line {start}", first=start == 1, last=False)
            held, size, start = [], 0, number
        held.append(line)
        size += len(line)
    if start > 1 or any(map(str.strip, held)):
        yield Piece("".join(held), f"{path}, from line {start}", first=start == 1)


def _records(path: Path, key: str) -> Iterator[Piece]:
    for number, line in _lines(path):
        if line.strip() and (text := _field(line, key, f"{path}:{number}")):
            yield Piece(text, f"{path}:{number}")


def _field(line: str, key: str, where: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where}: not JSON ({reason}). Each line must be one whole object.") from None
    if not isinstance(record, dict):
        raise InputError(f'{where}: each line must be one object, such as {{"{key}": "..."}}.')
    if key not in record:
        names = list(itertools.islice(record, 8))
        raise InputError(f"{where}: no {key!r} among {names}. Name the text's key in torch_5d.text_key.")
    if not isinstance(record[key], str) or not _is_unicode(record[key]):
        raise InputError(f"{where}: {key!r} must be Unicode text, not {json.dumps(record[key])[:40]}.")
    return record[key]
