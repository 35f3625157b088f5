"""Scans and causal convolutions over a sharded sequence, each document starting afresh.

A scan's heads are independent, so ranks trade their tokens of all heads for all tokens of some heads, and any
kernel runs as it is. A convolution needs only the few tokens before each run that a rank holds: its halo.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.context.sequences import Sequences
from torch_5d.context.tokens import Tokens
from torch_5d.context.ulysses import deal_heads
from torch_5d.core import host
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective


class Boundaries:
    """The documents of all rows, laid end to end in one, as fast kernels take them."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.device = lengths, device

    @cached_property
    def cu_seqlens(self) -> Tensor:
        return host.send(torch.tensor([0, *self.lengths], device="cpu").cumsum(0), self.device)

    @cached_property
    def seq_idx(self) -> Tensor:
        numbers = torch.repeat_interleave(torch.tensor(self.lengths, device="cpu"))
        return host.send(numbers.int()[None], self.device)


# On tensors of [b, s, heads or their groups, ...] with these heads. Its result is shaped like the first.
Kernel = Callable[[Sequence[Tensor], slice, Boundaries | None], Tensor]


class _Halo(NamedTuple):
    lent: Tensor  # this rank's tokens that others need, by peer
    sent: list[int]  # how many go to each peer
    received: list[int]
    sources: Tensor  # of each extended token: among the rank's own, then those received, then one of zeros
    kept: Tensor  # where the rank's own lie among the extended


