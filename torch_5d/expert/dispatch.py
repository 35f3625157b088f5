"""Tokens' way to their experts and back.

A token goes to a rank once, however many of its experts are there, and that rank returns one sum.
If the group spans nodes the way has two hops: to the rank at the same place in each node that is
wanted, and from there to that node's ranks. So a token also crosses to a node once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import operators
from torch_5d.core.activation_checkpointing import save_or_reuse
from torch_5d.core.comm import collectives
from torch_5d.core.operators import Operator, Options
from torch_5d.expert.async_all_to_all import AsyncAllToAll, Hop
from torch_5d.expert.token_copies import RowMap, count


class InFlight(NamedTuple):
    """Tokens that have been sent off."""

    ticket: Tensor  # It carries their `Exchange`, and gradients find their way back through it.
    tokens: Tensor  # [n, h]
    route: Tensor  # [n, 2k]: their weights, then their experts


def exchange_of(ticket: Tensor) -> AsyncAllToAll:
    return ticket.untyped_storage().exchange  # type: ignore[attr-defined]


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
        self.handle = operators.handle(self)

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

    def plan(self, experts: Tensor) -> AsyncAllToAll:
        """The sizes of every hop, from one exchange of counts and one wait for the device."""
        told, heard = save_or_reuse(lambda: self.exchange_counts(experts)).unflatten(1, (-1, self.per_node))

        def hop(sends: Tensor, receives: Tensor, ranks: Any) -> Hop:
            rows = told.new_zeros(2, *told.shape[:2])
            rows[0][ranks], rows[1][ranks] = sends, receives
            return Hop(self.group, rows[0].flatten().tolist(), rows[1].flatten().tolist(), self.far)

        across = (slice(None), self.place)
        hops = [hop(told[across][:, 1], heard[across][:, 1], across)]
        if self.per_node > 1:
            hops.append(hop(heard[across][:, 2:].sum(0), heard[:, :, 2 + self.place].sum(0), self.node))
        exchange = AsyncAllToAll(hops, int(heard[..., 0].sum()))
        self.plan_hop(exchange, experts)
        return exchange

    def plan_hop(self, exchange: AsyncAllToAll, experts: Tensor) -> None:
        """Finds the rows that the next hop sends, from the experts of the tokens that are here."""
        wanted, hop = self._wanted(experts), exchange.hops[len(exchange.copies)]
        wanted = wanted[:, self.node] if exchange.copies else wanted.any(2)
        exchange.copies.append(RowMap.of(wanted.T.nonzero_static(size=sum(hop.sends))[:, 1], len(experts)))

    def start(self, tokens: Tensor, experts: Tensor, weights: Tensor) -> InFlight:
        """Sends [n, h] tokens off with their [n, k] choices. Like the next two, it is differentiable."""
        # Expert numbers ride with the weights, which saves a message: fp32 holds them exactly.
        dtype = torch.promote_types(weights.dtype, torch.float32)
        route = torch.cat([weights.to(dtype), experts.to(dtype)], 1)
        (ticket,) = _StartDispatch.run(self, (), tokens, route, experts)
        return InFlight(ticket, tokens.detach(), route.detach())

    def finish(self, sent: InFlight) -> tuple[Tensor, Tensor, Tensor]:
        """Waits for the tokens that have an expert here, with all their experts and weights."""
        x, route = _FinishDispatch.run(self, (), sent.ticket, sent.tokens, sent.route)
        k = route.size(1) // 2
        return x, route[:, k:].long(), route[:, :k]

    def combine(self, sent: InFlight, results: Tensor) -> Tensor:
        """Returns the arrived tokens' results to their ranks, and gives each sent token its sum."""
        return _Combine.run(None, (), results, sent.ticket.detach(), sent.tokens)[0]


# Backward mirrors the two halves of dispatch: the gradient of the second starts the way back, and that of the
# first waits for it. So what ran between the halves has its backward pass between them too.
class _StartDispatch(Operator):
    label = "start_dispatch"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        return (tensors[0].new_empty(1),)

    @staticmethod
    def forward(
        ctx: Any, owner: AllToAll, _: Options, x: Tensor, route: Tensor, experts: Tensor
    ) -> tuple[Tensor]:
        exchange = ctx.exchange = owner.plan(experts)

        def send() -> tuple[()]:
            exchange.send(0, (x, route), outward=True)
            return ()

        save_or_reuse(send)
        # On the tokens' device: autograd would run a host tensor's node on another thread, in no set order.
        ticket = x.new_empty(1)
        ticket.untyped_storage().exchange = exchange  # type: ignore[attr-defined]
        return (ticket,)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.exchange.receive(0, outward=False, backward=True), None


class _FinishDispatch(Operator):
    label = "finish_dispatch"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        arrived = torch.library.get_ctx().new_dynamic_size()
        return [x.new_empty(arrived, x.size(1)) for x in tensors[1:]]

    @staticmethod
    def forward(ctx: Any, owner: AllToAll, _: Options, ticket: Tensor, *sent: Tensor) -> tuple[Tensor, ...]:
        exchange = ctx.exchange = exchange_of(ticket)
        arrived = save_or_reuse(lambda: exchange.receive(0, outward=True, backward=False))
        if len(exchange.hops) > 1:
            owner.plan_hop(exchange, arrived[1].chunk(2, 1)[1].long())
            arrived = save_or_reuse(lambda: exchange.cross(1, arrived, outward=True, backward=False))
        return tuple(x.detach() for x in arrived)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        exchange = ctx.exchange
        if len(exchange.hops) > 1:
            grads = exchange.cross(1, grads, outward=False, backward=True)
        exchange.send(0, grads, outward=False)
        return None, None, grads[0].new_zeros(1), None, None  # Anomaly detection reads the ticket's.


class _Combine(Operator):
    label = "combine"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        results, _, tokens = tensors
        return (results.new_empty(tokens.size(0), results.size(1)),)

    @staticmethod
    def forward(
        ctx: Any, _: None, options: Options, y: Tensor, ticket: Tensor, sent: Tensor
    ) -> tuple[Tensor]:
        exchange = ctx.exchange = exchange_of(ticket)

        def combine() -> Tensor:
            rows = y
            for hop in reversed(range(len(exchange.hops))):
                (rows,) = exchange.cross(hop, (rows,), outward=False, backward=False)
            return rows

        return (save_or_reuse(combine).detach(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for hop in range(len(ctx.exchange.hops)):
            (grad,) = ctx.exchange.cross(hop, (grad,), outward=True, backward=True)
        return None, None, grad, None, None
