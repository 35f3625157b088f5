"""Opens a recipe's training and validation data, and checks their start."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from torch_5d.config.text_files import read_text
from torch_5d.recipe.command import is_first_rank
from torch_5d.recipe.errors import InputError, RecordError
from torch_5d.recipe.keys import Recipe, Torch5D
from torch_5d.train.data import order, tokenizer
from torch_5d.train.data.corpus import Corpus, Files, open_corpus
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.files import few
from torch_5d.train.data.messages import present
from torch_5d.train.data.sources import START, BadRecord, Record
from torch_5d.train.data.stream import Data
from torch_5d.train.data.tokenizer import Tokenizer

CHECKED_TOKENS = 2**18
CHECKED_FILES = 64  # The smallest, whose first record is read: a stray file is small.
KEY_RECORDS = 2**16  # Among which one must have a key that the recipe names.


def open_data(
    recipe: Recipe, config: PreTrainedConfig, assets: str, kept: str | None = None
) -> tuple[Data, Data | None, list[str]]:
    """The training data, the validation data, and warnings.

    Args:
        assets: The tokenizer's folder, or empty.
        kept: The tokenizer that the run has learnt before, as its `backend.to_str()`.
    """
    training, validation = _data(recipe, config.get_text_config(), assets, kept)
    both = list(filter(None, (training, validation)))
    warnings = [warning for data in both for warning in _check_length(data, config)]
    # The other ranks of a launcher leave the network to the first, whose error ends them too.
    if is_first_rank() or not any(data.corpus.streamed for data in both):
        _check_keys(both, recipe.torch_5d)
        for data in both:
            data.check(CHECKED_TOKENS)
            _check_files(data)
    if validation:
        warnings += _check_held_out(training.corpus, validation.corpus)
    return training, validation, warnings


def _check_held_out(training: Corpus, validation: Corpus) -> list[str]:
    """Only one who names the same data twice can be taken to mean it."""
    shared = sorted(set(training.names) & set(validation.names))
    if isinstance(training, Files) and isinstance(validation, Files):
        shared = [str(path) for path in training.shared_with(validation)]
        if shared and not (training.named_itself and validation.named_itself):
            raise InputError(
                f"training.dataset_path = {training.pattern!r} and validation.dataset_path = "
                f"{validation.pattern!r} both give {few(shared)}, so the held-out loss would be of data that "
                "trains. Move some records to a file of their own, such as validation.jsonl, or set "
                "validation.enable = false."
            )
    return [f"The recipe names {few(shared)} for both training and validation."] if shared else []


def _data(
    recipe: Recipe, config: PreTrainedConfig, assets: str, kept: str | None
) -> tuple[Data, Data | None]:
    training, validation, ours = recipe.training, recipe.validation, recipe.torch_5d
    job, folders = recipe.job, (recipe.metrics.save_tb_folder, recipe.profiling.save_traces_folder)
    written = ("", "source", "hf", recipe.checkpoint.folder, *folders, job.save_config_file)
    outputs = [Path(job.dump_folder, name).expanduser() for name in written]
    held_out = None
    if validation.enable:
        held_out = open_corpus(
            "validation", validation.dataset, validation.dataset_path, ours, config.vocab_size, outputs
        )
    theirs = held_out.paths if isinstance(held_out, Files) else ()
    corpus = open_corpus(
        "training", training.dataset, training.dataset_path, ours, config.vocab_size, outputs, theirs
    )
    encoder = _encoder(recipe, config, _tokenizer(recipe, config, assets, kept, corpus, held_out))
    seed = recipe.debug.seed if ours.shuffle else None
    data = Data("training", corpus, encoder, training.seq_len, repeat=True, seed=seed, packing=ours.packing)
    length = validation.seq_len or training.seq_len
    if held_out is None:
        return data, None
    return data, Data("validation", held_out, encoder, length, repeat=False, packing=ours.packing)


def _tokenizer(
    recipe: Recipe,
    config: PreTrainedConfig,
    assets: str,
    kept: str | None,
    corpus: Corpus,
    held_out: Corpus | None,
) -> Tokenizer | None:
    """None if the data is all tokens, and their tokenizer is not at hand."""
    ours = recipe.torch_5d
    tokenised = all(isinstance(x, Files) and x.tokenised for x in (corpus, held_out) if x)
    if ours.tokenizer == "bpe" and kept:
        return tokenizer.restored(kept)
    if ours.tokenizer == "bpe":
        plain = _encoder(recipe, config, tokenizer.byte_level())
        return tokenizer.byte_level(config.vocab_size, _texts(corpus, plain))
    if ours.tokenizer is None and assets:
        try:
            return tokenizer.pretrained(assets)
        except InputError:
            if not tokenised or ours.sample_prompt:
                raise
            return None
    return tokenizer.byte_level() if ours.tokenizer or not tokenised else None


def _encoder(recipe: Recipe, config: PreTrainedConfig, tokens: Tokenizer | None) -> Encoder:
    ours = recipe.torch_5d
    if tokens:
        tokens = tokens.with_template(_template(ours.chat_template)) if ours.chat_template else tokens
        return Encoder(tokens, config.vocab_size, ours, tokens.end)
    if ours.sample_prompt:
        raise InputError("torch_5d.sample_prompt needs the data's tokenizer. Set model.hf_assets_path.")
    # A config class's own default would be some other token in this data.
    ends = config.eos_token_id if "model_type" not in ours.config else ours.config.get("eos_token_id")
    return Encoder(
        tokenizer.byte_level(), config.vocab_size, ours, tokenizer.ids_in(ends), needs_tokenizer=False
    )


def _template(name: str) -> str:
    path, key = Path(name).expanduser(), f"torch_5d.chat_template = {name[:200]!r}"
    source = read_text(path, key, "a Jinja template", InputError)
    if "messages" not in source or path.suffix.lower() == ".json":
        raise InputError(f"{key} is no Jinja template that reads `messages`.")
    return source


def _texts(corpus: Corpus, plain: Encoder) -> Iterator[str]:
    """The start of the corpus, from which byte pairs are learnt."""
    for record, _ in order.records(corpus.shards(None), order.Place(), unordered=corpus.unordered):
        for part in plain.parts(record) or [record]:
            yield plain.tokenizer.decode(plain(part).ids.tolist())


def _check_keys(both: list[Data], keys: Torch5D) -> None:
    """A misspelt key would leave every record to be read in another way."""
    for setting in ("messages_key", "text_key"):
        if (key := getattr(keys, setting)) == getattr(Torch5D, setting):
            continue
        seen: dict[str, None] = {}
        for record in (x for data in both for x in itertools.islice(data.records(), KEY_RECORDS)):
            fields = _fields(record)
            if fields is None or key in present(fields):
                break
            seen |= dict.fromkeys(fields)
        else:
            if seen:
                raise InputError(
                    f"torch_5d.{setting} = {key!r}, which no record has. They have {list(seen)[:12]}."
                )


def _fields(record: Record) -> Mapping[str, object] | None:
    """None for plain text and for tokens, which have no keys."""
    try:
        value = record.value()
    except BadRecord as problem:
        raise RecordError(f"{record.where()}: {problem}") from None
    return value if isinstance(value, Mapping) else None


def _check_files(data: Data) -> None:
    """A file that holds something else would otherwise end the run when its turn came."""
    if isinstance(data.corpus, Files) and len(data.corpus.paths) > 1:
        smallest = sorted(data.corpus.paths, key=lambda path: path.stat().st_size)[:CHECKED_FILES]
        for path in smallest:
            for shard in replace(data.corpus, paths=(path,)).shards(None)[:1]:
                for record, _ in itertools.islice(shard(START), 1):
                    data.encoder((data.encoder.parts(record) or [record])[0])


def _check_length(data: Data, config: PreTrainedConfig) -> list[str]:
    positions = getattr(config, "max_position_embeddings", None) or data.length
    if data.length <= positions:
        return []
    problem = f"{data.name}.seq_len = {data.length} is past the model's {positions} positions."
    if getattr(config, "rope_parameters", None):  # Rotary positions have no table to run out of.
        return [problem]
    raise InputError(f"{problem} Use seq_len = {positions} or less.")


def prompt_ids(text: str, data: Data) -> list[int]:
    if not text:
        return []
    ids = [*data.tokenizer.begin, *data.tokenizer.encode(text)]
    if len(ids) >= data.length:
        raise InputError(
            f"torch_5d.sample_prompt has {len(ids)} tokens, which leaves none of seq_len = {data.length}. "
            'Shorten it, or set it to "".'
        )
    if max(ids, default=0) >= data.vocab_size:
        raise InputError(f"torch_5d.sample_prompt has id {max(ids)}, in a vocabulary of {data.vocab_size}.")
    return ids
