"""Keeps a weight equal to its shadows: its copies on other pipeline ranks, under DualPipe or when tied.

Each tensor comes with the rank at the other end, which may be this one. Both ends list theirs in one order.
"""

from collections.abc import Sequence

import torch
from torch.distributed import ProcessGroup

from torch_5d.core.comm.collectives import Message, exchange


def copy(
    sources: Sequence[Message],
    targets: Sequence[Message],
    group: ProcessGroup,
    via: torch.device | None = None,
) -> None:
    """Overwrites each of this rank's `targets` with its peer's source. Messages lie on the device `via`."""
    me = group.rank()
    for source, target in zip(*([x for p, x in side if p == me] for side in (sources, targets)), strict=True):
        target.copy_(source)
    remote = [(peer, x, x.to(device=via).contiguous()) for peer, x in targets if peer != me]
    sends = [(peer, x.to(device=via).contiguous()) for peer, x in sources if peer != me]
    exchange(sends, [(peer, buffer) for peer, _, buffer in remote], group).wait()
    for _, target, buffer in remote:
        if buffer is not target:
            target.copy_(buffer)


def add(sources: Sequence[Message], targets: Sequence[Message], group: ProcessGroup) -> None:
    """Adds its peer's source to each of this rank's `targets`."""
    received = [(peer, x.new_empty(x.shape)) for peer, x in targets]
    copy(sources, received, group)
    for (_, total), (_, addend) in zip(targets, received, strict=True):
        total += addend
