"""PEFT's `trainable_token_indices`: a few trained rows in the place of an embedding's, and of a tied head's.

PEFT writes them into a copy of the whole table, of which a tensor rank has only a range.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import host
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change
from torch_5d.models.hf import lora


def changes(model: nn.Module, head: nn.Module) -> list[Change]:
    found: list[Change] = []
    for name, layer in model.named_modules():
        if not lora.trains_tokens(layer):
            continue
        if layer.base_layer is head:
            found.append((vars(layer), "forward", head.__call__))
        elif isinstance(layer.base_layer, nn.Embedding):
            found.append((vars(layer), "forward", partial(_embed, layer)))
        else:
            raise PlanError(f"{name} trains tokens of a layer that is neither an embedding nor the head.")
    return found


def _trained(layer: Any) -> list[tuple[list[int], Tensor]]:
    """Each active adapter's tokens, and their rows."""
    active = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    rows = layer.trainable_tokens_delta
    return [(list(layer.token_indices[name]), rows[name]) for name in active if name in rows]


def _embed(layer: Any, ids: Tensor) -> Tensor:
    table = layer.base_layer
    found = table(ids)
    for tokens, rows in _trained(layer):
        trained = host.send(torch.tensor(tokens, device="cpu"), ids.device)
        is_trained, which = (ids[..., None] == trained).max(-1)
        own = rows[which].to(found.dtype) * getattr(table, "embed_scale", 1)
        if table.padding_idx in tokens:
            own = torch.where((ids == table.padding_idx)[..., None], own.detach(), own)
        found = torch.where(is_trained[..., None], own.to(found.dtype), found)
    return found


def head_weight(wrappers: list[Any], weight: Tensor, entries: range) -> Tensor:
    """`weight` holds these entries of the vocabulary."""
    for tokens, rows in (pair for layer in wrappers for pair in _trained(layer)):
        here = [(i, token - entries.start) for i, token in enumerate(tokens) if token in entries]
        if here:
            which, places = host.send(torch.tensor(here, device="cpu"), weight.device).unbind(1)
            weight = weight.index_copy(0, places, rows[which].to(weight.dtype))
    return weight
