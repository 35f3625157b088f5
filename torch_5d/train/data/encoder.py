"""From a record of any kind to tokens. Every container's records come this one way."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torch_5d.recipe.errors import InputError, RecordError
from torch_5d.recipe.keys import Torch5D
from torch_5d.train.data import chat, messages, pictures
from torch_5d.train.data.messages import parsed, present, shown, text_of, truth_of
from torch_5d.train.data.processor import Processor, RecordImages
from torch_5d.train.data.sources import CONTEXT, BadRecord, Part, Record, Text, lines
from torch_5d.train.data.sources.arrays import TokenFile
from torch_5d.train.data.tokenizer import Tokenizer

IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
_UNHONOURED = ("loss_weights", "loss_weight", "loss_scale", "sample_weight", "shift_labels")
_GIVEN = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths", *_UNHONOURED, *_MASKS)
_FORMS = ("input_ids", "instruction", "completion", "output", "response", *messages.CONVERSATIONS)


class EncodedRecord(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    ends: np.ndarray  # Whether a document ends with this token.
    whole: bool  # Whether it takes a new row rather than be split.
    shortened: bool = False  # Whether the chat template left out earlier reasoning.
    images: RecordImages | None = None

    @property
    def prompted(self) -> bool:
        """Whether it has a prompt, from which the tokens that count must not be parted."""
        return self.whole and bool((self.labels == IGNORED).any())


def fields_of(keys: Torch5D) -> tuple[str, ...]:
    """The columns that are worth reading."""
    return tuple(filter(None, (keys.text_key, keys.messages_key, *_GIVEN, *messages.FIELDS)))


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    vocab_size: int
    keys: Torch5D
    separators: tuple[int, ...]  # The ids that end a document in a file of tokens.
    needs_tokenizer: bool = True  # If not, the data is all tokens, and `tokenizer` is not theirs.
    day: date = field(default_factory=date.today)  # For a chat template that writes the date.
    processor: Processor | None = None  # If the model takes images.

    def __call__(self, record: Record, alone: bool = False) -> EncodedRecord:
        """With `alone`, the record that follows is not the one that followed it in its file."""
        try:
            value = record.value()
            alone = alone and not isinstance(value, Part)
            tokens = self._encoded(value, alone, record.where)
        except BadRecord as problem:
            raise RecordError(f"{record.where()}: {problem}") from None
        tokens.ends[-1:] |= alone
        return tokens

    def parts(self, record: Record) -> list[Record]:
        """A long record of plain text in parts, so that no step waits for all its tokens. Else nothing."""
        if record.size <= 4 * lines.PIECE:
            return []
        try:
            value = record.value()
        except (BadRecord, InputError):  # Whoever encodes it will meet that.
            return []
        if not isinstance(value, Mapping):
            return []
        text = value.get(self.keys.text_key)
        fields = present(value)
        richer = fields.keys() & {self._messages_key, *_GIVEN, *_FORMS} - {self.keys.text_key}
        richer |= {name for name in messages.RECORD_SWITCHES if not truth_of(fields.get(name, 1))}
        if richer or not isinstance(text, str) or not lines.is_unicode(text):
            return []
        starts = range(0, len(text), lines.PIECE)
        return [Record(partial(_part, text, start), lines.PIECE, record.where) for start in starts]

    @property
    def _messages_key(self) -> str | None:
        """Not "", which is the name of the index in a CSV file from pandas."""
        return self.keys.messages_key or None

    def _encoded(self, value: Any, alone: bool, where: Callable[[], str]) -> EncodedRecord:
        if isinstance(value, TokenFile):
            ids = self._within(value.ids, "Check torch_5d.token_dtype, and the model's vocab_size.")
            ends = value.ends if value.indexed else value.ends | np.isin(ids, self.separators)
            return EncodedRecord(ids, ids, ends, whole=alone)
        if isinstance(value, Mapping):
            return self._fields(value, where)
        text = value if isinstance(value, Text) else Text(value)
        return self._text(text._replace(before="", after="") if alone else text)

    def _fields(self, stored: Mapping[str, Any], where: Callable[[], str]) -> EncodedRecord:
        """A key that the recipe names wins, and then the form that says most about what counts."""
        fields = messages.with_completion(present(stored))
        text_key, messages_key = self.keys.text_key, self._messages_key
        for switch in (
            x for x in messages.RECORD_SWITCHES if x in fields and x not in (text_key, messages_key)
        ):
            if (counts := truth_of(fields[switch])) is None:
                raise BadRecord(
                    f"the record has {switch!r}: {shown(fields[switch])}. Use 1 to learn it, or 0 to leave "
                    "it out. If it is not about the loss, rename the field."
                )
            if not counts:
                return self._document([])
        if name := next((name for name in _UNHONOURED if fields.get(name, 1) != 1), None):
            raise BadRecord(f"torch-5d train cannot honour {name!r}. Use unshifted 'labels', or 'loss_mask'.")
        if messages_key not in fields:
            if text_key != Torch5D.text_key and text_key in fields:
                return self._plain(fields, text_key)
            if "input_ids" in fields and any(name in fields for name in ("labels", *_MASKS)):
                return self._given(fields)
        conversation = messages.conversation_in(fields, messages_key, self.processor is not None)
        if (conversation or "completion" in fields) and truth_of(fields.get("label")) is False:
            raise BadRecord("'label' is false, which marks a completion to avoid. Leave such records out.")
        if conversation and conversation.images:
            return self._with_images(conversation, where())
        if conversation:
            found = chat.encode(conversation, self.tokenizer, self.day)
            return self._document(found.ids, found.counted)._replace(shortened=found.shortened)
        if "completion" in fields and "prompt" in stored:
            return self._completion(fields)
        if "input_ids" in fields:
            return self._given(fields)
        unanswered = "instruction" in fields and ("output" in stored or "response" in stored)
        if text_key in fields and not unanswered:
            return self._plain(fields, text_key)
        if any(name in stored and name not in fields for name in (text_key, messages_key, *_FORMS)):
            return self._document([])
        names = list(itertools.islice(stored, 8))
        way_out = "Name the text's key in torch_5d.text_key."
        if stored.keys() & {"prompt", "question", "query", "answer", "response", "completion", "output"}:
            way_out = "To learn answers, name the two fields 'prompt' and 'completion'."
        raise BadRecord(f"no {text_key!r} among {names}. {way_out}")

    def _with_images(self, conversation: messages.Conversation, where: str) -> EncodedRecord:
        assert self.processor is not None
        tokenizer, own = self.tokenizer, self.processor.loaded.chat_template
        if own and own != tokenizer.loaded.chat_template and not tokenizer.overridden:
            tokenizer = tokenizer.with_template(own)  # The tokenizer's may be for text alone.
        found = chat.encode(conversation, tokenizer, self.day)
        folders = pictures.folders_for(where, self.keys.image_folder)
        given, counted, images = self.processor.expand(
            found.text, found.ids, found.counted, conversation.images, folders
        )
        ids = np.array(given, np.int64)
        self._within(ids[ids != images.token], "Use the model's own processor.")
        labels = np.where(counted, ids, IGNORED)
        return EncodedRecord(ids, labels, _last_of(ids), True, found.shortened, images)

    def _plain(self, fields: Mapping[str, Any], key: str) -> EncodedRecord:
        tokens = self._text(Text(text_of(fields[key], repr(key))))
        labels = parsed(fields.get("labels"))
        masks = [name for name in _MASKS if name in fields]
        if masks := masks + ["labels"] * (isinstance(labels, list) and IGNORED in labels):
            raise BadRecord(f"{masks[0]!r} is about tokens, and the record has no 'input_ids'. Add them.")
        return tokens

    def _text(self, text: Text) -> EncodedRecord:
        ids = self.tokenizer.encode(text.text, text.before, text.after)
        if text.text:
            ids = [*self._begin(ids) * text.first, *ids, *self._end(text.before + text.text) * text.last]
        return self._document(ids, last=text.last)

    def _completion(self, fields: Mapping[str, Any]) -> EncodedRecord:
        asked = [text_of(fields[name], repr(name)) for name in ("context", "prompt") if name in fields]
        prompt = "\n\n".join(asked[-1:] if asked and asked[0] in asked[-1] else asked)
        text = prompt + text_of(fields["completion"], "'completion'")
        ids, counted = self.tokenizer.encode_with_mask(text, [(len(prompt), len(text) + 1)])
        begin, end = self._begin(ids), self._end(text)
        mask = np.pad(counted, (len(begin), len(end)), constant_values=(False, True))
        return self._document([*begin, *ids, *end], mask)

    def _begin(self, ids: list[int]) -> tuple[int, ...]:
        """Text that a chat template has written has its first and last tokens already."""
        begin = self.tokenizer.begin
        return () if tuple(ids[: len(begin)]) == begin else begin

    def _end(self, text: str) -> tuple[int, ...]:
        return () if text[-256:].rstrip().endswith(self.tokenizer.stop_texts) else self.tokenizer.end

    def _document(
        self, given: list[int], counted: np.ndarray | None = None, last: bool = True
    ) -> EncodedRecord:
        ids = np.array(given, np.int64)
        if ids.max(initial=0) >= self.vocab_size:
            size = self.tokenizer.backend.get_vocab_size()
            self._within(ids, f"Set torch_5d.config.vocab_size = {size}, which grows the embedding.")
        labels = ids if counted is None else np.where(counted, ids, IGNORED)
        return EncodedRecord(ids, labels, _last_of(ids) & last, whole=counted is not None)

    def _given(self, fields: Mapping[str, Any]) -> EncodedRecord:
        ids = _integers(fields, "input_ids")
        each = {
            name: _integers(fields, name)
            for name in ("labels", "attention_mask", "position_ids", *_MASKS)
            if name in fields
        }
        for name, values in each.items():
            if len(values) != len(ids):
                raise BadRecord(f"{len(values)} {name} for {len(ids)} input_ids. Give one each, unshifted.")
        labels = each.get("labels", ids)
        for name in each.keys() & _MASKS:
            if not np.isin(each[name], (0, 1)).all():
                raise BadRecord(f"{name!r} must hold only 0 and 1.")
            labels = np.where(each[name], labels, IGNORED)
        real = each["attention_mask"] != 0 if "attention_mask" in each else np.ones(len(ids), bool)
        documents = _documents(fields, each, real)
        way_out = "Tokenise for this model."
        ids, labels = self._within(ids[real], way_out), labels[real]
        self._within(labels[labels != IGNORED], way_out)
        ends = np.diff(documents, append=-1) != 0
        return EncodedRecord(ids, labels, ends, whole=bool(each.keys() & {"labels", *_MASKS}))

    def _within(self, ids: np.ndarray, way_out: str) -> np.ndarray:
        if len(outside := ids[(ids < 0) | (ids >= self.vocab_size)]):
            raise BadRecord(
                f"token id {outside.max()} is outside the model's vocabulary of {self.vocab_size}. {way_out}"
            )
        return ids


def _part(text: str, start: int) -> Part:
    stop = start + lines.PIECE
    before, after = text[max(start - CONTEXT, 0) : start], text[stop : stop + CONTEXT]
    return Part(text[start:stop], start == 0, stop >= len(text), before, after)


def _documents(fields: Mapping[str, Any], each: Mapping[str, np.ndarray], real: np.ndarray) -> np.ndarray:
    """For each real token of a record that may have been packed already, its document's number."""
    starts = np.zeros(real.sum(), bool)
    if "position_ids" in each:
        starts[1:] |= np.diff(each["position_ids"][real]) != 1
    if "attention_mask" in each:  # Some packers number the documents in it.
        starts[1:] |= np.diff(each["attention_mask"][real]) != 0
    if "seq_lengths" in fields:
        lengths = _integers(fields, "seq_lengths")
        if lengths.sum() != len(starts) or (lengths < 1).any():
            raise BadRecord(f"'seq_lengths' must be positive, and add up to the {len(starts)} input_ids.")
        starts[lengths.cumsum()[:-1]] = True
    return starts.cumsum()


def _last_of(ids: np.ndarray) -> np.ndarray:
    return np.arange(len(ids)) == len(ids) - 1


def _integers(fields: Mapping[str, Any], key: str) -> np.ndarray:
    value = parsed(fields[key])
    kinds = (int, bool) if "mask" in key else (int,)
    if not isinstance(value, list) or not all(type(x) in kinds and abs(x) < 2**63 for x in value):
        raise BadRecord(f"{key!r} must be a list of whole numbers, not {shown(value)}.")
    return np.array(value, np.int64)
