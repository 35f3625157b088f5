"""Everything about a run that can be checked before a rank starts."""

import os
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from torch_5d.train import architecture, tokenizer, unhonoured
from torch_5d.train.corpus import Corpus, open_corpus
from torch_5d.train.data import Data
from torch_5d.train.errors import InputError
from torch_5d.train.layout import Layout, lay_out
from torch_5d.train.metrics import flops_per_token
from torch_5d.train.recipe import Recipe
from torch_5d.train.sample import MAX_PARAMETERS

CHECKED_TOKENS = 2**18


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    device: str
    layout: Layout
    config: PreTrainedConfig
    weights: str | None
    parameters: int
    flops_per_token: int
    training: Data
    validation: Data | None
    prompt: list[int]  # Empty for no sample.
    board: Path | None  # TensorBoard's folder.
    warnings: list[str]


def prepare(recipe: Recipe, left: dict[str, Any], world_size: int, device: str) -> Job:
    """Checks the recipe against the world, the model and the start of the data. `left` is not honoured."""
    unhonoured.refuse_decisive(left)
    warnings = unhonoured.warnings(left)
    layout = lay_out(recipe, world_size)
    config = architecture.config_of(recipe)
    weights = architecture.weights_of(recipe)
    model = architecture.empty_model(config, recipe.training.dtype)
    training, validation = _data(recipe, config.get_text_config().vocab_size)
    for data in filter(None, (training, validation)):
        warnings += _check_length(data, config)
        data.check(CHECKED_TOKENS)
    prompt = _prompt(recipe.torch_5d.sample_prompt, training)
    if prompt and model.num_parameters() > MAX_PARAMETERS:
        warnings.append(f"No sample is drawn from a model of more than {MAX_PARAMETERS:,} parameters.")
        prompt = []
    return Job(
        recipe=recipe,
        device=device,
        layout=layout,
        config=config,
        weights=weights,
        parameters=model.num_parameters(),
        flops_per_token=flops_per_token(model, training.length),
        training=training,
        validation=validation,
        prompt=prompt,
        board=_board(recipe),
        warnings=warnings,
    )


def _data(recipe: Recipe, vocab_size: int) -> tuple[Data, Data | None]:
    training, validation, key = recipe.training, recipe.validation, recipe.torch_5d.text_key
    corpus = open_corpus("training", training.dataset, training.dataset_path, key)
    tokens = _tokenizer(recipe, vocab_size, corpus)
    data = Data("training", corpus, tokens, vocab_size, training.seq_len, repeat=True)
    if not validation.enable:
        return data, None
    held_out = open_corpus("validation", validation.dataset, validation.dataset_path, key)
    length = validation.seq_len or training.seq_len
    return data, Data("validation", held_out, tokens, vocab_size, length, repeat=False)


def _tokenizer(recipe: Recipe, vocab_size: int, corpus: Corpus) -> tokenizer.Tokenizer:
    kind, assets = recipe.torch_5d.tokenizer, architecture.assets_of(recipe)
    if kind is None and assets:
        return tokenizer.pretrained(assets)
    return tokenizer.byte_level(vocab_size, corpus) if kind == "bpe" else tokenizer.byte_level()


def _check_length(data: Data, config: PreTrainedConfig) -> list[str]:
    positions = getattr(config, "max_position_embeddings", None) or data.length
    if data.length <= positions:
        return []
    problem = f"{data.name}.seq_len = {data.length} is past the model's {positions} positions."
    if getattr(config, "rope_parameters", None):  # Rotary positions have no table to run out of.
        return [problem]
    raise InputError(f"{problem} Use seq_len = {positions} or less.")


def _prompt(text: str, data: Data) -> list[int]:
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


def _board(recipe: Recipe) -> Path | None:
    if not recipe.metrics.enable_tensorboard:
        return None
    folder = Path(recipe.job.dump_folder, recipe.metrics.save_tb_folder).expanduser()
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not (existing.is_dir() and os.access(existing, os.W_OK)):
        raise InputError(f"TensorBoard's files cannot be written under {existing}. Change job.dump_folder.")
    # Imported here so that forked ranks share the import, and a missing package is found now.
    import torch.utils.tensorboard  # noqa: F401

    return folder / f"{datetime.now():%Y%m%d-%H%M%S}"
