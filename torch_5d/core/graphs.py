"""What a tensor's gradient would flow to."""

from typing import Any

import torch
from torch import Tensor


class _Hollow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.new_empty(()).expand(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


@torch.enable_grad()
def hollow(x: Tensor) -> Tensor:
    """A tensor with the shape and the graph of `x`, which does not keep its values alive."""
    return _Hollow.apply(x)


class _Alias(_Hollow):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()


@torch.enable_grad()
def alias(x: Tensor) -> Tensor:
    """The values and the graph of `x`. Unlike a view it has no base for a compiled block to guard on."""
    return _Alias.apply(x)


def leaves(result: Tensor, known: Tensor) -> list[Tensor]:
    """The trainable tensors that `result` was computed from, other than through `known`."""
    if result.grad_fn is None:
        return [result] * (result.requires_grad and result is not known)
    found: list[Tensor] = []
    seen: set[Any] = {None, known.grad_fn}
    todo: list[Any] = [result.grad_fn]
    while todo:
        if (node := todo.pop()) not in seen:
            seen.add(node)
            todo += [following for following, _ in node.next_functions]
            if (leaf := getattr(node, "variable", known)) is not known:
                found.append(leaf)
    return found
