"""Llama 4 gives every token to every expert, times a score that is zero for all but one.

Calling only that one computes the same, in the form that can be spread over ranks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core.patch import Change


def _mixtures(model: nn.Module) -> list[Any]:
    return [m for m in model.modules() if type(m).__name__ == "Llama4TextMoe" and vars(m)["top_k"] == 1]


def declare(model: nn.Module) -> None:
    """Says of its experts what other classes say of theirs. The model itself reads neither attribute."""
    for mixture in _mixtures(model):
        vars(mixture.experts).update(has_gate=True, is_transposed=True)


def _forward(mixture: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    x = hidden_states.flatten(0, -2)
    scores, logits = mixture.router(x)
    chosen = logits.topk(1).indices
    score = scores.gather(1, chosen)
    return mixture.shared_expert(x) + mixture.experts(x * score, chosen, torch.ones_like(score)), logits


def changes(model: nn.Module) -> list[Change]:
    declared = (m for m in _mixtures(model) if any("has_gate" in vars(x) for x in m.experts.modules()))
    return [(vars(mixture), "forward", partial(_forward, mixture)) for mixture in declared]
