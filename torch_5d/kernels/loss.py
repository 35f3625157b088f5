"""Cross-entropy over a rank's range of the vocabulary, as two operators with the ranks' sum between them.

On CUDA `softmax_statistics` reads each logit once, and `cross_entropy_gradient` reads it again and writes its
gradient in its place. Bias, scale and cap are applied in registers both times:

    final = cap * tanh(scale * (logits + bias) / cap), or without the tanh if cap is 0

`columns` has each token's target as an index into this range. It lies outside if another rank has the target.
"""

import torch
from torch import Tensor

from torch_5d.kernels import forms

_SAFE = 60  # Within this of zero, a vocabulary's exponentials neither overflow nor vanish in fp32.
_SLAB = 2**19  # logits


def widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def workspace(logits: Tensor) -> Tensor:
    """What both operators take for the head's product. The plain forms work in it, so theirs is wide."""
    return logits if forms.is_fused(logits) else widened(logits)


def finalise_(logits: Tensor, bias: Tensor | None, scale: float, cap: float) -> Tensor:
    if bias is not None:
        logits += bias
    if cap:
        return logits.mul_(scale / cap).tanh_().mul_(cap)
    return logits if scale == 1 else logits.mul_(scale)


def slope(final: Tensor, scale: float, cap: float) -> Tensor | float:
    """The derivative of the final logits by the head's own."""
    return torch.addcmul(final.new_full((), scale), final, final, value=-scale / cap**2) if cap else scale


def own_columns(columns: Tensor, entries: int) -> tuple[Tensor, Tensor]:
    """[n, 1] each: a valid column, and whether it is the target."""
    columns = columns.unsqueeze(1)
    column = columns.clamp(0, entries - 1)
    return column, column == columns


def _plain_statistics(
    logits: Tensor, bias: Tensor | None, columns: Tensor, scale: float, cap: float
) -> Tensor:
    """Leaves the final logits if they are capped, for the slope. Otherwise it leaves exp(final - top)."""
    final, (column, mine) = finalise_(logits, bias, scale, cap), own_columns(columns, logits.size(1))
    picked = final.gather(1, column).where(mine, 0)
    if 0 < cap <= _SAFE:
        lse = top = final.exp().sum(1, keepdim=True).log_()
    else:
        top = final.amax(1, keepdim=True)
        lse = (final - top if cap else final.sub_(top)).exp_().sum(1, keepdim=True).log_().add_(top)
    return torch.stack([lse, picked, top]).squeeze(2)


def _plain_gradient(
    logits: Tensor,
    bias: Tensor | None,
    columns: Tensor,
    scale: float,
    cap: float,
    lse: Tensor,
    top: Tensor,
    weights: Tensor,
    z: float,
) -> Tensor:
    (column, mine), factor = own_columns(columns, logits.size(1)), slope(logits, scale, cap)
    if cap:
        logits.sub_(top[:, None]).exp_()
    elif scale != 1:
        weights = weights * scale
    each = (top - lse).exp_().mul_(weights * (1 + 2 * z * lse) if z else weights)
    logits.mul_(each.unsqueeze(1)).scatter_add_(
        1, column, (weights.unsqueeze(1) * mine).neg_().to(logits.dtype)
    )
    if cap:
        logits.mul_(factor)
    return logits.new_empty(0) if bias is None else logits.sum(0)


def _plain_moments(logits: Tensor, bias: Tensor | None, columns: Tensor, scale: float, cap: float) -> Tensor:
    """In slabs of the range that are small enough to stay in a CPU's cache."""
    width, slabs = max(1, (_SLAB if logits.is_cpu else 16 * _SLAB) // max(len(logits), 1)), []
    for start in range(0, logits.size(1), width):
        own = slice(start, start + width)
        final = logits[:, own].to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        finalise_(final, None if bias is None else bias[own], scale, cap)
        column, mine = own_columns(columns - start, final.size(1))
        picked, total = final.gather(1, column).where(mine, 0)[:, 0], final.sum(1)
        top = final.amax(1).clamp_(min=torch.finfo(final.dtype).min / 2)
        shares = final.sub_(top[:, None]).exp()
        mass = shares.sum(1)
        mean = final.mul_(shares).nansum(1) / mass + top  # A logit of -inf adds nothing.
        squares = shares.square_().sum(1).log_() + 2 * top
        slabs.append(torch.stack([mass.log_() + top, picked, top, mean, squares, total]))
    return merge_moments(torch.stack(slabs))


def merge_moments(ranges: Tensor) -> Tensor:
    """[ranges, 6, n] -> [6, n]: `softmax_moments` over several ranges, from those of each."""
    lse, picked, top, mean, squares, total = ranges.unbind(1)
    whole = lse.logsumexp(0)
    mean = (mean * (lse - whole).exp()).nansum(0)  # A range of -inf has no mean.
    return torch.stack([whole, picked.sum(0), top.amax(0), mean, squares.logsumexp(0), total.sum(0)])


def _wide_empty(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))


# [3, n]: over this range, the log-sum-exp, the target's logit or 0, and `top`, which no logit exceeds.
# It may overwrite `logits`, which only `cross_entropy_gradient` can read afterwards.
softmax_statistics = forms.define(
    "softmax_statistics",
    "(Tensor(a!) logits, Tensor? bias, Tensor columns, float scale, float cap) -> Tensor",
    _plain_statistics,
    lambda logits, *_: _wide_empty(logits, 3, logits.size(0)),
)
# [6, n]: over this range, the log-sum-exp, the target's logit or 0, the largest logit, the logits' mean under
# their softmax, the log-sum-exp of their doubles, and their sum. It leaves `logits` as they are.
softmax_moments = forms.define(
    "softmax_moments",
    "(Tensor logits, Tensor? bias, Tensor columns, float scale, float cap) -> Tensor",
    _plain_moments,
    lambda logits, *_: _wide_empty(logits, 6, logits.size(0)),
)
# Turns `logits` into the gradient of sum(weights * (lse - target's logit + z * lse^2)), where `lse` is over
# all ranges. It returns the bias's gradient, which is empty if there is no bias.
cross_entropy_gradient = forms.define(
    "cross_entropy_gradient",
    "(Tensor(a!) logits, Tensor? bias, Tensor columns, float scale, float cap, Tensor lse, Tensor top, "
    "Tensor weights, float z) -> Tensor",
    _plain_gradient,
    lambda logits, bias, *_: _wide_empty(logits, 0 if bias is None else logits.size(1)),
)
