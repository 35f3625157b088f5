"""Text to token ids and back: a model's own tokenizer, or one that needs no files."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from torch_5d.train.errors import InputError

BPE_SAMPLE = 2**22  # Characters that merges are learnt from.
_END = "<|endoftext|>"
_BYTES = 257  # With the end of a document.


@dataclass(frozen=True)
class Tokenizer:
    backend: tokenizers.Tokenizer
    begin: tuple[int, ...]  # What stands before a document, and after it.
    end: tuple[int, ...]
    loaded: Any = None  # transformers' own, around `backend`.

    @property
    def templated(self) -> Any:
        """`loaded`, if it has a chat template."""
        return self.loaded if getattr(self.loaded, "chat_template", None) else None

    @cached_property
    def special(self) -> set[int]:
        return {index for index, token in self.backend.get_added_tokens_decoder().items() if token.special}

    def save(self, folder: Path) -> None:
        saved = self.loaded
        if saved is None:
            saved = PreTrainedTokenizerFast(tokenizer_object=self.backend, eos_token=_END)
        saved.save_pretrained(folder)

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids)


def pretrained(assets: str) -> Tokenizer:
    problem = f"model.hf_assets_path = {assets!r} has no tokenizer that transformers can load"
    way_out = 'Add its tokenizer.json, or set torch_5d.tokenizer = "bytes".'
    try:
        loaded = AutoTokenizer.from_pretrained(assets, trust_remote_code=False)
        backend = loaded.backend_tokenizer
    except Exception as error:  # tokenizers raises the bare class.
        raise InputError(f"{problem} ({str(error).strip().splitlines()[0]}). {way_out}") from None
    # From a config.json alone, transformers makes a tokenizer with nothing but special tokens.
    if not loaded.encode("a", add_special_tokens=False) or len(loaded) <= len(loaded.all_special_ids):
        raise InputError(f"{problem}. {way_out}")
    backend.no_truncation()
    backend.no_padding()
    begins = loaded.encode("a")[0] == loaded.bos_token_id
    end = () if loaded.eos_token_id is None else (loaded.eos_token_id,)
    return Tokenizer(backend, (loaded.bos_token_id,) if begins else (), end, loaded)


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
    backend.train_from_iterator(list(_start(texts)), trainer)
    return Tokenizer(backend, (), (backend.get_vocab()[_END],))


def _start(texts: Iterable[str]) -> Iterator[str]:
    size = 0
    for text in texts:
        yield text
        size += len(text)
        if size >= BPE_SAMPLE:
            return
