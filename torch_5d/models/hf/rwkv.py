"""RWKV in transformers, whose forward halves its weights every `rescale_every` blocks when it evaluates."""

from functools import partial
from typing import Any

from torch import nn

from torch_5d.core import hf_compat
from torch_5d.core.patch import Change


def _is_rwkv(module: nn.Module) -> bool:
    return "layers_are_rescaled" in vars(module)


def rescales(module: Any) -> bool:
    """Whether any weight would change. The first `rescale_every` blocks' are divided by 1."""
    return _is_rwkv(module) and 0 < module.config.rescale_every < len(module.blocks)


def _note_mode(module: Any) -> None:
    module.layers_are_rescaled = not module.training


def changes(model: nn.Module) -> list[Change]:
    """Spares the blocks those divisions by 1, since a stage may not hold their weights."""
    shallow = [module for module in model.modules() if _is_rwkv(module) and not rescales(module)]
    return [(vars(module), hf_compat.RWKV_RESCALE, partial(_note_mode, module)) for module in shallow]
