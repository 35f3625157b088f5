"""From a record of any kind to tokens."""

import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from torch_5d.train.data import chat
from torch_5d.train.data.sources import BadRecord, Record
from torch_5d.train.data.sources.arrays import Stored
from torch_5d.train.data.sources.lines import is_unicode
from torch_5d.train.data.tokenizer import Tokenizer
from torch_5d.train.errors import RecordError
from torch_5d.train.recipe import Torch5D

IGNORED = -100


class Tokens(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    ends: np.ndarray  # Whether a document ends with this token.
    whole: bool  # Whether it takes a new row rather than be cut.


def fields_of(keys: Torch5D) -> tuple[str, ...]:
    """The columns that are worth reading."""
    return (keys.text_key, keys.messages_key, "input_ids", "labels", *chat.FIELDS)


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    vocab_size: int
    keys: Torch5D
    separators: tuple[int, ...]  # The ids that end a document in a file of tokens.
    needs_tokenizer: bool = True  # If not, the data is all tokens, and `tokenizer` is not theirs.

    def __call__(self, record: Record, alone: bool = False) -> Tokens:
        """With `alone`, the record that follows is not the one that followed it in its file."""
        try:
            tokens = self._encoded(record, alone)
        except BadRecord as problem:
            raise RecordError(f"{record.where()}: {problem}") from None
        tokens.ends[-1:] |= alone
        return tokens

    def _encoded(self, record: Record, alone: bool) -> Tokens:
        value = record.value()
        if isinstance(value, Stored):
            ids = self._within(value.ids, "Check torch_5d.token_dtype, and the model's vocab_size.")
            return Tokens(ids, ids, value.ends | np.isin(ids, self.separators), whole=alone)
        if isinstance(value, Mapping):
            return self._fields(value)
        return self._text(value, record.first, record.last)

    def _fields(self, fields: Mapping[str, Any]) -> Tokens:
        key, tokenizer = self.keys.text_key, self.tokenizer
        # Many sets of conversations also hold them as text, which wins unless `messages_key` is set.
        prefers_chat = self.keys.messages_key in fields
        if key in fields and not prefers_chat:
            return self._text(_string(fields, key))
        if "input_ids" in fields and not prefers_chat:
            return self._given(fields)
        if messages := chat.messages_in(fields, self.keys.messages_key):
            return self._document(*chat.encode(messages, fields.get("tools"), tokenizer))
        if "prompt" in fields and "completion" in fields:
            prompt = [*tokenizer.begin, *tokenizer.encode(_string(fields, "prompt"))]
            ids = [*prompt, *tokenizer.encode(_string(fields, "completion")), *tokenizer.end]
            return self._document(ids, np.arange(len(ids)) >= len(prompt))
        names = list(itertools.islice(fields, 8))
        raise BadRecord(f"no {key!r} among {names}. Name the text's key in torch_5d.text_key.")

    def _text(self, text: str, first: bool = True, last: bool = True) -> Tokens:
        tokenizer = self.tokenizer
        ids = [*tokenizer.begin * first, *tokenizer.encode(text), *tokenizer.end * last] if text else []
        return self._document(ids, last=last)

    def _document(self, given: list[int], counted: np.ndarray | None = None, last: bool = True) -> Tokens:
        ids = np.array(given, np.int64)
        if ids.max(initial=0) >= self.vocab_size:
            size = self.tokenizer.backend.get_vocab_size()
            self._within(ids, f"Use the model's own tokenizer, or a vocab_size of {size}.")
        labels = ids if counted is None else np.where(counted, ids, IGNORED)
        return Tokens(ids, labels, _last_of(ids) & last, whole=counted is not None)

    def _given(self, fields: Mapping[str, Any]) -> Tokens:
        way_out = "Tokenise for this model."
        ids = self._within(_integers(fields, "input_ids"), way_out)
        labelled = fields.get("labels") is not None
        labels = _integers(fields, "labels") if labelled else ids
        if len(labels) != len(ids):
            raise BadRecord(f"{len(labels)} labels for {len(ids)} input_ids. Give one each, unshifted.")
        self._within(labels[labels != IGNORED], way_out)
        return Tokens(ids, labels, _last_of(ids), whole=labelled)

    def _within(self, ids: np.ndarray, way_out: str) -> np.ndarray:
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise BadRecord(
                f"token id {outside.max()} is outside the model's vocabulary of {self.vocab_size}. {way_out}"
            )
        return ids


def _last_of(ids: np.ndarray) -> np.ndarray:
    return np.arange(len(ids)) == len(ids) - 1


def _string(fields: Mapping[str, Any], key: str) -> str:
    if not isinstance(fields[key], str) or not is_unicode(fields[key]):
        raise BadRecord(f"{key!r} must be Unicode text, not {_shown(fields[key])}.")
    return fields[key]


def _integers(fields: Mapping[str, Any], key: str) -> np.ndarray:
    value = fields[key]
    if not isinstance(value, list) or not all(type(x) is int and abs(x) < 2**63 for x in value):
        raise BadRecord(f"{key!r} must be a list of whole numbers, not {_shown(value)}.")
    return np.array(value, np.int64)


def _shown(value: Any) -> str:
    return json.dumps(value, default=repr)[:40]
