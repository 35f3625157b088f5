"""Tokens' way to their experts and back.

A token goes to a rank once, however many of its experts are there, and that rank returns one sum.
If the group spans nodes the way has two hops: to the rank at the same place in each node that is
wanted, and from there to that node's ranks. So a token also crosses to a node once.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import collectives
from torch_5d.expert.flight import Flight, Hop
from torch_5d.expert.rows import count, spread


class Arrived(NamedTuple):
    """The tokens that have an expert on this rank."""

    tokens: Tensor  # [n, h]
    experts: Tensor  # [n, k], all of each token's. A dropped choice is the number of experts
    weights: Tensor  # [n, k]
    pairs: int  # how many of the n x k are here
    combine: Callable[[Tensor], Tensor]  # takes their results [n, h], and returns each sent token's sum


class Dispatch(Protocol):
    """What a transport must offer. Every step is differentiable in the tokens and the weights."""

    def start(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Callable[[], Arrived]:
        """Sends this rank's tokens off, and returns what waits for the others'."""


class AllToAll:
    """`owner[e]` is the place of expert e in the group, where `width` neighbouring ranks share it."""

    def __init__(self, group: ProcessGroup, owner: Tensor, width: int, ranks_per_node: int) -> None:
        self.group, self.width, self.size = group, width, group.size()
        self.places = self.size // width
        self.owner = torch.cat([owner, owner.new_full((1,), self.places)])  # A dropped choice goes nowhere.
        nodes = [rank // ranks_per_node for rank in dist.get_process_group_ranks(group)]
        self.far = [
            None if i == group.rank() else node != nodes[group.rank()] for i, node in enumerate(nodes)
        ]
        sizes = {nodes.count(node) for node in set(nodes)}
        # One hop will do within a node, and must if nodes hold unequal numbers of the group's ranks.
        self.per_node = sizes.pop() if len(sizes) == 1 and len(set(nodes)) > 1 else 1
        self.node, self.place = divmod(group.rank(), self.per_node)

    def _wanted(self, experts: Tensor) -> Tensor:
        """[n, k] -> [n, nodes, ranks in a node], true where the token has an expert."""
        wanted = experts.new_zeros(len(experts), self.places + 1, dtype=torch.bool)
        wanted = wanted.scatter_(1, self.owner[experts], True)[:, :-1].repeat_interleave(self.width, 1)
        return wanted.unflatten(1, (-1, self.per_node))

    def exchange_counts(self, experts: Tensor) -> Tensor:
        """What this rank tells each other, and hears from it: [2, ranks, 2 + ranks in a node] on the host."""
        wanted, ones = self._wanted(experts), [1] * self.size
        pairs = count(self.owner[experts], self.places + 1)[:-1].repeat_interleave(self.width)
        by_node = torch.cat([wanted.any(2).sum(0)[:, None], wanted.sum(0)], 1)
        # To each rank: its (token, expert) pairs, the tokens for its node, and for each rank there.
        told = torch.cat([pairs[:, None], by_node.repeat_interleave(self.per_node, 0)], 1)
        # No handover here: the other microbatch would start a transfer with nothing of ours to hide it.
        heard, pending = collectives.all_to_all(told, ones, ones, self.group)
        pending.wait()
        return torch.stack([told, heard]).cpu()

    def _hops(self, experts: Tensor) -> tuple[list[Hop], int]:
        """The sizes of every hop, from one exchange of counts and one wait for the device."""
        told, heard = self.exchange_counts(experts).unflatten(1, (-1, self.per_node))

        def hop(sends: Tensor, receives: Tensor, ranks: Any) -> Hop:
            rows = told.new_zeros(2, *told.shape[:2])
            rows[0][ranks], rows[1][ranks] = sends, receives
            return Hop(self.group, rows[0].flatten().tolist(), rows[1].flatten().tolist(), self.far)

        across = (slice(None), self.place)
        hops = [hop(told[across][:, 1], heard[across][:, 1], across)]
        if self.per_node > 1:
            hops.append(hop(heard[across][:, 2:].sum(0), heard[:, :, 2 + self.place].sum(0), self.node))
        return hops, int(heard[..., 0].sum())

    def start(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> Callable[[], Arrived]:
        hops, pairs = self._hops(experts)
        k, flights = experts.size(1), list[Flight]()

        def take_off(x: Tensor, route: Tensor) -> Tensor:
            wanted, hop = self._wanted(route[:, k:].long()), hops[len(flights)]
            wanted = wanted[:, self.node] if flights else wanted.any(2)
            flights.append(
                Flight(hop, spread(wanted.T.nonzero_static(size=sum(hop.sends))[:, 1], len(x)), True)
            )
            return flights[-1].start(x, route)

        def combine(y: Tensor) -> Tensor:
            for there in reversed(flights):
                back = Flight(there.hop, there.copies, False)
                (y,) = back.wait(back.start(y))
            return y

        def wait() -> Arrived:
            x, route = flights[0].wait(ticket)
            if len(hops) > 1:
                second = take_off(x, route)
                x, route = flights[1].wait(second)
            return Arrived(x, route[:, k:].long(), route[:, :k], pairs, combine)

        # Expert numbers ride with the weights, which saves a message: fp32 holds them exactly.
        dtype = torch.promote_types(weights.dtype, torch.float32)
        ticket = take_off(tokens, torch.cat([weights.to(dtype), experts.to(dtype)], 1))
        return wait
