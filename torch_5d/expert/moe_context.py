"""What the routers and experts of a block need to know about the microbatch that is passing.

It is kept for each thread, not on a module, so that two microbatches can be in one block at once.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core import host
from torch_5d.expert.token_copies import count


class RouterStatistics:
    """What one call adds up about its experts."""

    def __init__(self, layers: int, experts: int, device: torch.device) -> None:
        self.load = torch.zeros(layers, experts, dtype=torch.long, device=device)
        self.dropped = self.load.new_zeros(())
        self.balance = torch.zeros((), dtype=torch.float64, device=device)  # not yet divided by the tokens
        self.sent = [0, 0]  # this rank's bytes within nodes, and between them
        self.sent_by_all = self.load.new_zeros(2)

    def flatten(self) -> Tensor:
        """In fp64, which holds counts exactly."""
        sent = host.send(torch.tensor(self.sent, dtype=self.balance.dtype, device="cpu"), self.balance.device)
        return torch.cat([self.balance[None], self.dropped[None], sent, self.load.flatten()])

    def take(self, flat: Tensor) -> None:
        self.balance, self.dropped, self.sent_by_all = flat[0], flat[1].long(), flat[2:4].long()
        self.load = flat[4:].view_as(self.load).long()

    def metrics(self, scale: float) -> dict[str, Any]:
        if not self.load.numel():
            return {"balance_loss": 0.0}
        return {
            "balance_loss": (self.balance * scale).float(),
            "expert_load": self.load,
            "expert_imbalance": (self.load.amax(1) / self.load.double().mean(1).clamp(min=1e-9))
            .max()
            .float(),
            "expert_drops": self.dropped,
            "expert_bytes_within_nodes": self.sent_by_all[0],
            "expert_bytes_between_nodes": self.sent_by_all[1],
        }


class GivenRows(NamedTuple):
    """How a rank's tokens, flattened, stand for the real tokens of the rows that the user passed."""

    copies: Tensor  # [tokens]: 0 for padding, and more than 1 in a shared prefix
    token: Tensor  # [copies in all]: which of the rank's tokens each is
    row: Tensor  # and in which row it was given
    lengths: Tensor  # [rows]: real tokens of the whole row
    counted: Tensor  # [rows]: those with a target

    def choices(self, index: Tensor, experts: int) -> Tensor:
        """[tokens, top_k] -> [rows, experts]: how often each row's tokens on this rank chose each expert"""
        flat = self.row[:, None] * experts + index.index_select(0, self.token)
        return count(flat, len(self.lengths) * experts).view(-1, experts)

    def by_token(self, x: Tensor) -> Tensor:
        """[rows, n] -> [tokens, n]: the sum over the rows that a token was given in"""
        found = x.new_zeros(len(self.copies), x.size(1))
        # No more copies at once than there are tokens, so that sharing takes no memory.
        for token, row in zip(self.token.split(len(found)), self.row.split(len(found)), strict=True):
            found.index_add_(0, token, x.index_select(0, row))
        return found


@dataclass
class MoEContext:
    given: GivenRows
    tally: RouterStatistics
    first: bool  # false when the block is recomputed
    scale: Callable[[], float | Tensor]  # the gradient of a token's loss, known by the backward pass
    backlog: Callable[[], None]  # does weight gradients that can fill a wait in the backward pass


_VISIT: ContextVar[MoEContext | None] = ContextVar("visit", default=None)
current = _VISIT.get


@contextlib.contextmanager
def moe_pass(visit: MoEContext | None) -> Iterator[None]:
    token = _VISIT.set(visit)
    try:
        yield
    finally:
        _VISIT.reset(token)
