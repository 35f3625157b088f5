"""Which files a `dataset_path` means: each data file once, and nothing that is held out or about the data."""

import glob
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from torch_5d.recipe.errors import InputError
from torch_5d.train.data.sources import arrays, lines, records, tables

TEXT = (".txt", ".md", ".rst")
_COMPRESSIBLE = TEXT + records.JSON + records.CSV
_BINARY = tables.PARQUET + tables.ARROW + arrays.ARRAYS
_FORMATS = f"{', '.join(_COMPRESSIBLE)}, each also with {', '.join(lines.COMPRESSED)}; {', '.join(_BINARY)}"
_ABOUT_DATA = re.compile(
    r"((readme|licen[cs]es?|copying)([-_.][a-z][\w.-]*|-\d\.\d)?|copyright|notice|authors|citation|changelog"
    r"|contributing|data(set)?[-_]?card|datasheet|requirements|checksums?|(md5|sha\d+)sums?)\.(txt|md|rst)"
    r"|(merges|vocab|cmakelists|robots)\.txt"
    r"|(dataset_infos?|dataset_dict|state|meta|metadata|info|stats|statistics|manifest|schema|croissant|vocab"
    r"|config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens)\.json"
)
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation")
_SPLITS |= dict.fromkeys(("heldout", "holdout"), "validation")
_SPLITS |= {word + ending: split for word, split in _SPLITS.items() for ending in ("set", "data")}
_ARCHIVES = (".lz4", ".br", ".snappy", ".sz", ".z", ".lzma", ".zip", ".7z", ".rar", ".tar")
_SYSTEM_FILES = ("makefile", "thumbs.db", "desktop.ini")
_BESIDE_DATA = (".idx", ".py", ".sh", ".ipynb", ".toml", ".yaml", ".yml", ".log", ".pdf", ".html", ".model")


class Selection(NamedTuple):
    paths: tuple[Path, ...]  # Files, and folders that `save_to_disk` wrote.
    left_out: tuple[tuple[Path, str], ...] = ()  # With the reason.


class _Found(NamedTuple):
    path: Path
    words: tuple[tuple[str, ...], ...]  # Of each part of its path that the recipe does not spell out.

    @property
    def family(self) -> str | None:
        suffix = lines.format_of(self.path)
        if self.path.is_dir():
            return "records"
        if suffix not in _COMPRESSIBLE and self.path.suffix.lower() not in _BINARY:
            return None
        return "text" if suffix in TEXT else "tokens" if suffix in arrays.ARRAYS else "records"


def select(
    key: str, pattern: str, split: str, outputs: Collection[Path] = (), held_out: Collection[Path] = ()
) -> Selection:
    """The data of one split. `outputs` are the run's own folders, and `held_out` its validation files."""
    root = Path(pattern).expanduser()
    if not root.exists() and Path(f"{root}.bin").is_file():  # Megatron names a pair by what they share.
        root = Path(f"{root}.bin")
    if root.suffix == ".idx" and root.with_suffix(".bin").is_file():
        root = root.with_suffix(".bin")
    if root.is_file() or tables.is_saved_dataset(root):
        if not _Found(root, ()).family:
            raise InputError(f"{key}: {root} is of no format that we read ({_FORMATS}).")
        return Selection((root,))
    choice = _Choice(f"{key} = {pattern!r}", _matches(key, pattern, {path.resolve() for path in outputs}))
    choice.leave_out(
        "about the data", [x for x in choice.files if _ABOUT_DATA.fullmatch(x.path.name.lower())]
    )
    choice.keep_split(split, key.partition(".")[0])
    choice.leave_out_unreadable()
    choice.leave_out_copies()
    choice.keep_one_family(split)
    theirs = {identity(path) for path in held_out if not (path / "dataset_dict.json").is_file()}
    if len(shared := [x for x in choice.files if identity(x.path) in theirs]) < len(choice.files):
        choice.leave_out("held out", shared)
    return Selection(tuple(x.path for x in choice.files), tuple(choice.left_out))


