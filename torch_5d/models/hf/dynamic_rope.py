"""transformers' dynamic RoPE keeps the table of the longest sequence that it has seen. Ours forgets it."""

from functools import partial
from typing import Any

from torch import nn

from torch_5d.core import compat
from torch_5d.core.patch import Change

_CACHED = "max_seq_len_cached"


def changes(model: nn.Module) -> list[Change]:
    return [
        (vars(module), "forward", partial(_afresh, module, module.forward))
        for module in model.modules()
        if "dynamic" in str(vars(module).get("rope_type")) and "original_max_seq_len" in vars(module)
    ]


def _afresh(module: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """A model with several kinds of layer has a table for each, under a prefix."""
    for key in [key for key in vars(module) if key.endswith(_CACHED)]:
        prefix = key.removesuffix(_CACHED)
        if vars(module)[key] is not module.original_max_seq_len:
            vars(module)[key] = module.original_max_seq_len
            compat.buffers(module)[f"{prefix}inv_freq"] = getattr(module, f"{prefix}original_inv_freq")
    return forward(*args, **kwargs)
