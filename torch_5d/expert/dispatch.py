"""Tokens' way to their experts and back. None is dropped.

A token goes to a rank once, however many of its experts are there, and that rank returns one sum.
If the group spans nodes the way has two hops: to the rank at the same place in each node that is
wanted, and from there to that node's ranks. So a token also crosses to a node once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import baton, collectives
from torch_5d.core.differentiable import Transfer
from torch_5d.core.replay import remember
from torch_5d.expert.rows import count, spread

# (tokens [n, h], experts [n, k], weights [n, k], how many of the n x k are this rank's) -> [n, h]
Compute = Callable[[Tensor, Tensor, Tensor, int | None], Tensor]


@dataclass(frozen=True)
class Hop:
    """One all-to-all: how many rows go to each rank of the group, and come from each."""

    group: ProcessGroup
    sends: Sequence[int]
    receives: Sequence[int]

    @property
    def back(self) -> "Hop":
        return Hop(self.group, self.receives, self.sends)

    def run(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        started = [collectives.all_to_all(x, self.sends, self.receives, self.group) for x in tensors]
        baton.handover()
        for _, pending in started:
            pending.wait()
        return tuple(out for out, _ in started)


class _Travel(torch.autograd.Function):
    """Copies tokens' rows for their destinations and sends them, or takes them back and sums them."""

    @staticmethod
    def _go(hop: Hop, copies: Transfer, outward: bool, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if outward:
            return hop.run([copies.forward(x) for x in tensors])
        return tuple(copies.backward(x) for x in hop.back.run(tensors))

    @staticmethod
    def forward(ctx: Any, hop: Hop, copies: Transfer, outward: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.way = (hop, copies, not outward)
        return tuple(x.detach() for x in remember(lambda: _Travel._go(hop, copies, outward, tensors)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hop, copies, outward = ctx.way
        return None, None, None, *_Travel._go(hop, copies, outward, grads)


def node_size(group: ProcessGroup, ranks_per_node: int) -> int:
    """How many of the group's ranks share each node. 1 if nodes hold unequal numbers of them."""
    nodes = [rank // ranks_per_node for rank in dist.get_process_group_ranks(group)]
    sizes = {nodes.count(node) for node in set(nodes)}
    return sizes.pop() if len(sizes) == 1 else 1


class AllToAll:
    """`owner[e]` is the place of expert e in the group, where `width` neighbouring ranks share it."""

    def __init__(self, group: ProcessGroup, owner: Tensor, width: int, per_node: int) -> None:
        self.group, self.owner, self.width = group, owner, width
        self.size = group.size()
        self.per_node = per_node if per_node < self.size else 1
        self.node, self.place = divmod(group.rank(), self.per_node)

    def _wanted(self, experts: Tensor) -> Tensor:
        """[n, k] -> [n, nodes, ranks in a node], true where the token has an expert."""
        wanted = experts.new_zeros(len(experts), self.size // self.width, dtype=torch.bool)
        wanted = wanted.scatter_(1, self.owner[experts], True).repeat_interleave(self.width, 1)
        return wanted.unflatten(1, (-1, self.per_node))

    def _hops(self, experts: Tensor) -> tuple[list[Hop], int]:
        """The sizes of every hop, from one exchange of counts and one wait for the device."""
        wanted, ones = self._wanted(experts), [1] * self.size
        pairs = count(self.owner[experts], self.size // self.width).repeat_interleave(self.width)
        by_node = torch.cat([wanted.any(2).sum(0)[:, None], wanted.sum(0)], 1)
        # To each rank: its (token, expert) pairs, the tokens for its node, and for each rank there.
        told = torch.cat([pairs[:, None], by_node.repeat_interleave(self.per_node, 0)], 1)
        (heard,) = Hop(self.group, ones, ones).run([told])
        told, heard = torch.stack([told, heard]).cpu().unflatten(1, (-1, self.per_node))

        def among(counts: Tensor, ranks: Any) -> list[int]:
            rows = told.new_zeros(told.shape[:2])
            rows[ranks] = counts
            return rows.flatten().tolist()

        across, within = (slice(None), self.place), self.node
        hops = [Hop(self.group, among(told[across][:, 1], across), among(heard[across][:, 1], across))]
        if self.per_node > 1:
            sends, receives = heard[across][:, 2:].sum(0), heard[:, :, 2 + self.place].sum(0)
            hops.append(Hop(self.group, among(sends, within), among(receives, within)))
        return hops, int(heard[..., 0].sum())

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor, compute: Compute) -> Tensor:
        hops, pairs = self._hops(experts)
        # Expert numbers ride with the weights, which saves a message: fp32 holds them exactly.
        dtype = torch.promote_types(weights.dtype, torch.float32)
        route, k, way = torch.cat([weights.to(dtype), experts.to(dtype)], 1), experts.size(1), []
        for hop in hops:
            wanted = self._wanted(experts)
            wanted = wanted[:, self.node] if way else wanted.any(2)
            copies = spread(wanted.T.nonzero_static(size=sum(hop.sends))[:, 1], len(x))
            x, route = _Travel.apply(hop, copies, True, x, route)
            experts = route[:, k:].long()
            way.append((hop, copies))
        y = compute(x, experts, route[:, :k], pairs)
        for hop, copies in reversed(way):
            (y,) = _Travel.apply(hop, copies, False, y)
        return y
