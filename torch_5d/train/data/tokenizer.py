"""Text to token ids and back: a model's own tokenizer, or one that needs no files."""

import bisect
import copy
import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from torch_5d.recipe.errors import InputError
from torch_5d.train.data.sources import CONTEXT
from torch_5d.train.data.template import Span, Template, template_of

BPE_SAMPLE = 2**22  # Characters that merges are learnt from.
CHUNK = 2**18  # Characters that are tokenised at once. The library takes some 300 bytes for each.
_END = "<|endoftext|>"
_BYTES = 257  # With the end of a document.


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    begin: tuple[int, ...]  # What stands before a document, and after it.
    end: tuple[int, ...]
    loaded: Any = None  # transformers' own, around `backend`.
    stops: tuple[int, ...] = ()  # Where generation stops, beside `end`.
    learnt: bool = False  # From the data, so a run must keep it.
    overridden: bool = False  # Whether its chat template is the recipe's.
    # The roles of the messages that it has encoded in this process: none, unless the data has conversations.
    roles: set[str] = field(default_factory=set, compare=False)

    def template(self, day: date, with_tools: bool = False) -> Template | None:
        """Its chat template, for which today is `day`."""
        if not getattr(self.loaded, "chat_template", None):
            return None
        source = self.loaded.get_chat_template(tools=[] if with_tools else None)
        return template_of(source, self._special_tokens, day)

    def with_template(self, source: str) -> "Tokenizer":
        loaded = copy.copy(self._wrapped())
        loaded.chat_template = source
        return replace(self, loaded=loaded, overridden=True)

    @cached_property
    def _special_tokens(self) -> tuple[tuple[str, str], ...]:
        return tuple((name, x) for name, x in self.loaded.special_tokens_map.items() if isinstance(x, str))

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        return tuple(filter(None, map(self.backend.id_to_token, (*self.end, *self.stops))))

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides the ids, and not of how a release of the library writes it down."""
        sample = self.encode("Fingerprints: 12345 naïve\twords,\n\n  split 文字 🙂")
        template = getattr(self.loaded, "chat_template", None)
        parts = [sorted(self.backend.get_vocab().items()), sample, self.begin, self.end, template]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        self._wrapped().save_pretrained(folder)

    def _wrapped(self) -> Any:
        if self.loaded is None:
            return PreTrainedTokenizerFast(tokenizer_object=self.backend, eos_token=_END)
        return self.loaded

    def encode(self, text: str, before: str = "", after: str = "") -> list[int]:
        """The tokens that begin in `text`, where it stands between `before` and `after`."""
        return [
            token for encoding, part, _ in self._chunks(text, before, after) for token in encoding.ids[part]
        ]

    def encode_with_mask(self, text: str, spans: Iterable[Span]) -> tuple[list[int], np.ndarray]:
        """The tokens of `text`, and for each whether it overlaps one of the `spans` of characters."""
        ids: list[int] = []
        offsets = [np.zeros((0, 2), np.int64)]
        for encoding, part, low in self._chunks(text):
            ids += encoding.ids[part]
            offsets.append(low + np.array(encoding.offsets[part], np.int64).reshape(-1, 2))
        (starts, stops), mask = np.concatenate(offsets).T, np.zeros(len(ids), bool)
        for start, stop in spans:
            first = bisect.bisect_right(stops, start)
            # A role's marker may swallow the spaces with which its answer begins, as in Phi-3.
            if first < len(ids) and ids[first] in self._swallowing and text[starts[first] : start].strip():
                first += 1
            mask[first : bisect.bisect_left(starts, stop)] = True
        return ids, mask

    @cached_property
    def _swallowing(self) -> set[int]:
        return {index for index, token in self.backend.get_added_tokens_decoder().items() if token.rstrip}

    def _chunks(
        self, text: str, before: str = "", after: str = ""
    ) -> Iterator[tuple[tokenizers.Encoding, slice, int]]:
        """For each chunk: its encoding with context, the tokens that begin in it, and its offset."""
        whole, end = before + text + after, len(before) + len(text)
        for start in range(len(before), end, CHUNK):
            low, stop = max(start - CONTEXT, 0), min(start + CHUNK, end)
            encoding = self.backend.encode(whole[low : stop + CONTEXT], add_special_tokens=False)
            first = _first_from(encoding, start - low) if start else 0
            last = _first_from(encoding, stop - low) if stop < len(whole) else None
            yield encoding, slice(first, last), low

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


def _first_from(encoding: tokenizers.Encoding, offset: int) -> int:
    spans: Any = encoding.token_to_chars  # Never None without special tokens.
    return bisect.bisect_left(range(len(encoding)), offset, key=lambda index: spans(index)[0])


def pretrained(assets: str) -> Tokenizer:
    problem = f"model.hf_assets_path = {assets!r} has no tokenizer that transformers can load"
    way_out = 'Add its tokenizer.json, or set torch_5d.tokenizer = "bytes".'
    try:
        loaded = AutoTokenizer.from_pretrained(assets, trust_remote_code=False)
        backend = loaded.backend_tokenizer
        # A multimodal model keeps its template with its processor.
        template = loaded.chat_template or _side_file(assets, "chat_template.json").get("chat_template")
        loaded.chat_template = template
        stops = _side_file(assets, "generation_config.json").get("eos_token_id")
    except Exception as error:  # tokenizers raises the bare class.
        raise InputError(f"{problem} ({str(error).strip().splitlines()[0]}). {way_out}") from None
    # From a config.json alone, transformers makes a tokenizer with nothing but special tokens.
    bare = loaded.encode("a", add_special_tokens=False)
    if not bare or len(loaded) <= len(loaded.all_special_ids):
        raise InputError(f"{problem}. {way_out}")
    backend.no_truncation()
    backend.no_padding()
    framed = loaded.encode("a")
    end = () if loaded.eos_token_id is None else (loaded.eos_token_id,)
    return Tokenizer(backend, tuple(framed[: framed.index(bare[0])]), end, loaded, ids_in(stops))


def ids_in(setting: int | list[int] | None) -> tuple[int, ...]:
    return () if setting is None else (setting,) if isinstance(setting, int) else tuple(setting)


def _side_file(folder: str, name: str) -> dict[str, Any]:
    path = Path(folder, name)
    return json.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}


def byte_level(vocab_size: int = _BYTES, texts: Iterable[str] = ()) -> Tokenizer:
    """A token for each byte, and up to `vocab_size`, byte pairs learnt from the start of `texts`."""
    if vocab_size < _BYTES:
        raise InputError(f"Bytes need a vocab_size of at least {_BYTES}, and the model has {vocab_size}.")
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=[_END],
        show_progress=False,
    )
    sample = list(_start(texts))
    backend.train_from_iterator(sample, trainer)
    return Tokenizer(backend, (), (backend.get_vocab()[_END],), learnt=bool(sample))


def restored(saved: str) -> Tokenizer:
    """A learnt tokenizer, from its `backend.to_str()`."""
    backend = tokenizers.Tokenizer.from_str(saved)
    return Tokenizer(backend, (), (backend.get_vocab()[_END],), learnt=True)


def _start(texts: Iterable[str]) -> Iterator[str]:
    size = 0
    for text in texts:
        yield text
        size += len(text)
        if size >= BPE_SAMPLE:
            return
