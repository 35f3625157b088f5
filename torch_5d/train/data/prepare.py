"""Opens a recipe's training and validation data, and checks their start."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from torch_5d.train.data import order, tokenizer
from torch_5d.train.data.corpus import Corpus, Files, open_corpus
from torch_5d.train.data.encoder import Encoder
from torch_5d.train.data.stream import Data
from torch_5d.train.errors import InputError
from torch_5d.train.recipe import Recipe, Torch5D

CHECKED_TOKENS = 2**18


def open_data(recipe: Recipe, config: PreTrainedConfig, assets: str) -> tuple[Data, Data | None, list[str]]:
    """The training data, the validation data, and warnings. `assets` is the tokenizer's folder, or empty."""
    training, validation = _data(recipe, config.get_text_config(), assets)
    warnings = []
    for data in filter(None, (training, validation)):
        warnings += _check_length(data, config)
        data.check(CHECKED_TOKENS)
    return training, validation, warnings


def _data(recipe: Recipe, config: PreTrainedConfig, assets: str) -> tuple[Data, Data | None]:
    training, validation, ours = recipe.training, recipe.validation, recipe.torch_5d
    corpus = open_corpus("training", training.dataset, training.dataset_path, ours, config.vocab_size)
    held_out = None
    if validation.enable:
        held_out = open_corpus(
            "validation", validation.dataset, validation.dataset_path, ours, config.vocab_size
        )
    encoder = _encoder(recipe, config, assets, corpus, held_out)
    seed = recipe.debug.seed if ours.shuffle else None
    data = Data("training", corpus, encoder, training.seq_len, repeat=True, seed=seed)
    length = validation.seq_len or training.seq_len
    return data, Data("validation", held_out, encoder, length, repeat=False) if held_out else None


def _encoder(
    recipe: Recipe, config: PreTrainedConfig, assets: str, corpus: Corpus, held_out: Corpus | None
) -> Encoder:
    ours = recipe.torch_5d
    tokenised = all(isinstance(x, Files) and x.tokenised for x in (corpus, held_out) if x)
    tokens = None
    if ours.tokenizer == "bpe":
        tokens = tokenizer.byte_level(config.vocab_size, _texts(corpus, ours, config.vocab_size))
    elif ours.tokenizer is None and assets:
        try:
            tokens = tokenizer.pretrained(assets)
        except InputError:
            if not tokenised or ours.sample_prompt:
                raise
    elif ours.tokenizer or not tokenised:
        tokens = tokenizer.byte_level()
    if tokens:
        return Encoder(tokens, config.vocab_size, ours, tokens.end)
    if ours.sample_prompt:
        raise InputError("torch_5d.sample_prompt needs the data's tokenizer. Set model.hf_assets_path.")
    # A config class's own default would be some other token in this data.
    ends = config.eos_token_id if "model_type" not in ours.config else ours.config.get("eos_token_id")
    ends = () if ends is None else (ends,) if isinstance(ends, int) else tuple(ends)
    return Encoder(tokenizer.byte_level(), config.vocab_size, ours, ends, needs_tokenizer=False)


def _texts(corpus: Corpus, keys: Torch5D, vocab_size: int) -> Iterator[str]:
    """The start of the corpus, from which byte pairs are learnt."""
    plain = Encoder(tokenizer.byte_level(), vocab_size, keys, ())
    shards = corpus.shards(None)
    for record, _ in order.records(
        shards, order.Place(), seed=None, unordered=corpus.unordered, repeat=False
    ):
        yield plain.tokenizer.decode(plain(record).ids.tolist())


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
