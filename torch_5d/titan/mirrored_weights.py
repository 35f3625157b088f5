"""Second copies of weights under a pipeline: DualPipe's mirrors, and a head that is tied to the embedding.

A shadow is hidden from torchtitan's optimizer and norm. It gets its owner's weights before a step, and
gives up its gradients after, so that each weight is stepped and counted once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from torch_5d.core import compat
from torch_5d.core.collectives import Message, exchange

Held = Sequence[tuple[int, nn.Module]]  # each with the rank of its twin, in one order on all ranks


@dataclass
class Twins:
    group: ProcessGroup
    owners: Held = ()
    shadows: Held = ()

    def lend(self) -> None:
        """Copies weights and persistent buffers from owners to shadows."""
        self._move(_each(self.owners, _state), _each(self.shadows, _state))

    def lend_buffers(self) -> None:
        """Those that are in no checkpoint too, such as rotary tables."""
        self._move(_each(self.owners, _buffers), _each(self.shadows, _buffers))

    def adopt(self) -> None:
        """Copies weights from shadows to owners."""
        self._move(_each(self.shadows, _state), _each(self.owners, _state))

    def collect(self, tallies: Callable[[nn.Module], list[Tensor]]) -> None:
        """Adds the shadows' gradients and `tallies` to their owners', and clears them."""

        def sums(module: nn.Module) -> list[Tensor]:
            return [_gradient(p) for p in module.parameters() if p.requires_grad] + tallies(module)

        mine = _each(self.owners, sums)
        theirs = [(peer, x.new_empty(x.shape)) for peer, x in mine]
        self._move(_each(self.shadows, sums), theirs)
        for (_, total), (_, part) in zip(mine, theirs, strict=True):
            total += part
        for _, module in self.shadows:
            module.zero_grad()
            for tally in tallies(module):
                tally.zero_()

    def _move(self, sends: list[Message], receives: list[Message]) -> None:
        me = self.group.rank()
        sources, targets = ([x for peer, x in side if peer == me] for side in (sends, receives))
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
        away = [(peer, x.contiguous()) for peer, x in sends if peer != me]
        exchange(away, [(peer, x) for peer, x in receives if peer != me], self.group).wait()


def _each(held: Held, tensors: Callable[[nn.Module], list[Tensor]]) -> list[Message]:
    return [(peer, compat.local(x).detach()) for peer, module in held for x in tensors(module)]


def _state(module: nn.Module) -> list[Tensor]:
    return list(module.state_dict().values())


def _buffers(module: nn.Module) -> list[Tensor]:
    return [torch.view_as_real(x) if x.is_complex() else x for x in module.buffers()]


def _gradient(weight: Tensor) -> Tensor:
    """Laid out as the weight is: under tensor parallelism alone, a norm's is still a sum owed."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif isinstance(weight, DTensor) and isinstance(weight.grad, DTensor):
        weight.grad = weight.grad.redistribute(placements=weight.placements)
    return weight.grad
