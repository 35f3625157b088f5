"""Opens a recipe's training and validation data, and checks their start."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from torch_5d.config.source import model_class
from torch_5d.config.text_files import read_text
from torch_5d.recipe.command import is_first_rank
from torch_5d.recipe.errors import InputError, RecordError
from torch_5d.recipe.keys import MixtureEntry, Recipe, Torch5D
from torch_5d.train.data import order, tokenizer
from torch_5d.train.data.corpus import Corpus, Files, open_corpus
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.files import few
from torch_5d.train.data.messages import present
from torch_5d.train.data.mixture import MixedData
from torch_5d.train.data.processor import Processor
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
    training, validation = _data(
        recipe, config.get_text_config(), assets, kept, _processor(recipe, config, assets)
    )
    both = [*training.sets] if isinstance(training, MixedData) else [training]
    both += [validation] if validation else []
    warnings = [warning for data in (training, validation) if data for warning in _check_length(data, config)]
    # The other ranks of a launcher leave the network to the first, whose error ends them too.
    if is_first_rank() or not any(data.corpus.streamed for data in both):
        _check_keys(both)
        for data in both:
            data.check(CHECKED_TOKENS)
            _check_files(data)
    if validation:
        warnings += [x for data in training.parts for x in _check_held_out(data.corpus, validation.corpus)]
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
    recipe: Recipe, config: PreTrainedConfig, assets: str, kept: str | None, processor: Processor | None
) -> tuple[Data, Data | None]:
    training, validation, ours = recipe.training, recipe.validation, recipe.torch_5d
    job, folders = recipe.job, (recipe.metrics.save_tb_folder, recipe.profiling.save_traces_folder)
    written = ("", "source", "hf", "wandb", recipe.checkpoint.folder, *folders, job.save_config_file)
    outputs = [Path(job.dump_folder, name).expanduser() for name in written]
    held_out = None
    if validation.enable:
        held_out = open_corpus(
            "validation", validation.dataset, validation.dataset_path, ours, config.vocab_size, outputs
        )
    theirs = held_out.paths if isinstance(held_out, Files) else ()
    open_training = partial(
        open_corpus, "training", vocab_size=config.vocab_size, outputs=outputs, held_out=theirs
    )
    sets = [
        _mixture_entry(number, entry, ours, open_training) for number, entry in enumerate(ours.mixture, 1)
    ]
    sets = sets or [(open_training(training.dataset, training.dataset_path, ours), ours)]
    encoder = _encoder(recipe, config, _tokenizer(recipe, config, assets, kept, sets, held_out))
    encoder = replace(encoder, processor=processor)
    seed = recipe.debug.seed if ours.shuffle else None
    data = Data("training", sets[0][0], encoder, training.seq_len, True, seed, ours.packing)
    if ours.mixture:
        each = [replace(data, corpus=corpus, encoder=replace(encoder, keys=keys)) for corpus, keys in sets]
        data = MixedData.of(each, [entry.get("weight", 1.0) for entry in ours.mixture])
    data, length = replace(data, epochs=ours.epochs), validation.seq_len or training.seq_len
    if held_out is None:
        return data, None
    return data, Data("validation", held_out, encoder, length, repeat=False, packing=ours.packing)


def _processor(recipe: Recipe, config: PreTrainedConfig, assets: str) -> Processor | None:
    token = getattr(config, "image_token_id", None)
    if token is None or not (model_class(config) and assets) or recipe.torch_5d.tokenizer:
        return None
    return Processor(assets, token, recipe.torch_5d.image_processor)


def _mixture_entry(
    number: int, entry: MixtureEntry, ours: Torch5D, open_training: Callable[[str, str, Torch5D], Corpus]
) -> tuple[Corpus, Torch5D]:
    own: dict[str, Any] = {name: x for name, x in entry.items() if hasattr(ours, name)}
    keys = replace(ours, **own)
    try:
        return open_training(entry.get("dataset", ""), entry.get("path", ""), keys), keys
    except InputError as error:
        problem = re.sub(r"training\.(dataset_)?", "", str(error)).replace("[training] has", "It has")
        raise InputError(f"Entry {number} of torch_5d.mixture: {problem}") from None


def _tokenizer(
    recipe: Recipe,
    config: PreTrainedConfig,
    assets: str,
    kept: str | None,
    sets: list[tuple[Corpus, Torch5D]],
    held_out: Corpus | None,
) -> Tokenizer | None:
    """None if the data is all tokens, and their tokenizer is not at hand."""
    ours = recipe.torch_5d
    tokenised = all(isinstance(x, Files) and x.tokenised for x in (*(one for one, _ in sets), held_out) if x)
    if ours.tokenizer == "bpe" and kept:
        return tokenizer.restored(kept)
    if ours.tokenizer == "bpe":
        plain = _encoder(recipe, config, tokenizer.byte_level())
        each = [_texts(corpus, replace(plain, keys=keys)) for corpus, keys in sets]
        in_turn = (text for texts in itertools.zip_longest(*each) for text in texts if text is not None)
        return tokenizer.byte_level(config.vocab_size, in_turn)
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


def _check_keys(every: list[Data]) -> None:
    """A misspelt key would leave every record to be read in another way."""
    named: dict[tuple[str, str], list[Data]] = {}
    for data, setting in itertools.product(every, ("messages_key", "text_key")):
        if (key := getattr(data.encoder.keys, setting)) != getattr(Torch5D, setting):
            named.setdefault((setting, key), []).append(data)
    for (setting, key), sets in named.items():
        seen: dict[str, None] = {}
        for record in (x for data in sets for x in itertools.islice(data.records(), KEY_RECORDS)):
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
