"""Takes CPU ranks along a GPU's route: NCCL's collectives, autograd's own thread, and calls that block."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from torch_5d.core import overlap
from torch_5d.core.comm import collectives
from torch_5d.expert import permute

# Methods of ProcessGroup. torch 2.13 renamed three.
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "allgather", "broadcast", "barrier", "reduce", "reduce_scatter"),
    *("gather", "scatter", "alltoall", "_allgather_base", "_reduce_scatter_base", "alltoall_base"),
    *("all_gather_single", "reduce_scatter_single", "all_to_all_single"),
)


class Collective(NamedTuple):
    group: str
    members: tuple[int, ...]
    name: str
    tensors: tuple  # their dtypes, and the sizes that must agree


class Message(NamedTuple):
    group: str
    sender: int
    receiver: int
    tensor: tuple


def _described(x):
    return str(x.dtype), x.numel()


@contextlib.contextmanager
def logged():
    """This rank's calls in order. Sends and receives come as lists, one for each batch."""
    log, batch = [], []

    def collective(name, original):
        def call(group, *args, **kwargs):
            leaves = [y for x in args for y in (x if isinstance(x, list) else [x])]
            tensors = [_described(x) for x in leaves if isinstance(x, torch.Tensor)]
            uneven = "all_to_all" in name or "alltoall" in name
            shown = tuple(dtype for dtype, _ in tensors) if uneven else tuple(tensors)
            members = tuple(dist.get_process_group_ranks(group))
            log.append(Collective(group.group_name, members, name, shown))
            return original(group, *args, **kwargs)

        return call

    def message(name, original):
        def call(group, tensors, peer, *args):
            ends = dist.get_rank(), dist.get_global_rank(group, peer)
            one = Message(group.group_name, *(ends if name == "send" else ends[::-1]), _described(tensors[0]))
            batch[0].append(one) if batch else log.append([one])
            return original(group, tensors, peer, *args)

        return call

    def batched(ops, original=dist.batch_isend_irecv):
        batch.append([])
        try:
            return original(ops)
        finally:
            log.append(batch.pop())

    with contextlib.ExitStack() as stack:
        for names, wrap in ((_COLLECTIVES, collective), (("send", "recv"), message)):
            for name in (name for name in names if hasattr(dist.ProcessGroup, name)):
                wrapped = wrap(name, getattr(dist.ProcessGroup, name))
                stack.enter_context(mock.patch.object(dist.ProcessGroup, name, wrapped))
        stack.enter_context(mock.patch.object(dist, "batch_isend_irecv", batched))
        yield log


def replay(logs):
    """Plays all ranks' logs as if each call blocked until its peers made theirs, as NCCL's may."""
    queues = [[list(call) if isinstance(call, list) else call for call in reversed(log)] for log in logs]

    def head(rank):
        return queues[rank][-1] if queues[rank] else None

    def advance(rank):
        call = head(rank)
        if isinstance(call, Collective):
            theirs = [head(member) for member in call.members]
            if not all(isinstance(other, Collective) and other.group == call.group for other in theirs):
                return False
            assert set(theirs) == {call}, f"Mismatch: {theirs}"
            for member in call.members:
                queues[member].pop()
            return True
        for own in call or ():
            peer = own.receiver if own.sender == rank else own.sender
            batch = head(peer) if isinstance(head(peer), list) else []
            if other := next((one for one in batch if one[:3] == own[:3]), None):
                assert other == own, f"Mismatch: {own} and {other}"
                for end in (rank, peer):
                    head(end).remove(own)
                    if not head(end):
                        queues[end].pop()
                return True
        return False

    while any([advance(rank) for rank in range(len(logs))]):  # noqa: C419
        pass
    assert not any(queues), f"Deadlock: {[head(rank) for rank in range(len(logs))]}"


@contextlib.contextmanager
def autograd_thread(always=True):
    """Backward passes run on one other thread, which sees no context variable, as a GPU's do.

    torch leaves them where they are if multithreading is off. With `always`, only a pair's stay.
    """
    original = torch.autograd._engine_run_backward

    def run(*args, **kwargs):
        paired = getattr(overlap._thread, "turn", None)
        if running or paired or not (always or torch.autograd.is_multithreading_enabled()):
            return original(*args, **kwargs)
        running.append(True)
        try:
            return thread.submit(original, *args, **kwargs).result()
        finally:
            running.clear()

    running = []
    with ThreadPoolExecutor(1) as thread, mock.patch.object(torch.autograd, "_engine_run_backward", run):
        yield


@contextlib.contextmanager
def taken():
    """All of it, around whatever the ranks do together."""
    with (
        mock.patch.object(collectives, "by_messages", return_value=False),
        mock.patch.object(permute, "_fills_groups", lambda _: True),
        autograd_thread(),
        logged() as log,
    ):
        yield
    logs = [None] * dist.get_world_size()
    dist.all_gather_object(logs, log)
    assert all(logs)
    replay(logs)
