"""One microbatch's all-to-alls in one layer, each in two halves, so that other work can go between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import overlap
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending
from torch_5d.expert import moe_context
from torch_5d.expert.token_copies import RowMap, copy_rows, sum_rows


@dataclass(frozen=True)
class Hop:
    """How many rows go to each rank of the group, and come from each."""

    group: ProcessGroup
    sends: Sequence[int]
    receives: Sequence[int]
    far: Sequence[bool | None]  # whether each rank is in another node. None for this one


class AsyncAllToAll:
    """Outward, a hop copies tokens' rows for their destinations. Inward, it sums what returns.

    Each direction is the other's adjoint, so gradients take the same way in reverse.
    """

    def __init__(self, hops: Sequence[Hop], pairs: int) -> None:
        self.hops, self.visit = hops, moe_context.current()
        self.pairs = pairs  # of a token and one of this rank's experts
        self.copies: list[RowMap] = []  # for each hop, known once the tokens have made the one before
        self._moving: list[tuple[Tensor, Pending]] = []

    def send(self, index: int, tensors: Sequence[Tensor], outward: bool) -> None:
        hop = self.hops[index]
        sends, receives = (hop.sends, hop.receives) if outward else (hop.receives, hop.sends)
        rows = [copy_rows(x, self.copies[index].source) for x in tensors] if outward else tensors
        self._moving = [collectives.all_to_all(x, sends, receives, hop.group) for x in rows]
        if self.visit is not None:
            width = sum(x.size(1) * x.itemsize for x in rows)
            for count, far in zip(sends, hop.far, strict=True):
                if far is not None:
                    self.visit.tally.sent[far] += count * width

    def receive(self, index: int, outward: bool, backward: bool) -> tuple[Tensor, ...]:
        """Before it waits, it does deferred weight gradients, and lets DualPipe's other microbatch run."""
        moving, self._moving = self._moving, []
        if backward and self.visit is not None:
            self.visit.backlog()
        overlap.yield_to_peer()
        for _, pending in moving:
            pending.wait()
        _, order, starts = self.copies[index]
        return tuple(x if outward else sum_rows(x, order, starts) for x, _ in moving)

    def cross(
        self, index: int, tensors: Sequence[Tensor], outward: bool, backward: bool
    ) -> tuple[Tensor, ...]:
        self.send(index, tensors, outward)
        return self.receive(index, outward, backward)
