"""Goes on from a stream's state of version 1.

Such a state names its file by its number among all that a folder then gave, and has a checksum of the tokens
that its record then gave. So the rest of its epoch follows the old list of files, less the records of those
that no longer train, and the record is recognised by its old tokens.
"""

import glob
import itertools
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date, timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from torch_5d.recipe.errors import InputError
from torch_5d.train.data.corpus import Corpus, Files
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.files import few
from torch_5d.train.data.sources import BadRecord, Mark, Record, Shard, Text, arrays, lines, tables

_LINES = (".txt", ".md", ".rst", ".jsonl", ".ndjson", ".json")
_ABOUT_DATA = re.compile(r"readme.*|(dataset_infos?|meta|metadata|tokenizer|tokenizer_config)\.json")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_DAYS = 1000  # How long ago the run's date is looked for.
_SAMPLE = 64  # Records that are compared.
_OLD = "The checkpoint is from an earlier release"


def old_shards(corpus: Corpus, piece: int | None) -> list[Shard] | None:
    """None if they are today's."""
    if not isinstance(corpus, Files) or (paths := _old_paths(corpus)) == corpus.paths:
        return None
    kept = set(corpus.paths)
    shards = replace(corpus, paths=paths).shards_by_path(piece)
    return [shard if path in kept else partial(_emptied, shard) for path, shard in shards]


class _Passed(dict[str, Any]):
    """An empty record, in place of one in a file that no longer trains."""

    def __init__(self, record: Record) -> None:
        super().__init__(input_ids=[])
        self.record = record


def _emptied(shard: Shard, mark: Mark) -> Iterator[tuple[Record, Mark]]:
    return ((record._replace(value=partial(_Passed, record)), after) for record, after in shard(mark))


def _old_paths(corpus: Files) -> tuple[Path, ...]:
    root = Path(corpus.pattern).expanduser()
    matches = [root] if root.exists() else [Path(name) for name in glob.glob(str(root), recursive=True)]
    if not matches or tables.is_saved_dataset(root):
        return corpus.paths
    found = set()
    for match in matches:
        if match.is_dir():
            inside = [match / name for name in glob.glob("**", root_dir=match, recursive=True)]
            data = [x for x in inside if _was_read(x) and not _ABOUT_DATA.fullmatch(x.name.lower())]
            found.update([x for x in data if x.suffix.lower() not in arrays.ARRAYS] or data)
        else:
            found.add(match.with_suffix(".bin") if match.suffix == ".idx" else match)
    return tuple(sorted(found))


def _was_read(path: Path) -> bool:
    suffix = path.suffix.lower()
    known = (
        lines.format_of(path) in _LINES and suffix != ".zstd"
    ) or suffix in tables.PARQUET + arrays.ARRAYS
    return known and not path.is_dir()


def _value(record: Record) -> Any:
    value = record.value()
    return value.record.value() if isinstance(value, _Passed) else value


def is_within_line(record: Record) -> bool:
    return isinstance(value := _value(record), Text) and not value.last and not value.text.endswith("\n")


def day_of(records: Sequence[Record], encoder: Encoder, checksum: int) -> date | None:
    """The latest day on which the record, given in its pieces, had this checksum."""
    value = _joined(records)
    dated = "strftime_now" in str(getattr(encoder.tokenizer.loaded, "chat_template", ""))
    days = (
        encoder.day - timedelta(ago) for ago in range(_DAYS if dated and isinstance(value, Mapping) else 1)
    )
    return next(
        (day for day in days if zlib.crc32(_old_ids(value, encoder, day).tobytes()) == checksum), None
    )


def _joined(records: Sequence[Record]) -> Any:
    first, *rest = map(_value, records)
    return (
        first._replace(text=first.text + "".join(x.text for x in rest), last=rest[-1].last) if rest else first
    )


