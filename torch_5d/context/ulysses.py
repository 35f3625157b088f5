"""Ulysses: neighbouring ranks trade their tokens of all heads for all their tokens of some heads.

Heads need not divide. KV heads are dealt out whole, with their query heads. If there are fewer of them
than ranks, several ranks get a copy of one and part its query heads, and a rank may be left with none.
"""

import contextlib
from collections.abc import Iterator, Sequence

from torch import Tensor

from torch_5d.context import zigzag
from torch_5d.context.tokens import Tokens
from torch_5d.core.comm.collectives import exchange
from torch_5d.kernels.attention.call import wide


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
        with self._all_to_all(sends, [sends[self.lane]] * len(sends)) as received:
            return [zigzag.join(shares, 1) for shares in zip(*received, strict=True)]

    def to_tokens(self, *tensors: Tensor) -> list[Tensor]:
        """[b, s/cp x inner, h/inner, d] -> [b, s/cp, h, d], summing the copies of a head."""
        size, local = self.tokens.inner, self.tokens.local_length
        sends = [[zigzag.share(x, size, lane, 1) for x in tensors] for lane in range(size)]
        shapes = [(len(x), local, count, x.shape[-1]) for x, count in zip(tensors, self.counts, strict=False)]
        kind, copied = tensors[0], len(tensors) > 1 and self.counts[1] < size
        totals = [
            kind.new_zeros(shape, dtype=wide(kind)) if copied else kind.new_empty(shape) for shape in shapes
        ]
        places = [[x[:, :, heads] for x, heads in zip(totals, deal, strict=False)] for deal in self.deals]
        with self._all_to_all(sends, places) as received:
            for mine, parts in zip(places, received, strict=True):
                for place, part in zip(mine, parts, strict=True):
                    (place.add_ if copied else place.copy_)(part)
        return [x.to(kind.dtype) for x in totals]

    @contextlib.contextmanager
    def _all_to_all(
        self, sends: Sequence[list[Tensor]], like: Sequence[list[Tensor]]
    ) -> Iterator[list[list[Tensor]]]:
        """Sends each neighbour its tensors as one message, and lends theirs, shaped as in `like`."""
        group, first = self.tokens.group, self.tokens.rank - self.lane
        assert group is not None
        received, outgoing, incoming = list(sends), [], []
        for lane in range(len(sends)):
            if lane != self.lane:
                message, places = self._message(sends[lane], sends[lane][0])
                for place, x in zip(places, sends[lane], strict=True):
                    place.copy_(x)
                outgoing.append((first + lane, message))
                message, received[lane] = self._message(like[lane], sends[lane][0])
                incoming.append((first + lane, message))
        exchange(outgoing, incoming, group).wait()
        yield received
        self.tokens.buffers.give(*(message for _, message in outgoing + incoming))

    def _message(self, like: list[Tensor], kind: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A flat buffer with the dtype and device of `kind`, and views of it with the shapes of `like`."""
        sizes = [x.numel() for x in like]
        flat = self.tokens.buffers.take((sum(sizes),), kind)
        return flat, [part.view(x.shape) for part, x in zip(flat.split(sizes), like, strict=True)]
