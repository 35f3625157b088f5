"""Attention for some of a busy data rank's heads, computed by an idle one.

Each rank of the lender's cp group sends those heads to the helper's rank that has its place. The helper's
group runs them through its own ring, after its own attention, and sends back the results. It keeps nothing:
backward sends the heads again. Tensors are [batch, tokens, heads, size].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.context import all_gather, ring
from torch_5d.context.buffers import MessageBuffers
from torch_5d.context.online_softmax import Kernel
from torch_5d.context.tokens import Tokens
from torch_5d.core.comm.collectives import Pending, exchange
from torch_5d.kernels.attention.call import ALL, wide
from torch_5d.kernels.attention.masks import Band

_FEW = 4  # With fewer KV heads, the query heads of each are parted, and all KV heads travel.


def units_of(heads: int, kv_heads: int) -> int:
    """Into how many parts so many heads can be cut."""
    return kv_heads if kv_heads >= min(_FEW, heads // kv_heads) else heads // kv_heads


class HeadRange(NamedTuple):
    """Some query heads, as a rectangle: of `kv_heads`, and of the query heads of each."""

    kv_heads: int
    kv: slice
    within: slice

    def view(self, x: Tensor, dim: int = 2) -> Tensor:
        """[..., heads, ...] -> [..., these KV heads, these query heads of each, ...]"""
        return x.unflatten(dim, (self.kv_heads, -1))[(slice(None),) * dim + (self.kv, self.within)]

    def of_queries(self, *tensors: Tensor) -> list[Tensor]:
        return [self.view(x).flatten(2, 3) for x in tensors]

    def of_keys(self, *tensors: Tensor) -> list[Tensor]:
        return [x[:, :, self.kv] for x in tensors]

    def of_weight(self, x: Tensor | None, heads: int) -> Tensor | None:
        """Sinks, or MLA's `up`. Every data rank has the same."""
        return None if x is None else self.view(x.unflatten(0, (heads, -1)), 0).flatten(0, 2)

    def put(self, whole: Tensor, part: Tensor) -> None:
        place = self.view(whole)
        place.copy_(part.unflatten(2, place.shape[2:4]))


class Guest(NamedTuple):
    """Another data rank's microbatch."""

    peer: int
    units: range
    rows: int
    tokens: Tokens


