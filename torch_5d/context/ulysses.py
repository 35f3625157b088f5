"""Ulysses: neighbouring ranks trade their tokens of all heads for all their tokens of some heads.

Heads need not divide. KV heads are dealt out whole, with their query heads. If there are fewer of them
than ranks, several ranks get a copy of one and part its query heads, and a rank may be left with none.
"""

from collections.abc import Sequence

from torch import Tensor

from torch_5d.context import order
from torch_5d.context.blocks import zeros
from torch_5d.context.tokens import Tokens
from torch_5d.core.collectives import exchange


def deal_heads(heads: int, kv_heads: int, size: int) -> list[tuple[slice, slice]]:
    """Each rank's query heads and KV heads."""
    group = heads // kv_heads
    if kv_heads >= size:
        return [(slice(kv.start * group, kv.stop * group), kv) for kv in _parts(0, kv_heads, size)]
    return [
        (q, slice(kv, kv + (q.stop > q.start)))
        for kv, ranks in enumerate(_parts(0, size, kv_heads))
        for q in _parts(kv * group, group, ranks.stop - ranks.start)
    ]


def _parts(start: int, count: int, parts: int) -> list[slice]:
    return [slice(start + count * i // parts, start + count * (i + 1) // parts) for i in range(parts)]


class Trade:
    """The trade among this rank's `inner` neighbours. It moves one tensor like q, then any like k."""

    def __init__(self, tokens: Tokens, heads: int, kv_heads: int) -> None:
        self.tokens, self.counts = tokens, (heads, kv_heads, kv_heads)
        self.lane = tokens.rank % tokens.inner
        self.deals = [(q, kv, kv) for q, kv in deal_heads(heads, kv_heads, tokens.inner)]
        self.heads = self.deals[self.lane][0]

    def to_heads(self, *tensors: Tensor) -> list[Tensor]:
        """[b, s/cp, h, d] -> [b, s/cp x inner, h/inner, d]"""
        sends = [[x[:, :, heads] for x, heads in zip(tensors, deal, strict=False)] for deal in self.deals]
        received = self._all_to_all(sends, [sends[self.lane]] * len(sends))
        return [order.join(shares, 1) for shares in zip(*received, strict=True)]

    def to_tokens(self, *tensors: Tensor) -> list[Tensor]:
        """[b, s/cp x inner, h/inner, d] -> [b, s/cp, h, d], summing the copies of a head."""
        size, local = self.tokens.inner, self.tokens.local_length
        sends = [[order.share(x, size, lane, 1) for x in tensors] for lane in range(size)]
        totals = [
            zeros(x.new_empty(()).expand(len(x), local, count, x.shape[-1]))
            for x, count in zip(tensors, self.counts, strict=False)
        ]
        places = [[x[:, :, heads] for x, heads in zip(totals, deal, strict=False)] for deal in self.deals]
        for mine, parts in zip(places, self._all_to_all(sends, places), strict=True):
            for place, part in zip(mine, parts, strict=True):
                place.add_(part)
        return [x.to(tensors[0].dtype) for x in totals]

    def _all_to_all(self, sends: Sequence[list[Tensor]], like: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        """Sends each neighbour its tensors as one message, and returns theirs, shaped as in `like`."""
        group, first = self.tokens.group, self.tokens.rank - self.lane
        assert group is not None
        received, outgoing, incoming = list(sends), [], []
        for lane in range(len(sends)):
            if lane != self.lane:
                message, places = _message(sends[lane], sends[lane][0])
                for place, x in zip(places, sends[lane], strict=True):
                    place.copy_(x)
                outgoing.append((first + lane, message))
                message, received[lane] = _message(like[lane], sends[lane][0])
                incoming.append((first + lane, message))
        exchange(outgoing, incoming, group).wait()
        return received


def _message(like: list[Tensor], kind: Tensor) -> tuple[Tensor, list[Tensor]]:
    """A flat buffer with the dtype and device of `kind`, and views of it with the shapes of `like`."""
    sizes = [x.numel() for x in like]
    flat = kind.new_empty(sum(sizes))
    return flat, [part.view(x.shape) for part, x in zip(flat.split(sizes), like, strict=True)]
