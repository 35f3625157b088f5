"""Collectives on plain tensors, each in the cheapest form for its backend. None is differentiable.

gloo runs a reduce-scatter as a whole all-reduce and copies an all-gather twice, so on gloo both are
sends and receives, which take a third of the time. Peers are ranks within the group.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import compat
from torch_5d.core.comm.waits import Wait

Message = tuple[int, Tensor]  # (peer, contiguous tensor)
GATHERED_OVER = "gathered_over"  # on a storage: the group of the all-gather that can make it again

# torch 2.13 renamed it.
_scatter_from = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending:
    """Messages in flight. It keeps their tensors alive until `wait`."""

    def __init__(
        self, works: Iterable[dist.Work] = (), tensors: object = None, mark: Wait | None = None
    ) -> None:
        self._works = list(works)
        self._tensors = tensors
        self._mark = mark or Wait("collective", None)

    def wait(self) -> None:
        if self._works:
            with self._mark as mark:
                # gloo has a handle for each message, and NCCL one for the batch.
                each = mark.peers if len(mark.peers) == len(self._works) else ()
                limit = [mark.limit] if mark.limit else []
                for index, work in enumerate(self._works):
                    mark.peers = each[index : index + 1] or mark.peers
                    work.wait(*limit)
        self._works, self._tensors = [], None


def exchange(
    sends: Sequence[Message], receives: Sequence[Message], group: ProcessGroup, what: str | None = None
) -> Pending:
    """Starts the messages as one batch, so that their order within it cannot deadlock.

    `what` is the collective that they stand for.
    """
    ops = [dist.P2POp(dist.irecv, x, group=group, group_peer=peer) for peer, x in receives if x.numel()]
    ops += [dist.P2POp(dist.isend, x, group=group, group_peer=peer) for peer, x in sends if x.numel()]
    if not ops:
        return Pending()
    what = what or ("exchange" if sends and receives else "send" if sends else "receive")
    with Wait(what, group, [op.group_peer for op in ops]) as mark:  # NCCL connects two ranks here
        return Pending(dist.batch_isend_irecv(ops), ops, mark)


def start_sum(tensors: Sequence[Tensor], group: ProcessGroup) -> Pending:
    """Starts to all-reduce each tensor in place."""
    works = [dist.all_reduce(x, group=group, async_op=True) for x in tensors] if group.size() > 1 else []
    return Pending(works, tensors, Wait("all-reduce", group))


def by_messages(x: Tensor, group: ProcessGroup) -> bool:
    """Whether sends and receives beat the backend's own collectives for `x`."""
    return x.device.type == "cpu" and compat.backend_name(group) != "fake"


def peers(group: ProcessGroup) -> list[int]:
    return [peer for peer in range(group.size()) if peer != group.rank()]


def start_gather(x: Tensor, group: ProcessGroup) -> tuple[Tensor, Pending]:
    """[n, ...] -> [group x n, ...], which is whole after `wait`."""
    x, (length, *rest) = x.contiguous(), x.shape
    whole = x.new_empty([group.size() * length, *rest])
    if not by_messages(x, group):
        with Wait("all-gather", group, timed=False):
            work = compat.start_all_gather(whole, x, group)
        return whole, Pending([work], (x, whole), Wait("all-gather", group))
    others, parts = peers(group), whole.view(group.size(), *x.shape)
    pending = exchange([(p, x) for p in others], [(p, parts[p]) for p in others], group, "all-gather")
    parts[group.rank()] = x
    return whole, pending


