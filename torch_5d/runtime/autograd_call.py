"""A call whose result belongs to the user's autograd graph, as the plain model's would.

Without a pipeline the first microbatch keeps its graph, so a call with just one makes no pass twice. The
others keep nothing, and `backward` runs their forward passes again, in the schedule's order and memory.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import compat, hf_compat, host, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.patch import Change, patched
from torch_5d.expert.routing import BIAS
from torch_5d.runtime.batch import IGNORED
from torch_5d.runtime.call import Call
from torch_5d.runtime.loss_heads import Logits, Loss, LossHead
from torch_5d.runtime.program import Program
from torch_5d.runtime.scores import ClassScores, Scores
from torch_5d.runtime.stage import Stage

_SWITCHES = ("training", *hf_compat.ADAPTER_SWITCHES)


def _settings(program: Program) -> list[Change]:
    """What the user or another call may change before the backward pass, which needs it as it is now."""
    tables = [vars(module) for module in program.parts.model.modules()]
    found: list[Change] = [(table, key, table[key]) for table in tables for key in _SWITCHES if key in table]
    found += [(vars(weight), "trainable", weight.trainable) for weight in program.zero.weights]
    moving = [compat.buffers(routed.module) for routed in program.state.routers if routed.routing.bias_rate]
    return found + [(table, BIAS, table[BIAS].clone()) for table in moving if table[BIAS] is not None]


class _Passes:
    """Making it runs the forward pass."""

    def __init__(self, call: Call, loss_head: LossHead) -> None:
        program, hooks = call.program, call.changes.hooks
        self.call, self.loss_head = call, loss_head
        # Under a pipeline a rank does not know whether the other stages train.
        trains = program.axes.pp.size > 1 or any(weight.trainable for weight in program.zero.weights)
        self.graph = call.repeats = torch.is_grad_enabled() and trains
        self.held: dict[int, Stage] = {}
        with patched([(vars(hooks), "attached", self.graph)]):
            if program.axes.pp.size > 1:
                call.run(loss_head, backward=False)
            else:
                self._forward()
        hooks.guard_kept()
        if self.graph:
            self.settings, self.weights = _settings(program), call.changes.weights_mark()

    def _forward(self) -> None:
        call = self.call
        self.held, others = call.stages(self.loss_head, self.graph), call.stages(self.loss_head, False)
        with call.running(Counter()):
            for microbatch in reversed(range(len(call.micros))):
                carried: list[Tensor] = []
                for stage in (others if microbatch else self.held).values():
                    carried = stage.forward(microbatch, carried)
            call.finish()

    def backward(self, take: Callable[..., None], grads: tuple[Tensor, ...]) -> None:
        call = self.call
        with call.monitor.during("backward"):
            if call.changes.changed_since(self.weights):
                raise RuntimeError(
                    "Weights were changed in place between this call and its backward pass, which needs them "
                    "as they were. Call backward() before the optimizer's step."
                )
            take(*grads)
            load = call.outcome.routers.load
            call.restart()
            with patched(self.settings):
                call.run(self.loss_head, backward=True, earlier=self.held)
            call.move_biases(load)

    def attach(self, results: list[Tensor], take: Callable[..., None]) -> tuple[Tensor, ...]:
        """`take` hands the results' gradients to the loss head."""
        if not self.graph:
            return tuple(results)
        return _Attached.apply(results[0].new_empty(0).requires_grad_(), results, self, take)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: Tensor, results: list[Tensor], passes: _Passes, take: Callable[..., None]
    ) -> tuple[Tensor, ...]:
        ctx.passes, ctx.take = passes, take
        return tuple(x.detach() for x in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, ...]:
        passes, take = ctx.passes, ctx.take
        if passes is None:
            raise RuntimeError(
                "This call's backward pass has run already. Add up the losses, and run it once."
            )
        ctx.passes = ctx.take = None
        passes.backward(take, grads)
        return None, None, None, None


def loss(call: Call) -> Tensor:
    """For a call with one microbatch, on a mesh without a pipeline."""
    head = Loss(call.outcome, None, call.scale, fused=False)

    def take(grad: Tensor) -> None:
        head.scale = grad * call.scale

    return _Passes(call, head).attach([call.loss], take)[0]


def logits(call: Call) -> Tensor:
    """Likewise."""
    head = Logits(call.program.axes)

    def take(grad: Tensor) -> None:
        head.grad = grad

    return _Passes(call, head).attach([head.take()], take)[0]


def class_scores(call: Call) -> tuple[Tensor, dict[str, Tensor]]:
    """A classifier's logits, under any layout."""
    rows, outputs = call.given.parts[0], call.program.parts.outputs
    counted = (rows.targets != IGNORED).flatten().nonzero()[:, 0]
    found, metrics = scores(call, ClassScores(call.places(outputs, len(counted)), counted))
    found = found.to(call.program.wiring.final.dtype)
    if not rows.task.by_row:
        whole = found.new_zeros(rows.ids.numel(), outputs)
        found = whole.index_copy(0, host.send(counted, found.device), found).unflatten(0, rows.ids.shape)
    return found, metrics


def scores(call: Call, head: Scores) -> tuple[Tensor, dict[str, Tensor]]:
    """All of `head.found`, and for the metrics the routers' balance loss, which is differentiable too.

    Every rank has a loss of its own, and the gradients are those of the mean of them all.
    """
    axes = call.program.axes
    balanced = any(routed.routing.balance_loss for routed in call.program.state.routers)

    def take(grad: Tensor, by_balance: Tensor) -> None:
        ranks = axes.same_batch.size * axes.data_size
        head.expect(call.collect(grad) / ranks)
        if balanced:
            head.scale = collectives.all_reduce(by_balance, mesh.world()) * (call.scale / ranks)

    passes = _Passes(call, head)
    found = call.collect(head.found)
    found, balance = passes.attach([found, (call.outcome.routers.balance * call.scale).to(found.dtype)], take)
    return found, {"balance_loss": balance} if balanced else {}
