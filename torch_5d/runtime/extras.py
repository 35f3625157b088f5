"""A batch's tensors for `loss_fn`: `extras` lie as the labels do, and `logit_extras` as the logits do.

A teacher's logits among the first would each meet the student's for the token before. The loss would look
plausible, so they are looked for.
"""

import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

EXTRAS = ("extras", "logit_extras")
_SIGMAS, _MAJORITY = 5, 0.8  # Of the places that favour the next label over their own, to be sure.


def tables_of(batch: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    found: dict[str, Any] = {key: {} if batch.get(key) is None else batch[key] for key in EXTRAS}
    for key, table in found.items():
        if not isinstance(table, Mapping) or not all(isinstance(name, str) for name in table):
            raise ValueError(f"{key} is a {type(table).__name__}. Use a dict from names to tensors.")
    if both := found["extras"].keys() & found["logit_extras"].keys():
        raise ValueError(f"{min(both)!r} is in both extras and logit_extras. Keep one.")
    return found


def check_not_logits(name: str, x: Tensor, labels: Tensor, vocabulary: int) -> None:
    """For one of `extras`, which may be scores for the whole vocabulary, or the ids of the top k."""
    scores = x.ndim == 3 and x.is_floating_point() and x.size(2) >= vocabulary
    if not (scores or (x.ndim == 3 and x.dtype in (torch.int32, torch.int64))):
        return
    own, following = labels[:, :-1, None].to(x.device), labels[:, 1:, None].to(x.device)
    counted, x = ((own >= 0) & (following >= 0))[..., 0], x[:, :-1]
    mine, nexts = (
        x.gather(2, ids.clamp(min=0))[..., 0] if scores else (x == ids).any(2) for ids in (own, following)
    )
    ahead, behind = int((counted & (nexts > mine)).sum()), int((counted & (nexts < mine)).sum())
    way = "Pass a teacher's outputs in logit_extras, as it returned them, with no shift."
    if ahead - behind > _SIGMAS * math.sqrt(ahead + behind) and ahead > _MAJORITY * (ahead + behind):
        raise ValueError(
            f"extras[{name!r}] favours the next label over its own in {ahead:,} of {ahead + behind:,} "
            f"places, as logits do. extras lie as the labels do, so it would be one place off. {way}"
        )
    if scores:
        warnings.warn(
            f"extras[{name!r}] is shaped like logits, but extras lie as the labels do. {way}",
            stacklevel=1,
        )
