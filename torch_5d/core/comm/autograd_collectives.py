"""Collectives that autograd can pass through.

Under `parallelize` each one's backward is its adjoint. So the gradient of anything that several ranks
hold is a share, and every copied weight's gradient is summed, with no exceptions to remember.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core.comm import collectives
from torch_5d.core.operators import Operator, Options, chain, handle

SEQUENCE = -2  # of [batch, length, hidden], and of [tokens, hidden]


class AutogradCollective:
    """What happens to a tensor on the way forward, and to its gradient on the way back.

    `resize` is (dim, times, over): what becomes of one size. With it, a transfer that was made beforehand
    can run inside a compiled block.
    """

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        backward: Callable[[Tensor], Tensor],
        resize: tuple[int, int, int] | None = None,
    ) -> None:
        self.forward, self.backward, self.resize = forward, backward, resize
        self.handle = handle(self) if resize and not torch.compiler.is_compiling() else None

    def __call__(self, x: Tensor) -> Tensor:
        if chain.token is not None and self.resize and self.handle is not None:
            return _Transfer.run(self, self.resize, x)[0]
        return _outside_graphs(x, self)

    @property
    def adjoint(self) -> "AutogradCollective":
        resize = self.resize and (self.resize[0], self.resize[2], self.resize[1])
        return AutogradCollective(self.backward, self.forward, resize)


class _Transfer(Operator):
    label = "transfer"

    @staticmethod
    def forward(ctx: Any, transfer: AutogradCollective, options: Options, x: Tensor) -> tuple[Tensor]:
        ctx.transfer = transfer
        # A view made in here could not be changed in place by the model.
        return (transfer.forward(x).detach(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.transfer.backward(grad)

    @staticmethod
    def fake(options: Any, *tensors: Any) -> list[Tensor]:
        (dim, times, over), shape = options, list(tensors[0].shape)
        shape[dim] = shape[dim] * times // over
        return [tensors[0].new_empty(shape)]


@torch.compiler.disable
def _outside_graphs(x: Tensor, transfer: AutogradCollective) -> Tensor:
    return _Transfer.run(transfer, (), x)[0]


def gather(group: ProcessGroup, dim: int = SEQUENCE) -> AutogradCollective:
    """[n/group] -> [n]"""
    return AutogradCollective(
        partial(collectives.all_gather, dim=dim, group=group),
        partial(collectives.reduce_scatter, dim=dim, group=group),
        (dim, group.size(), 1),
    )


def scatter_sum(group: ProcessGroup, dim: int = SEQUENCE) -> AutogradCollective:
    """[n] +group -> [n/group]"""
    return gather(group, dim).adjoint


def total(group: ProcessGroup, *, forward: bool = True, backward: bool = True) -> AutogradCollective:
    """[n] +group -> [n]. Summing one way only suits code in which every rank has the whole gradient."""
    add = partial(collectives.all_reduce, group=group)
    return AutogradCollective(
        add if forward else Tensor.detach, add if backward else Tensor.detach, (0, 1, 1)
    )