def _matches(key: str, pattern: str, outputs: set[Path]) -> list[_Found]:
    root = Path(pattern).expanduser()
    matches = [root] if root.exists() else [Path(name) for name in glob.glob(str(root), recursive=True)]
    if not matches:
        raise InputError(f"{key} = {pattern!r} matches no file (looked from {Path.cwd()}).")
    wild = [index for index, part in enumerate(root.parts) if re.search(r"[*?[]", part)]
    fixed = len(root.parts) if root.exists() else min(wild)
    spelt = {word for part in root.parts[fixed:] for word in _words(part)}
    base = Path(*root.parts[:fixed]).resolve()
    ours = {folder for folder in outputs if not base.is_relative_to(folder)}
    paths = {path for match in matches for path in _under(match, ours, frozenset(), match == root)}
    paths |= {tokens for x in paths if x.suffix == ".idx" and (tokens := x.with_suffix(".bin")).is_file()}
    inner = {path for path in paths if path.is_dir()}
    return [
        _Found(path, tuple(tuple(w for w in _words(part) if w not in spelt) for part in path.parts[fixed:]))
        for path in sorted(paths)
        if inner.isdisjoint(path.parents) and ours.isdisjoint([path.resolve(), *path.resolve().parents])
    ]


def _under(path: Path, outputs: set[Path], above: frozenset[Path], named: bool) -> Iterator[Path]:
    if not path.is_dir() or tables.is_saved_dataset(path):
        yield path
        return
    try:
        names = os.listdir(path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    is_model = any(name == "torch-5d.json" or name.endswith(".safetensors") for name in names)
    if (real := path.resolve()) in above or real in outputs or (is_model and not named):
        return
    for name in names:
        if not name.startswith((".", "__", "~$")):
            yield from _under(path / name, outputs, above | {real}, named=False)


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall(r"[a-z]+", re.sub(r"(held|hold)[-_ ]out", r"\1out", spaced))


def identity(path: Path) -> object:
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else path.resolve()


def _size(files: Collection[_Found]) -> int:
    paths = [path for x in files for path in (x.path.rglob("*") if x.path.is_dir() else [x.path])]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _stem(path: Path) -> Path:
    name = path.with_suffix("") if path.suffix.lower() in lines.COMPRESSED else path
    return name.with_suffix("")


def _split_of(file: _Found, loosely: bool) -> str | None:
    """The split that the innermost part of its path names. If not `loosely`, a part must say no more."""
    for words in reversed(file.words):
        splits = {_SPLITS[word] for word in words if word in _SPLITS}
        others = [w for w in words if w not in _SPLITS and f".{w}" not in TEXT + lines.COMPRESSED]
        if splits and (loosely or set(others) <= {"of", "set", "data", "part", "split"}):
            return "train" if "train" in splits else max(splits)
    return None


def _splits_of(files: Collection[_Found]) -> dict[Path, str | None]:
    """Among documents, "blood-test.txt" is no split, unless the other names show that there are splits."""
    loose = {file.path: _split_of(file, loosely=True) for file in files}
    named = set(loose.values())
    divided = any(_split_of(file, loosely=False) == "train" for file in files)
    divided |= len(files) <= 8 and ("validation" in named or {"train", "test"} <= named)
    rests = {x.path: tuple(word for part in x.words for word in part if word not in _SPLITS) for x in files}
    # How many splits have a name that is otherwise the same, as wiki-00.txt and wiki-test-00.txt do.
    alike = Counter(rest for rest, _ in {(rests[path], split) for path, split in loose.items()})
    return {x.path: _split_of(x, divided or x.family != "text" or alike[rests[x.path]] > 1) for x in files}


class _Choice:
    """Narrows the files down, and remembers why."""

    def __init__(self, setting: str, files: list[_Found]) -> None:
        self.setting, self.files = setting, files
        self.left_out: list[tuple[Path, str]] = []
        self.splits: dict[Path, str | None] = {}

    def leave_out(self, reason: str, files: Collection[_Found]) -> None:
        gone = {file.path for file in files}
        self.left_out += [(file.path, reason) for file in files]
        self.files = [file for file in self.files if file.path not in gone]

    def keep_split(self, split: str, section: str) -> None:
        self.splits = _splits_of(self.files)
        wanted, readable = _SPLITS.get(split.lower()), [file for file in self.files if file.family]
        named = {self.splits[file.path] for file in readable}
        if wanted is None:
            kept = [x for x in self.files if any(set(_words(split)) <= set(words) for words in x.words)]
        elif wanted == "train":
            kept = [x for x in self.files if self.splits[x.path] in (None, "train")]
        else:
            wanted = wanted if wanted in named or section == "training" else "test"
            everything = section != "training" and named <= {None}
            kept = [x for x in self.files if everything or self.splits[x.path] == wanted]
        chosen = {file.path for file in kept} | {
            x.path for x in readable if (x.path / "dataset_dict.json").is_file()
        }
        if readable and not any(file.path in chosen for file in readable):
            raise InputError(
                f"{self.setting} holds no file of the split {split!r}, by their names: "
                f"{few([x.path for x in readable])}. Name a file itself, or spell out its split in a glob."
            )
        self.leave_out("of another split", [file for file in self.files if file.path not in chosen])

    def leave_out_unreadable(self) -> None:
        """Refuses if what we cannot read may well be the data."""
        unread = [file for file in self.files if not file.family]
        self.files = [file for file in self.files if file.family]
        if not self.files:
            raise InputError(f"{self.setting} holds no file of a format that we read ({_FORMATS}).")
        read = {_stem(file.path) for file in self.files}
        suspects = [
            x
            for x in unread
            if _may_be_data(x.path) and read.isdisjoint({_stem(x.path), _stem(_stem(x.path))})
        ]
        packed = [
            x
            for x in suspects
            if x.path.suffix.lower() in _ARCHIVES and _Found(x.path.with_suffix(""), ()).family
        ]
        named = [x for x in suspects if self.splits[x.path] == "train"]
        if any(self.splits[file.path] == "train" for file in self.files):
            named = []
        if blamed := packed or named or suspects * (_size(suspects) > _size(self.files)):
            raise InputError(
                f"{self.setting} holds {few([x.path for x in blamed])}, of no format that we read "
                f"({_FORMATS}). Convert that, or name the other files with a glob."
            )
        self.left_out += [(file.path, "of no format that we read") for file in suspects]

    def leave_out_copies(self) -> None:
        """A link, or a compressed file beside what it unpacks to."""
        paths = {file.path for file in self.files}
        first: dict[object, _Found] = {}
        for file in sorted(self.files, key=lambda x: x.path.resolve() != x.path.absolute()):
            first.setdefault(identity(file.path), file)
        kept = {file.path for file in first.values()}
        packed = {x for x in paths if x.suffix.lower() in lines.COMPRESSED and x.with_suffix("") in kept}
        self.leave_out("the same again", [x for x in self.files if x.path not in kept or x.path in packed])

    def keep_one_family(self, split: str) -> None:
        """Tokens beside text are that text again, unless one of them is only a note on the other."""
        wanted = _SPLITS.get(split.lower())
        if named := {file.family for file in self.files if wanted and self.splits[file.path] == wanted}:
            self.leave_out(f"not named for {split!r}", [x for x in self.files if x.family not in named])
        tokens = [file for file in self.files if file.family == "tokens"]
        others = [file for file in self.files if file.family != "tokens"]
        stems = {_stem(file.path) for file in others}
        # No tokenizer makes tokens that take more than 8 bytes for each byte of text.
        converted = any(x.family == "records" for x in others) and _size(tokens) <= 8 * _size(others)
        if tokens and others:
            if not (converted or all(_stem(file.path) in stems for file in tokens)):
                raise self._ambiguous(tokens[0], others[0])
            self.leave_out("tokens beside their text", tokens)
        seen: dict[Path, _Found] = {}
        for file in self.files:
            is_table = file.family == "records" and file.path.is_file()
            if is_table and (twin := seen.setdefault(_stem(file.path), file)) is not file:
                raise self._ambiguous(twin, file)

    def _ambiguous(self, one: _Found, other: _Found) -> InputError:
        return InputError(
            f"{self.setting} holds both {one.path} and {other.path}, and one may be a copy of the other, or "
            f"a note on it. Name the data with a glob, such as '{one.path.parent}/*{one.path.suffix}'."
        )


def _may_be_data(path: Path) -> bool:
    kind = (mimetypes.guess_type(path.name)[0] or "").partition("/")[0]
    about = _ABOUT_DATA.fullmatch(f"{path.name.lower()}.txt") or path.name.lower() in _SYSTEM_FILES
    return not about and kind not in ("image", "audio", "video") and path.suffix.lower() not in _BESIDE_DATA


def few(paths: Collection[object], most: int = 3) -> str:
    names = [str(path) for path in paths]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")
