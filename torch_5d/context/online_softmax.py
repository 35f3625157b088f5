"""This rank's queries against one block of keys after another, with running sums in fp32.

Tensors are [batch, tokens, heads, size], and `lse` is [batch, tokens, heads]. With a weight `up`, a block's
k and v are MLA's latents and rotary keys. No kernel's result is changed in place, since
`torch.utils.checkpoint` may be keeping it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.context import latents
from torch_5d.context.tokens import RingRoute, Tokens
from torch_5d.kernels.attention import backends
from torch_5d.kernels.attention.call import UNSEEN, KernelCall, Scoring, wide
from torch_5d.kernels.attention.masks import Band
from torch_5d.kernels.attention.merge import merge


class Kernel(NamedTuple):
    """How one call of attention is computed."""

    tokens: Tokens
    band: Band
    scoring: Scoring
    route: RingRoute
    v_size: int

    @classmethod
    def of(cls, q: Tensor, v_size: int, tokens: Tokens, band: Band, scoring: Scoring) -> "Kernel":
        backend = backends.choose(q, v_size, scoring, tokens.documents)
        return cls(tokens, band, scoring, tokens.route(band, backend), v_size)


class PartialSum:
    """A sum of parts of a tensor. A first part that covers it stays as it is until another comes."""

    def __init__(self, like: Tensor, shape: Sequence[int] | None = None) -> None:
        self.shape = torch.Size(like.shape if shape is None else shape)
        self.dtype, self.device = wide(like), like.device
        self.total: Tensor | None = None
        self.writable = False

    @classmethod
    def into(cls, total: Tensor) -> "PartialSum":
        """A sum that goes on in `total`."""
        made = cls(total)
        made.total, made.writable = total, True
        return made

    def adopts(self, part: Tensor) -> bool:
        if self.total is not None or part.numel() != self.shape.numel():
            return False
        self.total = part.reshape(self.shape)
        return True

    def add(self, part: Tensor, place: Callable[[Tensor], Tensor] = lambda x: x) -> None:
        if not self.adopts(part):
            place(self.widened()).add_(part)

    def widened(self) -> Tensor:
        """The sum so far in fp32, to be changed in place."""
        if self.total is None:
            self.total = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        elif not self.writable:
            self.total = self.total.to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        self.writable = True
        return self.total

    def result(self) -> Tensor:
        return self.widened() if self.total is None else self.total


class OnlineSoftmax:
    """The softmax over the keys so far."""

    def __init__(self, kernel: Kernel, q: Tensor, up: Tensor | None) -> None:
        self.scoring, self.q, self.up = kernel.scoring, q, up
        self.out = PartialSum(q, (*q.shape[:3], kernel.v_size))
        self.lse: Tensor | None = None

    def add(self, calls: Sequence[KernelCall], k: Tensor, v: Tensor) -> None:
        if calls and self.up is not None:
            k, v = latents.expand(self.q, k, v, self.up)
        for call in calls:
            out, lse = call.forward(call.of_queries(self.q), call.of_keys(k), call.of_keys(v), self.scoring)
            if self.out.adopts(out):
                self.lse = lse.clamp(min=UNSEEN).reshape(self.q.shape[:3])
                continue
            self.lse = self._lse().contiguous()
            so_far = call.of_queries(self.lse)
            merge(call.of_queries(self.out.widened()), out, (lse - so_far).sigmoid_())
            so_far.copy_(torch.logaddexp(so_far, lse))

    def _lse(self) -> Tensor:
        return self.q.new_full(self.q.shape[:3], UNSEEN, dtype=wide(self.q)) if self.lse is None else self.lse

    def result(self, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """A sink is one more key, whose value is zero."""
        out, lse = self.out.result(), self._lse()
        if sinks is not None:
            sinks = sinks.to(lse.dtype)
            share = (lse - sinks).sigmoid_().unsqueeze(-1)
            out, lse = torch.mul(out, share, out=self.q.new_empty(out.shape)), torch.logaddexp(lse, sinks)
        return out.to(self.q.dtype).contiguous(), lse


class OnlineSoftmaxBackward:
    """The gradients of the queries, and of `up`, from the keys so far."""

    def __init__(
        self, kernel: Kernel, grad: Tensor, q: Tensor, up: Tensor | None, out: Tensor, lse: Tensor
    ) -> None:
        self.scoring, self.q, self.up, self.by_query = kernel.scoring, q, up, (grad, q, out, lse)
        self.dq, self.d_up = PartialSum(q), None if up is None else PartialSum(up)

    def add(self, calls: Sequence[KernelCall], k: Tensor, v: Tensor, dk: PartialSum, dv: PartialSum) -> None:
        if self.up is None or self.d_up is None:
            self._add(calls, k, v, dk, dv)
        elif calls:
            keys, values = latents.expand(self.q, k, v, self.up)
            d_keys, d_values = PartialSum(keys), PartialSum(values)
            self._add(calls, keys, values, d_keys, d_values)
            del keys, values
            parts = latents.contract(d_keys.result(), d_values.result(), k, v, self.up)
            for total, part in zip((dk, dv, self.d_up), parts, strict=True):
                total.add(part)

    def _add(self, calls: Sequence[KernelCall], k: Tensor, v: Tensor, dk: PartialSum, dv: PartialSum) -> None:
        for call in calls:
            grad, q, out, lse = map(call.of_queries, self.by_query)
            parts = call.backward(grad, q, call.of_keys(k), call.of_keys(v), out, lse, self.scoring)
            self.dq.add(parts[0], call.of_queries)
            dk.add(parts[1], call.of_keys)
            dv.add(parts[2], call.of_keys)

    def results(self, dk: Tensor, dv: Tensor) -> tuple[Tensor, ...]:
        """The gradients of q, k, v and any `up`."""
        return self.dq.result(), dk, dv, *([] if self.d_up is None else [self.d_up.result()])