def all_gather(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """[..., n/group, ...] -> [..., n, ...]"""
    whole, pending = start_gather(x, group)
    pending.wait()
    parts = whole.view(group.size(), *x.shape)
    return parts.movedim(0, dim % x.ndim).flatten(dim % x.ndim, dim % x.ndim + 1)


def start_scatter_to_others(parts: Tensor, group: ProcessGroup) -> Callable[[Tensor], Tensor]:
    """Starts a reduce-scatter of [group, ...] before this rank's own part is made.

    The result waits, and adds the other ranks' sum to that part, in place.
    """
    if by_messages(parts, group):
        arriving = [torch.empty_like(parts[p]) for p in peers(group)]
        receives = list(zip(peers(group), arriving, strict=True))
        pending = exchange([(p, parts[p]) for p in peers(group)], receives, group, "reduce-scatter")
    else:
        arriving = [torch.empty_like(parts[group.rank()].zero_())]
        with Wait("reduce-scatter", group, timed=False):
            work = compat.start_reduce_scatter(arriving[0].view(-1), parts.view(-1), group)
        pending = Pending([work], parts, Wait("reduce-scatter", group))

    def finish(own: Tensor) -> Tensor:
        pending.wait()
        for other in arriving:
            own += other
        return own

    return finish


def start_scatter(whole: Tensor, group: ProcessGroup) -> Callable[[], Tensor]:
    """Starts a reduce-scatter of [group x n, ...]. The result waits, and returns this rank's sum."""
    length, *rest = whole.shape
    shape = [length // group.size(), *rest]
    if by_messages(whole, group):
        parts = whole.view(group.size(), *shape)
        return partial(start_scatter_to_others(parts, group), parts[group.rank()].clone())
    total = whole.new_empty(shape)
    with Wait("reduce-scatter", group, timed=False):
        work = compat.start_reduce_scatter(total, whole, group)
    pending = Pending([work], whole, Wait("reduce-scatter", group))

    def finish() -> Tensor:
        pending.wait()
        return total

    return finish


def reduce_scatter(x: Tensor, dim: int, group: ProcessGroup) -> Tensor:
    """[..., n, ...] +group -> [..., n/group, ...]"""
    parts = x.chunk(group.size(), dim)
    if not by_messages(x, group):
        total = x.new_empty(parts[0].shape)
        stacked = x.contiguous() if dim % x.ndim == 0 else torch.stack(parts)
        with Wait("reduce-scatter", group):
            _scatter_from(total.view(-1), stacked.view(-1), group=group)
        return total
    receives = [(p, x.new_empty(parts[0].shape)) for p in peers(group)]
    exchange([(p, parts[p].contiguous()) for p in peers(group)], receives, group, "reduce-scatter").wait()
    total, *others = [part for _, part in receives] + [parts[group.rank()]]
    for other in others:
        total += other
    return total


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    """The sum over the group in a new tensor, with the same bits on every rank."""
    if group.size() == 2 and by_messages(x, group):
        (peer,) = peers(group)
        total = x.new_empty(x.shape)
        exchange([(peer, x.contiguous())], [(peer, total)], group, "all-reduce").wait()
        return total.add_(x)
    total = x.clone(memory_format=torch.contiguous_format)
    if group.size() > 1:
        with Wait("all-reduce", group):
            dist.all_reduce(total, group=group)
    return total


def all_to_all(
    x: Tensor, send_rows: Sequence[int], receive_rows: Sequence[int], group: ProcessGroup
) -> tuple[Tensor, Pending]:
    """Starts sending `send_rows[p]` rows of `x` to each peer p. The result is whole after `wait`."""
    x = x.contiguous()
    out = x.new_empty(sum(receive_rows), *x.shape[1:])
    if not by_messages(x, group):
        work = dist.all_to_all_single(out, x, list(receive_rows), list(send_rows), group=group, async_op=True)
        return out, Pending([work], x, Wait("all-to-all", group))
    sends, receives = x.split(list(send_rows)), out.split(list(receive_rows))
    others = peers(group)
    pending = exchange(
        [(p, sends[p]) for p in others], [(p, receives[p]) for p in others], group, "all-to-all"
    )
    receives[group.rank()].copy_(sends[group.rank()])
    return out, pending
