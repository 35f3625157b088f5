"""Makes process groups, each once a world, and connects their ranks before memory is short."""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import compat
from torch_5d.core.comm import collectives

# A group costs sockets and threads, or GPU memory, and is never freed.
_MADE: weakref.WeakKeyDictionary[ProcessGroup, dict[Any, ProcessGroup]] = weakref.WeakKeyDictionary()
_CONNECTED: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()

# A stream of ordinary priority gets no share of the GPU until the matmul that should hide it has ended.
_OVERLAPPED = ("tp", "cp", "dispatch", "pp", "dp", "stage")
_ALL_PAIRS = ("cp", "dispatch")  # Any two ranks of these exchange messages.


def world() -> ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def line(purpose: str, ranks: Tensor, dim: int) -> ProcessGroup:
    """This rank's line of `ranks` along `dim`. Every rank must call it alike.

    Purposes get groups of their own, because NCCL runs the collectives of one group in turn.
    """
    lines = sorted(ranks.movedim(dim, -1).reshape(-1, ranks.size(dim)).tolist())
    key = (purpose, tuple(map(tuple, lines))) if ranks.size(dim) > 1 else "alone"
    made = _MADE.setdefault(world(), {})
    if key not in made:
        made[key] = _make(purpose, lines)
    return made[key]


def _make(purpose: str, lines: list[list[int]]) -> ProcessGroup:
    timeout = compat.timeout(world())  # A new group would wait 30 minutes.
    settings: dict[str, Any] = {"timeout": timeout, "group_desc": purpose}
    if purpose in _OVERLAPPED and "nccl" in dist.get_backend_config() and dist.is_nccl_available():
        settings["pg_options"] = compat.high_priority_nccl(timeout)
    # Each `new_group` would split the whole world again. gloo's split loses the timeout, or hangs.
    if world().bound_device_id is not None and dist.get_backend_config() == "cuda:nccl":
        group = dist.split_group(split_ranks=lines, **settings)
    elif len(lines[0]) == 1:
        group = dist.new_group([dist.get_rank()], use_local_synchronization=True, **settings)
    else:
        group, _ = dist.new_subgroups_by_enumeration(lines, **settings)
    assert isinstance(group, ProcessGroup)
    return group


def connect(group: ProcessGroup, device: torch.device) -> None:
    """Has NCCL allocate the group's buffers now. Its ranks call this together.

    It would otherwise do so at each kind of call's first use, when torch's cache may hold all the memory.
    And it needs every rank in a group's first call, which a pipeline's or a ring's messages are not.
    """
    if group.size() == 1 or group in _CONNECTED:
        return
    x = torch.zeros(group.size(), device=device)
    if collectives.by_messages(x, group):
        return
    _CONNECTED.add(group)
    collectives.all_reduce(x, group)
    collectives.all_gather(x, 0, group)
    if group.group_desc in _ALL_PAIRS:
        ones = [1] * group.size()
        collectives.all_to_all(x, ones, ones, group)[1].wait()
    elif group.group_desc == "pp":
        neighbours = sorted({(group.rank() + step) % group.size() for step in (-1, 1)})
        sends, receives = ([(peer, x.clone()) for peer in neighbours] for _ in range(2))
        collectives.exchange(sends, receives, group).wait()
