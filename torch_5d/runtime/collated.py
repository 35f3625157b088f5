"""The keys that transformers' and TRL's collators add to a batch, and what they mean here."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_ENDS = ("cu_seq_lens_q", "cu_seq_lens_k")
COUNTING = ("completion_mask", "assistant_masks")  # 1 at the tokens whose labels count
# The longest document follows from the ends, and a tokenizer's bookkeeping says nothing to a model.
KEYS = (*_ENDS, "seq_idx", "max_length_q", "max_length_k", *COUNTING, "special_tokens_mask", "length")


def document_starts(batch: Mapping[str, Any], shape: torch.Size, padding: Tensor | None) -> Tensor | None:
    """True at each document's first token, if the batch marks them other than by positions."""
    numbers = {
        key: _numbers(key, x, shape) for key in (*_ENDS, "seq_idx") if (x := batch.get(key)) is not None
    }
    found = {key: _starts(x, padding) for key, x in numbers.items()}
    for key, starts in found.items():
        check_same(starts, found[first := next(iter(found))], key, first)
    return next(iter(found.values()), None)


def check_same(starts: Tensor, others: Tensor, key: str, other_key: str) -> None:
    if len(places := (starts != others).nonzero()):
        row, place = places[0].tolist()
        raise ValueError(
            f"{key} and {other_key} disagree on whether a document starts at token {place} of row {row}. "
            "Pass them as the collator made them, and cut none of them apart from input_ids."
        )


def positions_from(starts: Tensor) -> Tensor:
    places = torch.arange(starts.size(1), device="cpu")
    return places - (places * starts).cummax(1).values


def _numbers(key: str, x: Any, shape: torch.Size) -> Tensor:
    """Each token's document."""
    if not isinstance(x, Tensor) or x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        found = f"has the dtype {x.dtype}" if isinstance(x, Tensor) else f"is a {type(x).__name__}"
        raise ValueError(f"{key} {found}. Use a tensor of integers.")
    x = x.to("cpu", torch.long)
    if key == "seq_idx":
        if x.shape != shape:
            raise ValueError(
                f"seq_idx has the shape {tuple(x.shape)}. Use a tensor shaped like input_ids, {tuple(shape)}."
            )
        return x
    if x.ndim != 1 or not len(x) or x[0] != 0 or x[-1] != shape.numel() or (x.diff() < 0).any():
        found = f"runs from {int(x[0])} to {int(x[-1])}" if x.ndim == 1 and len(x) else "is no list of ends"
        raise ValueError(
            f"{key} {found}. Use 0 and then each document's end, in order, up to the {shape.numel()} tokens "
            "of input_ids."
        )
    return torch.repeat_interleave(x.diff()).view(shape)


def _starts(numbers: Tensor, padding: Tensor | None) -> Tensor:
    """Padding starts no document."""
    if padding is None:
        return F.pad(numbers.diff() != 0, (1, 0), value=True)
    places = torch.arange(numbers.size(1), device="cpu").expand_as(numbers)
    last_real = places.masked_fill(padding, -1).cummax(1).values[:, :-1]
    changes = numbers[:, 1:] != numbers.gather(1, last_real.clamp(min=0))
    return F.pad(changes & ~padding[:, 1:] & (last_real >= 0), (1, 0), value=True)
