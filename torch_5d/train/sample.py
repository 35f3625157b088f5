"""A sample of the trained model's text, drawn by plain transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from torch_5d.models.hf import peft_files
from torch_5d.train.data import Data

MAX_PARAMETERS = 10**9  # Every rank gathers the whole model.
MAX_TOKENS = 100


def sample(model: Any, weights: dict[str, Tensor], prompt: list[int], data: Data, seed: int) -> str:
    """`model` is a plain one, which takes the `weights`."""
    # A tied weight may stand under one of its names only.
    own = dict(model.named_parameters())
    model.load_state_dict(model.state_dict() | weights | {name: weights[name] for name in own})
    tokenizer = data.tokenizer
    # The config's own special ids may belong to another tokenizer.
    peft_files.base(model.eval()).generation_config = GenerationConfig(
        max_new_tokens=min(MAX_TOKENS, data.length - len(prompt)),
        do_sample=True,
        temperature=0.7,
        top_k=20,
        suppress_tokens=[*tokenizer.end, *range(tokenizer.backend.get_vocab_size(), data.vocab_size)],
    )
    torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    return tokenizer.decode(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids))[0].tolist())
