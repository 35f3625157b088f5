"""Data that every Python holds: the prose of `help()`'s topics."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch_5d.train.data.sources import START, Mark, Record, Shard, held

NAMES = ("pydoc", "pydoc_validation", "pydoc_chat", "pydoc_chat_validation")


@dataclass(frozen=True)
class PythonDocs:
    """Documents of a few paragraphs. One in twenty is held out."""

    name: str
    unordered = True
    streamed = False

    @property
    def names(self) -> list[str]:
        return [self.name]

    def shards(self, piece: int | None) -> list[Shard]:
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
        held_out = self.name.endswith("validation")
        share = [text for text in documents if (zlib.crc32(text.encode()) % 20 == 0) == held_out]
        return [partial(_one, _as_chat(text) if "chat" in self.name else text) for text in share]


def _one(value: Any, mark: Mark) -> Iterator[tuple[Record, Mark]]:
    if mark == START:
        yield held(value, "pydoc_data"), (1, 0)


def _is_prose(paragraph: str) -> bool:
    """Not a table, a heading, a grammar rule or code."""
    return paragraph.endswith((".", ":")) and not any(mark in paragraph for mark in (">>>", "::=", "|"))


def _as_chat(text: str) -> dict[str, Any]:
    question = f"Go on: {' '.join(text.split()[:4])}"
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": text.strip()}]
    return {"messages": turns}
