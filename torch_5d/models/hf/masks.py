"""The rules that stand in for transformers' attention masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_5d.models.hf.seams import Handler, Seam, Situation


@dataclass(frozen=True)
class MaskRule:
    """What the model hands its blocks in place of a mask: the rule, and later the attention to run."""

    causal: bool
    window: int | None
    attention: Callable[..., Tensor] | None = None
    chunk: int | None = None
    indexed: bool = False  # whether an indexer selects the keys
    # PaliGemma's language model asks for a mask again, and passes the one that it got.
    ndim, shape = 4, (1, 1, 1, 1)


class _Clamping(TorchFunctionMode):
    """A predicate may look places up in a table of the row, as Gemma 4's does. Ours can lie past its end."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            table, places = args
            args = table, tuple(x.clamp(max=size - 1) for x, size in zip(places, table.shape, strict=False))
        return func(*args, **kwargs or {})


def rule_of(
    mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any
) -> MaskRule | None:
    """Reads the rule off the model's own predicate, if it is causal or bidirectional, within any window."""
    if isinstance(made := options.get("attention_mask"), MaskRule):
        return made
    edge = local_size or 1
    places = torch.tensor([0, 1, edge - 1, edge, edge + 1, 2 * edge, 2 * edge + 1], device="cpu")
    zero, q, k = places[0], places[:, None], places[None]
    with _Clamping():
        sees = None if options.get("use_vmap") else mask_function(zero, zero, q, k)
    for causal in (True, False) if sees is not None and sees.is_cpu else ():
        rule = ((k <= q) | (not causal)) & (((q - k).abs() < edge) | (local_size is None))
        if sees is not None and bool((rule == sees).all()):
            return MaskRule(causal, local_size)
    return None


def _chunked(seam: Seam, now: Situation, config: Any, *_: Any, **options: Any) -> MaskRule | None:
    """Its predicate reads the left padding, on the device."""
    overlaid = any(options.get(key) is not None for key in ("or_mask_function", "and_mask_function"))
    return None if overlaid else MaskRule(True, None, chunk=config.attention_chunk_size)


HANDLERS: dict[str, Handler] = {"create_chunked_causal_mask": _chunked}
