"""Reads off what a model does just before and after its head, so that the fused loss can do the same."""

from typing import Any

import torch
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.models.hf.structure import last_tokens

_TINY, _HUGE = 2.0**-14, 2.0**60


def ramp(hidden: Tensor, vocabulary: int) -> Tensor:
    """Logits for a stub of the head: first a tiny one, which shows a scale, and a huge one, for a cap."""
    values = torch.linspace(-40, 40, hidden[..., 0].numel() * vocabulary, dtype=torch.float64, device="cpu")
    values[:2] = torch.tensor([_TINY, _HUGE], device="cpu")
    return values.view(*hidden.shape[:-1], vocabulary).to(hidden.device)


def scale_and_cap(given: Tensor, final: Any) -> tuple[float, float | None]:
    if not isinstance(final, Tensor) or final.shape != given.shape:
        raise PlanError("The model must return its head's logits: alone, first in a tuple, or as `logits`.")
    given, final = given.flatten(), final.flatten().double()
    scale = float(f"{final[0] / _TINY:.7g}")
    cap = float(final[1]) if final[1] < scale * _HUGE / 2 else None
    ours = cap * torch.tanh(scale * given / cap) if cap else scale * given
    if not torch.allclose(ours, final, rtol=1e-5, atol=1e-7):
        raise PlanError(
            "The model does more to its logits than to scale them and cap them with tanh. "
            "Return them as they are, and do the rest in a loss_fn."
        )
    return scale, cap


def check_last(given: Tensor, final: Any, real: Tensor) -> None:
    """That a row's score is what the head gave its last token that is `real`."""
    if given.shape[:2] == real.shape and isinstance(final, Tensor):
        expected = given.take_along_dim(last_tokens(real)[..., None], 1)[:, 0]
        if torch.equal(final.to(given.dtype), expected):
            return
    raise PlanError(
        "The model does not score a row by its head's result for the last token before the padding. Subclass "
        "it, and pick or pool the hidden states before the head."
    )


def hidden_scale(normed: Tensor, taken: Tensor) -> float:
    """The factor between the norm's output and the head's input, which may be only the last positions."""
    tolerance = 4 * torch.finfo(normed.dtype).eps
    normed, taken = normed[:, -taken.size(1) :].double(), taken.double()
    if normed.shape == taken.shape:
        scale = float((normed * taken).sum() / normed.square().sum())
        if scale and torch.allclose(scale * normed, taken, rtol=tolerance, atol=1e-6):
            return 1.0 if torch.equal(normed, taken) else scale
    raise PlanError(
        "The model does more between its last block and its head than the spec's norm and a fixed scale. "
        "Put all of it in one module, and name that as the norm."
    )