class Scans(Sequences):
    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        super().__init__(tokens, device)
        self.boundaries = Boundaries(self.lengths(self.starts.size(1)), device) if self.packed else None
        self.plain = self.size == 1 and not self.packed
        self._halos: dict[tuple[int, int], _Halo] = {}

    def scan(self, kernel: Kernel, tensors: Sequence[Tensor], takes_boundaries: bool) -> Tensor:
        """Tensors are [b, s/cp, heads or their groups, ...], and the result is like the first."""
        heads = tensors[0].size(2)
        if self.size == 1:
            return self._by_document(kernel, tensors, slice(0, heads), takes_boundaries)
        dealt = deal_heads(heads, min(x.size(2) for x in tensors), self.size)
        deals = [[own if x.size(2) == heads else groups for own, groups in dealt] for x in tensors]
        whole = _Trade.apply(self, deals, True, *tensors)  # -> [b, s, heads/cp, ...]
        if whole[0].size(2):
            result = self._by_document(kernel, whole, dealt[self.rank][0], takes_boundaries)
        else:  # There are fewer heads than ranks.
            result = whole[0]
        if not all(own.stop > own.start for own, _ in dealt) and not result.requires_grad:
            result = result.detach().requires_grad_()  # so that all ranks or none trade its gradient
        return _Trade.apply(self, deals[:1], False, result)[0]  # -> [b, s/cp, heads, ...]

    def _by_document(self, kernel: Kernel, tensors: Sequence[Tensor], heads: slice, at_once: bool) -> Tensor:
        like, boundaries = tensors[0], self.boundaries
        if boundaries is None:
            return kernel(tensors, heads, None).to(like.dtype)
        row = [x.flatten(0, 1)[None] for x in tensors]
        if at_once:
            result = kernel(row, heads, boundaries)
        else:
            documents = zip(*(x.split(boundaries.lengths, 1) for x in row), strict=True)
            result = torch.cat([kernel(document, heads, None) for document in documents], 1)
        return result.to(like.dtype).reshape(like.shape)

    def convolve(self, kernel: Kernel, x: Tensor, reach: int, takes_boundaries: bool) -> Tensor:
        """x is [b, s/cp, channels], and the kernel looks `reach` tokens back."""
        if self.size == 1 and (takes_boundaries or self.boundaries is None):
            return self.scan(kernel, [x], takes_boundaries)
        if (halo := self._halos.get((len(x), reach))) is None:
            halo = self._halos[len(x), reach] = self._plan_halo(len(x), reach)
        pool = [x.flatten(0, 1), x.new_zeros(1, x.size(2))]
        if self.size > 1:
            there = partial(self._all_to_all, sent=halo.sent, received=halo.received)
            back = partial(self._all_to_all, sent=halo.received, received=halo.sent)
            lent = x.transpose(0, 1).index_select(0, halo.lent)
            pool.insert(1, AutogradCollective(there, back)(lent).flatten(0, 1))
        extended = torch.cat(pool).index_select(0, halo.sources)[None]
        return kernel([extended], slice(0, x.size(2)), None)[0].index_select(0, halo.kept).view(x.shape)

    def _plan_halo(self, rows: int, reach: int) -> _Halo:
        """All rows become one, with `reach` tokens before each run: its document's own, or else zeros."""
        order, local, places = self.layout.order, self.layout.local, self.places
        back = torch.arange(-reach, 0, device="cpu")
        wanted = []  # by each rank, as places among all ranks' tokens
        for rank, spans in enumerate(self.layout.held):
            before = (torch.tensor([span.start for span in spans], device="cpu")[:, None] + back).flatten()
            found = order[before[before >= 0]].unique()
            wanted.append(found[found // local != rank])
        lent = [found[found // local == self.rank] % local for found in wanted]
        mine = wanted[self.rank]

        firsts = self.firsts.expand(rows, -1)
        begins = (firsts == places) | F.pad(places.diff() != 1, (1, 0), value=True)
        own = torch.arange(rows * local, device="cpu")
        kept = own + reach * begins.flatten().cumsum(0)
        row, token = begins.nonzero().T[:, :, None]
        before = places[token] + back  # [runs, reach]
        held = order[before.clamp(min=0)]
        borrowed = len(own) + torch.searchsorted(mine, held) * rows + row
        source = torch.where(held // local == self.rank, row * local + held % local, borrowed)
        sources = own.new_empty(len(own) + source.numel())
        sources[kept] = own
        zeros = len(own) + len(mine) * rows
        sources[kept[row * local + token] + back] = source.masked_fill(before < firsts[row, token], zeros)
        return _Halo(
            host.send(torch.cat(lent), self.device),
            [len(x) for x in lent],
            (mine // local).bincount(minlength=self.size).tolist(),
            host.send(sources, self.device),
            host.send(kept, self.device),
        )

    def _all_to_all(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result, pending = collectives.all_to_all(x, sent, received, self.group)
        pending.wait()
        return result

    def _trade(self, sends: list[list[Tensor]], shapes: list[list[torch.Size]]) -> list[list[Tensor]]:
        """For each tensor, a part for each peer. Tensors of one dtype share a message."""
        found: list[list[Tensor]] = [[] for _ in sends]
        for dtype in dict.fromkeys(parts[0].dtype for parts in sends):
            alike = [i for i, parts in enumerate(sends) if parts[0].dtype == dtype]
            pairs = [(i, peer) for peer in range(self.size) for i in alike]
            sent, received = (
                [sum(table[i][peer].numel() for i in alike) for peer in range(self.size)]
                for table in (sends, shapes)
            )
            message = sends[alike[0]][0].new_empty(sum(sent))
            for place, (i, peer) in zip(
                message.split([sends[i][p].numel() for i, p in pairs]), pairs, strict=True
            ):
                place.view(sends[i][peer].shape).copy_(sends[i][peer])
            parts = self._all_to_all(message, sent, received).split([shapes[i][p].numel() for i, p in pairs])
            for part, (i, peer) in zip(parts, pairs, strict=True):
                found[i].append(part.view(shapes[i][peer]))
        return found

    def to_heads(self, tensors: Sequence[Tensor], deals: list[list[slice]]) -> list[Tensor]:
        """[b, s/cp, heads, ...] -> [b, s, heads/cp, ...]"""
        sends = [[x[:, :, heads] for heads in deal] for x, deal in zip(tensors, deals, strict=True)]
        shapes = [[parts[self.rank].shape] * self.size for parts in sends]
        return [self.layout.join(shares, 1) for shares in self._trade(sends, shapes)]

    def to_tokens(self, tensors: Sequence[Tensor], deals: list[list[slice]]) -> list[Tensor]:
        """[b, s, heads/cp, ...] -> [b, s/cp, heads, ...], summing the copies of a group"""
        sends = [[self.layout.share(x, peer, 1) for peer in range(self.size)] for x in tensors]
        totals = [
            x.new_zeros(len(x), self.layout.local, max(heads.stop for heads in deal), *x.shape[3:])
            for x, deal in zip(tensors, deals, strict=True)
        ]
        places = [[x[:, :, heads] for heads in deal] for x, deal in zip(totals, deals, strict=True)]
        received = self._trade(sends, [[x.shape for x in row] for row in places])
        for own, parts in zip(places, received, strict=True):
            for place, part in zip(own, parts, strict=True):
                place += part
        return totals


class _Trade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scans: Scans, deals: Any, to_heads: bool, *tensors: Tensor) -> Any:
        ways = scans.to_tokens, scans.to_heads
        ctx.back = partial(ways[not to_heads], deals=deals)
        return tuple(ways[to_heads](tensors, deals))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *ctx.back(grads)