@dataclass
class Lending:
    """This rank's part in one microbatch's loans. It has `lent` or `guests`, never both."""

    group: ProcessGroup
    window: int | None  # of the layers that take part
    most_tokens: int  # that a rank of any data rank holds
    units: int
    lent: list[tuple[int, range]]  # to which peer
    guests: list[Guest]

    def heads(self, units: range, q: Tensor, k: Tensor) -> HeadRange | None:
        """Tensor ranks may hold fewer heads than there are units, and some units then have none."""
        kv_heads, count = k.shape[2], units_of(q.shape[2], k.shape[2])
        part = slice(*(-(-edge * count // self.units) for edge in (units.start, units.stop)))
        if part.start == part.stop:
            return None
        return HeadRange(kv_heads, part, ALL) if count == kv_heads else HeadRange(kv_heads, ALL, part)


def own_transport(tokens: Tokens) -> ModuleType:
    return all_gather if tokens.gathers else ring


class _Messages:
    """Tensors on their way to and from peers, in buffers that later layers use again."""

    def __init__(self, group: ProcessGroup, buffers: MessageBuffers) -> None:
        self.group, self.buffers = group, buffers
        self.taken, self.pending = list[Tensor](), list[Pending]()

    def _take(self, shape: Sequence[int], like: Tensor) -> Tensor:
        self.taken.append(self.buffers.take(tuple(shape), like))
        return self.taken[-1]

    def send(self, parts: Sequence[tuple[int, Sequence[Tensor]]]) -> None:
        sends = [(peer, self._take(x.shape, x).copy_(x)) for peer, tensors in parts for x in tensors]
        self.pending.append(exchange(sends, (), self.group))

    def receive(self, like: Sequence[tuple[int, Sequence[Tensor]]]) -> list[list[Tensor]]:
        found = [[self._take(x.shape, x) for x in tensors] for _, tensors in like]
        receives = [(peer, x) for (peer, _), tensors in zip(like, found, strict=True) for x in tensors]
        self.pending.append(exchange((), receives, self.group))
        return found

    def wait(self) -> None:
        for pending in self.pending:
            pending.wait()

    def close(self) -> None:
        self.wait()
        self.buffers.give(*self.taken)


def _parties(
    kernel: Kernel, q: Tensor, k: Tensor
) -> tuple[HeadRange, list[tuple[int, HeadRange]], _Messages]:
    """The heads that this rank keeps, those that it lends to each peer, and its messages."""
    lending = kernel.tokens.lending
    assert lending is not None
    kept = lending.heads(range(min((x.start for _, x in lending.lent), default=lending.units)), q, k)
    assert kept is not None
    lent = [(peer, heads) for peer, units in lending.lent if (heads := lending.heads(units, q, k))]
    return kept, lent, _Messages(lending.group, kernel.tokens.buffers)


def _guests(kernel: Kernel, q: Tensor, k: Tensor) -> list[tuple[Guest, HeadRange]]:
    lending = kernel.tokens.lending
    assert lending is not None
    return [(guest, heads) for guest in lending.guests if (heads := lending.heads(guest.units, q, k))]


def _as_guests(guest: Guest, tensors: Sequence[Tensor]) -> tuple[int, list[Tensor]]:
    """Views that have the shapes of the guest's tensors, and no memory."""
    size = guest.rows, guest.tokens.local_length * guest.tokens.inner
    return guest.peer, [x[:1, :1].expand(*size, *x.shape[2:]) for x in tensors]


def _guests_kernel(kernel: Kernel, guest: Guest, q: Tensor) -> Kernel:
    assert kernel.tokens.lending is not None
    band = Band.of(guest.tokens.length, True, kernel.tokens.lending.window)
    return Kernel.of(q, kernel.v_size, guest.tokens, band, kernel.scoring)


def forward(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    (kept, lent, messages), transport = _parties(kernel, q, k), own_transport(kernel.tokens)

    def inputs(heads: HeadRange) -> list[Tensor]:
        return [*heads.of_queries(q), *heads.of_keys(k, v)]

    def weights(heads: HeadRange) -> list[Tensor | None]:
        return [heads.of_weight(x, q.shape[2]) for x in (up, sinks)]

    if not lent:
        guests = _guests(kernel, q, k)
        arrived = messages.receive([_as_guests(guest, inputs(heads)) for guest, heads in guests])
        out, lse = transport.forward(kernel, q, k, v, up, sinks)
        messages.wait()
        for (guest, heads), tensors in zip(guests, arrived, strict=True):
            theirs = _guests_kernel(kernel, guest, tensors[0])
            results = transport.forward(theirs, *tensors, *weights(heads))
            messages.send([(guest.peer, [results[0], results[1].to(wide(q))])])
    else:
        messages.send([(peer, inputs(heads)) for peer, heads in lent])
        own = transport.forward(kernel, *inputs(kept), *weights(kept))
        out, lse = q.new_empty(*q.shape[:3], kernel.v_size), q.new_empty(q.shape[:3], dtype=wide(q))
        returned = messages.receive([(peer, heads.of_queries(out, lse)) for peer, heads in lent])
        messages.wait()
        for heads, parts in zip([kept, *(heads for _, heads in lent)], [own, *returned], strict=True):
            heads.put(out, parts[0])
            heads.put(lse, parts[1])
    messages.close()
    return out, lse


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    """A helper keeps its guests' part of the gradient of `up`, which is summed over data ranks anyway."""
    (kept, lent, messages), transport = _parties(kernel, q, k), own_transport(kernel.tokens)
    d_up = [] if up is None else [torch.zeros_like(up, dtype=wide(up))]

    def inputs(heads: HeadRange) -> list[Tensor]:
        return [*heads.of_queries(grad, q), *heads.of_keys(k, v), *heads.of_queries(out, lse)]

    def run(kernel: Kernel, heads: HeadRange, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        grads = transport.backward(kernel, *tensors[:4], heads.of_weight(up, q.shape[2]), *tensors[4:])
        for total, part in zip(d_up, grads[3:], strict=True):
            place = heads.view(total.unflatten(0, (q.shape[2], -1)), 0)
            place.add_(part.reshape(place.shape))
        return grads[:3]

    if not lent:
        guests = _guests(kernel, q, k)
        arrived = messages.receive([_as_guests(guest, inputs(heads)) for guest, heads in guests])
        dq, dk, dv = run(kernel, HeadRange(k.shape[2], ALL, ALL), [grad, q, k, v, out, lse])
        messages.wait()
        for (guest, heads), tensors in zip(guests, arrived, strict=True):
            grads = run(_guests_kernel(kernel, guest, tensors[1]), heads, tensors)
            messages.send([(guest.peer, [x.to(q.dtype) for x in grads])])
    else:
        messages.send([(peer, inputs(heads)) for peer, heads in lent])
        own = run(kernel, kept, inputs(kept))
        returned = messages.receive([(peer, inputs(heads)[1:4]) for peer, heads in lent])
        dq, (dk, dv) = q.new_empty(q.shape), (x.new_zeros(x.shape, dtype=wide(x)) for x in (k, v))
        messages.wait()
        for heads, parts in zip([kept, *(heads for _, heads in lent)], [own, *returned], strict=True):
            heads.put(dq, parts[0])
            for place, part in zip(heads.of_keys(dk, dv), parts[1:], strict=True):
                place.add_(part)
    messages.close()
    return dq, dk, dv, *d_up
