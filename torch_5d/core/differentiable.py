"""Collectives that autograd can pass through.

Under `parallelize` each one's backward is its adjoint. So the gradient of anything that several ranks
hold is a share, and every copied weight's gradient is summed, with no exceptions to remember.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import collectives

SEQUENCE = -2  # of [batch, length, hidden], and of [tokens, hidden]


@dataclass(frozen=True)
class Transfer:
    """What happens to a tensor on the way forward, and to its gradient on the way back."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor], Tensor]

    def __call__(self, x: Tensor) -> Tensor:
        return _transfer(x, self)

    @property
    def adjoint(self) -> "Transfer":
        return Transfer(self.backward, self.forward)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, transfer: Transfer) -> Tensor:
        ctx.transfer = transfer
        # A view made in here could not be changed in place by the model.
        return transfer.forward(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.transfer.backward(grad), None


@torch.compiler.disable
def _transfer(x: Tensor, transfer: Transfer) -> Tensor:
    return _Transfer.apply(x, transfer)


def gather(group: ProcessGroup, dim: int = SEQUENCE) -> Transfer:
    """[n/group] -> [n]"""
    return Transfer(
        partial(collectives.all_gather, dim=dim, group=group),
        partial(collectives.reduce_scatter, dim=dim, group=group),
    )


def scatter_sum(group: ProcessGroup, dim: int = SEQUENCE) -> Transfer:
    """[n] +group -> [n/group]"""
    return gather(group, dim).adjoint


def total(group: ProcessGroup, *, forward: bool = True, backward: bool = True) -> Transfer:
    """[n] +group -> [n]. Summing one way only suits code in which every rank has the whole gradient."""
    add = partial(collectives.all_reduce, group=group)
    return Transfer(add if forward else Tensor.detach, add if backward else Tensor.detach)
