"""An all-to-all in two halves, `start` and `wait`, so that other work can go between them.

Backward mirrors it: the gradient of `wait` starts the way back, and that of `start` waits for it.
Autograd runs later operations first, so what ran between the halves has its backward between them too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import baton, collectives
from torch_5d.core.collectives import Pending
from torch_5d.core.differentiable import Transfer
from torch_5d.core.replay import remember
from torch_5d.expert import visit


@dataclass(frozen=True)
class Hop:
    """How many rows go to each rank of the group, and come from each."""

    group: ProcessGroup
    sends: Sequence[int]
    receives: Sequence[int]
    far: Sequence[bool | None]  # whether each rank is in another node. None for this one


class Flight:
    """Outward, it copies tokens' rows for their destinations and sends them. Inward, it sums what returns."""

    def __init__(self, hop: Hop, copies: Transfer, outward: bool) -> None:
        self.hop, self.copies, self.outward, self.visit = hop, copies, outward, visit.current()
        self.inputs: Sequence[Tensor] = ()
        self.moving: list[tuple[Tensor, Pending]] = []

    def start(self, *tensors: Tensor) -> Tensor:
        """Returns a ticket for `wait`, through which gradients find their way back."""
        return _Start.apply(self, *tensors)

    def wait(self, ticket: Tensor) -> tuple[Tensor, ...]:
        return _Wait.apply(self, ticket)

    def send(self, tensors: Sequence[Tensor], outward: bool) -> None:
        hop = self.hop
        sends, receives = (hop.sends, hop.receives) if outward else (hop.receives, hop.sends)
        rows = [self.copies.forward(x) for x in tensors] if outward else tensors
        self.moving = [collectives.all_to_all(x, sends, receives, hop.group) for x in rows]
        if self.visit is not None:
            width = sum(x.size(1) * x.itemsize for x in rows)
            for count, far in zip(sends, hop.far, strict=True):
                if far is not None:
                    self.visit.tally.sent[far] += count * width

    def receive(self, outward: bool) -> tuple[Tensor, ...]:
        moving, self.moving = self.moving, []
        baton.handover()
        for _, pending in moving:
            pending.wait()
        return tuple(x if outward else self.copies.backward(x) for x, _ in moving)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, *tensors: Tensor) -> Tensor:
        ctx.flight, flight.inputs = flight, [x.detach() for x in tensors]

        def send() -> Tensor:
            flight.send(tensors, flight.outward)
            return tensors[0].new_empty(0)

        return remember(send).detach()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        flight = ctx.flight
        if flight.visit is not None:
            flight.visit.backlog()
        return None, *flight.receive(not flight.outward)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flight: Flight, ticket: Tensor) -> tuple[Tensor, ...]:
        ctx.flight, ctx.ticket = flight, torch.empty_like(ticket)
        inputs, flight.inputs = flight.inputs, ()

        def receive() -> tuple[Tensor, ...]:
            if not flight.moving:  # The start was replayed, but the model has since changed the result.
                flight.send(inputs, flight.outward)
            return flight.receive(flight.outward)

        return tuple(x.detach() for x in remember(receive))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        ctx.flight.send(grads, not ctx.flight.outward)
        return None, ctx.ticket
