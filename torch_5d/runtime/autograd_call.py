"""A call whose result belongs to the user's autograd graph, as the plain model's would."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from torch_5d.core.patch import patched
from torch_5d.core.rank_errors import raise_on_all_ranks
from torch_5d.runtime.call import Call
from torch_5d.runtime.loss_heads import Logits, Loss
from torch_5d.runtime.stage import Stage


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, result: list[Tensor], call: Call, stages: list[Stage], loss_head: Any
    ) -> Tensor:
        ctx.call, ctx.stages, ctx.loss_head = call, stages, loss_head
        ctx.weights = call.changes.weights_mark()
        return result.pop().detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        call, stages, loss_head = ctx.call, ctx.stages, ctx.loss_head
        if stages is None:
            raise RuntimeError(
                "This call's backward pass has run already. Add up the losses, and run it once."
            )
        ctx.call = ctx.stages = ctx.loss_head = None
        with call.monitor.during("backward"):
            if call.changes.changed_since(ctx.weights):
                raise RuntimeError(
                    "Weights were changed in place between this call and its backward pass, which needs them "
                    "as they were. Call backward() before the optimizer's step."
                )
        if isinstance(loss_head, Loss):
            loss_head.scale = grad * call.scale
        else:
            loss_head.grad = grad
        with call.running(Counter(range(len(stages)))):
            grads: list[Tensor] = []
            for stage in reversed(stages):
                grads = stage.backward(0, grads, False)
            call.program.zero.reduce()
            if call.agreed.hooked:
                raise_on_all_ranks(call.outcome.fault)
            call.program.zero.deliver()
        return None, None, None, None, None


def run(call: Call, labelled: bool) -> Tensor:
    """The loss or the logits of a call with one microbatch, on a mesh without a pipeline."""
    zero = call.program.zero
    graph = torch.is_grad_enabled() and any(weight.trainable for weight in zero.weights)
    loss_head = Loss(call.outcome, None, call.scale, fused=False) if labelled else Logits(call.program.axes)
    stages = list(call.stages(loss_head, graph).values())
    with call.running(Counter()), patched([(vars(call.changes.hooks), "attached", graph)]):
        carried: list[Tensor] = []
        for stage in stages:
            carried = stage.forward(0, carried)
        call.changes.hooks.guard_kept()
        call.finish()
    result = call.loss if isinstance(loss_head, Loss) else loss_head.take()
    if not graph:
        return result
    return _Attached.apply(result.new_empty(0).requires_grad_(), [result], call, stages, loss_head)
