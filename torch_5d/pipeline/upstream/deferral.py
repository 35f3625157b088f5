"""The split of a backward pass for a module that we did not build: its linear layers' weights wait for W."""

from contextlib import AbstractContextManager
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.gradients import Deferrer, Queue, ToAutograd, attach
from torch_5d.core.linear import LinearForward, is_plain
from torch_5d.core.patch import patched


class Deferral(Deferrer):
    """Defers for the module's linear layers while `installed`, and speaks for its other `Deferrer`s."""

    def __init__(self, module: nn.Module) -> None:
        # Made once, so that a compiled module meets the same functions on every step.
        self.forwards = {m: partial(self._forward, LinearForward(m)) for m in module.modules() if is_plain(m)}
        self.others = [x for m in module.modules() for x in vars(m).values() if isinstance(x, Deferrer)]

    def installed(self) -> AbstractContextManager[None]:
        return patched([(vars(layer), "forward", forward) for layer, forward in self.forwards.items()])

    def onto(self, queue: Queue | None) -> AbstractContextManager[None]:
        return patched([(vars(each), "queue", queue) for each in (self, *self.others)])

    def _forward(self, layer: LinearForward, input: Tensor) -> Tensor:
        weight, bias = layer.module.weight, layer.module.bias
        if torch.compiler.is_compiling() or not (
            input.requires_grad and weight.requires_grad and weight.is_leaf
        ):
            return F.linear(input, weight, bias)
        operand = weight.detach().requires_grad_()
        attach(operand, ToAutograd(weight, self))
        return layer.accumulating(input, operand, bias)