def notes(corpus: Corpus, encoder: Encoder, place: Sequence[Record], start: Iterable[Record]) -> list[str]:
    """How the data is now read differently, by its files, the record at the place, and its first records."""
    found = []
    if isinstance(corpus, Files):
        old, new = set(_old_paths(corpus)), set(corpus.paths)
        if old - new:
            found.append(f"{_OLD}. The data is now read differently, without {few(sorted(old - new))}.")
        if new - old:
            found.append(
                f"{_OLD}, which did not read {few(sorted(new - old))}. The data is now read differently: "
                "those train from the next epoch."
            )
    sample = [record for record in place if not isinstance(record.value(), _Passed)]
    if not corpus.streamed:
        sample += itertools.islice(start, _SAMPLE)
    if changed := next((record for record in sample if _differs(record, encoder)), None):
        found.append(
            f"{_OLD}, and the data is now read differently: in records such as {changed.where()}, the "
            "tokens, those that count or the cut at seq_len may differ. The run goes on from the same "
            "record, and its losses may differ from what they would have been."
        )
    return found


def _differs(record: Record, encoder: Encoder) -> bool:
    try:
        value, tokens = record.value(), encoder(record)
        if isinstance(value, arrays.TokenFile):
            return value.indexed and bool((tokens.ends != np.isin(tokens.ids, encoder.separators))[:-1].any())
        same = np.array_equal(tokens.ids, _old_ids(value, encoder, encoder.day))
    except (BadRecord, InputError):
        return True
    return not same or tokens.prompted or bool(tokens.ends[:-1].any())


def _old_ids(value: Any, encoder: Encoder, day: date) -> np.ndarray:
    if isinstance(value, arrays.TokenFile):
        return value.ids
    keys, tokenizer = encoder.keys, encoder.tokenizer

    def encode(text: Any) -> list[int]:
        return tokenizer.encode(text) if isinstance(text, str) else []

    if isinstance(value, Mapping) and keys.messages_key not in value and keys.text_key in value:
        value = value[keys.text_key] or ""
    if not isinstance(value, Mapping):
        text = value if isinstance(value, Text) else Text(value)
        ids = [*tokenizer.begin * text.first, *encode(text.text), *tokenizer.end * text.last]
    elif "input_ids" in value and keys.messages_key not in value:
        ids = value["input_ids"] or []
    elif (messages := _old_messages(value, keys.messages_key)) is None:
        ids = [
            *tokenizer.begin,
            *encode(value.get("prompt")),
            *encode(value.get("completion")),
            *tokenizer.end,
        ]
    elif template := tokenizer.template(day, with_tools=bool(value.get("tools"))):
        ids = encode(template.verbatim(messages, tools=value.get("tools") or None)[0])
    else:
        ids = list(tokenizer.begin)
        for index, message in enumerate(messages):
            ids += encode("\n" * bool(index) + f"{message['role']}:\n") + encode(message["content"])
            ids += tokenizer.end * (message["role"] == "assistant")
    return np.array(ids, np.int64)


def _old_messages(fields: Mapping[str, Any], key: str) -> list[dict[str, Any]] | None:
    if name := next((name for name in (key, "messages", "conversations") if name in fields), None):
        turns = fields[name]
    elif isinstance(fields.get("prompt"), list) and isinstance(fields.get("completion"), list):
        turns = fields["prompt"] + fields["completion"]
    elif "instruction" in fields and "output" in fields:
        question = "\n\n".join(str(fields[name]) for name in ("instruction", "input") if fields.get(name))
        turns = [{"role": "user", "content": question}, {"role": "assistant", "content": fields["output"]}]
    else:
        return None
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise BadRecord("it is no conversation as the checkpoint's release read them.")
    return [_old_message({name: x for name, x in turn.items() if x is not None}) for turn in turns]


def _old_message(turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn.pop("role", turn.pop("from", None))).strip().lower()
    content = turn.pop("content", turn.pop("value", ""))
    if isinstance(content, list):
        content = "".join(str(part.get("text")) for part in content if isinstance(part, dict))
    return turn | {"role": _ROLES.get(role, role), "content": content}
