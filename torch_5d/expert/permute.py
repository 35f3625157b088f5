"""Sorts the pairs of a token and one of this rank's experts by expert, as grouped matmuls want them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core.operators import Operator, Options
from torch_5d.expert.dispatch import exchange_of
from torch_5d.expert.token_copies import RowMap, count


class Permutation(NamedTuple):
    """There is a row for each pair."""

    tokens: RowMap  # from tokens to their rows
    weights: Tensor  # [rows, 1]: the router's
    experts: Tensor  # [rows]: counted from this rank's first
    ends: Tensor  # [experts]: where each one's rows end

    def by_expert(self) -> RowMap:
        """From experts to their rows."""
        order = torch.arange(self.experts.size(0), device=self.experts.device)
        return RowMap(self.experts, order, F.pad(self.ends[:-1], (1, 0)).long()[: self.ends.size(0)])


def permute(x: Tensor, experts: Tensor, weights: Tensor, own: range, ticket: Tensor | None) -> Permutation:
    """From the [n, k] choices of tokens `x`. If they arrived with a `ticket`, some may not be of `own`."""
    held = None if ticket is None else ticket.detach()
    options = (own.start, own.stop - own.start, _fills_groups(x))
    weights, local, ends, source, order, starts = _Permute.run(None, options, weights, experts, held)
    return Permutation(RowMap(source, order, starts), weights, local, ends)


def _fills_groups(x: Tensor) -> bool:
    """Whether each expert gets one more row, of weight 0, so that none is without rows.

    On some GPUs the grouped kernel leaves such an expert's gradient unwritten. Finding those experts would
    wait for the device, and masking them would pass over all the gradients. fp16 never takes that kernel,
    and there an expert could overflow on a token that is not its own, which a weight of 0 would turn to NaN.
    """
    return not x.is_cpu and x.dtype != torch.float16


class _Permute(Operator):
    label = "permute"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        (weights, experts, ticket), (_, here, fills) = tensors, options
        if ticket is None:
            rows = experts.numel() + (here if experts.numel() > 0 and fills else 0)
        else:
            rows = torch.library.get_ctx().new_dynamic_size()
        local, source, order = (experts.new_empty(rows, dtype=torch.long) for _ in range(3))
        ends, starts = local.new_empty(here, dtype=torch.int32), local.new_empty(experts.size(0))
        return weights.new_empty(rows, 1), local, ends, source, order, starts

    @staticmethod
    def forward(
        ctx: Any, _: None, options: Any, weights: Tensor, experts: Tensor, ticket: Tensor | None
    ) -> tuple[Tensor, ...]:
        (first, here, fills), (tokens, k) = options, experts.shape
        local, flat, rows = experts.flatten().long(), weights.flatten(), tokens * k
        if ticket is not None:
            local, rows = local - first, exchange_of(ticket).pairs
            local.masked_fill_((local < 0) | (local >= here), here)
        if filled := rows > 0 and fills:
            local = torch.cat([local, torch.arange(here, device=local.device)])
            flat, rows = F.pad(flat, (0, here)), rows + here
        ends = count(local, here + 1)[:-1].cumsum(0, dtype=torch.int32)
        local, pairs = (x[:rows] for x in local.sort(stable=True))
        copies = RowMap.of(pairs // k % tokens if filled else pairs // k, tokens)
        ctx.pairs, ctx.size, ctx.shape = pairs, len(flat), weights.shape
        ctx.set_materialize_grads(False)
        return flat[pairs, None], local, ends, *copies

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if grad is not None:
            flat = grad.new_zeros(ctx.size).index_copy_(0, ctx.pairs, grad.flatten())
            grad = flat[: ctx.shape.numel()].view(ctx.shape)
        return None, None, grad, None, None
