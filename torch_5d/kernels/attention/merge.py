"""Merges one call's output into the running output, which is kept in fp32.

torch has to widen the output first, and so moves 18 bytes a number where the fused form moves 10. A ring
does this at every turn.
"""

from torch import Tensor

from torch_5d.kernels import forms


def _plain(total: Tensor, part: Tensor, weight: Tensor) -> None:
    """`total` and `part` are [..., tokens, heads, size], and `weight` is the part's share of each head."""
    total.lerp_(part.to(total.dtype), weight.unsqueeze(-1))


merge = forms.define(
    "merge_attention", "(Tensor(a!) total, Tensor part, Tensor weight) -> ()", _plain, lambda *_: None
)
