"""A stage runs its segments one at a time, each with a graph of its own.

That is what lets it say when weights are gathered and gradients reduced, recompute a block, and split
the backward pass, all without hooks. No microbatch's state lives on a module.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import activation_checkpointing, compat, tiles
from torch_5d.core.gradients import Queue, run_deferred
from torch_5d.core.patch import patched
from torch_5d.core.segments import ENTRY
from torch_5d.expert.moe_context import MoEContext, moe_pass
from torch_5d.models.trace.stubs import Arguments
from torch_5d.runtime.auxiliary import AuxiliaryPass
from torch_5d.runtime.batch import CheckedBatch
from torch_5d.runtime.compiled import graph_of
from torch_5d.runtime.loss_heads import Loss, LossHead
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.offload import OnDevice
from torch_5d.runtime.outcome import Outcome
from torch_5d.runtime.program import Program
from torch_5d.tensor.gathered import spanning

Backlog = deque[tuple[int, Queue]]  # segments whose weight gradients are still to be made


@dataclass
class _Held:
    """What a segment keeps from its forward pass until its backward pass."""

    segment: int
    inputs: list[Tensor]
    arguments: Arguments | None  # a block's others
    outputs: list[Tensor] | None = None  # None if they are to be recomputed
    saved: activation_checkpointing.SavedResults | None = None
    compiled: Callable[..., Any] | None = None  # the graph that ran, which drops otherwise than eager code


@dataclass
class Context:
    """What the stages of one call share."""

    micros: Sequence[Microbatch]
    loss_head: LossHead
    outcome: Outcome
    seed: int
    graph: bool  # whether a backward pass will follow
    backwards_left: int  # this rank's Bs and Is
    offload: OnDevice
    given: CheckedBatch | None = None  # some of the user's rows, if the model's auxiliary losses run
    holds: bool = True  # false if each graph is dropped at once, to be made again before that backward pass


class Stage:
    def __init__(self, program: Program, index: int, context: Context) -> None:
        self.program, self.context, self.zero = program, context, program.zero
        self.blocks, self.segments = program.stages.blocks(index), program.stages.segments(index)
        self.first = index == 0
        self.held: dict[int, list[_Held]] = {}
        self.deferred: dict[int, Backlog] = {}  # for each microbatch, its W
        self.filler: Backlog = deque()  # of the B that is running

    def input_buffers(self, microbatch: int) -> list[Tensor]:
        kinds = self.program.wiring.entering(self.blocks.start)
        return [self.context.micros[microbatch].empty(x) for x in kinds]

    def gradient_buffers(self, microbatch: int) -> list[Tensor]:
        kinds = self.program.wiring.entering(self.blocks.stop)
        return [self.context.micros[microbatch].empty(x) for x in kinds if x.dtype.is_floating_point]

    def _seed(self, microbatch: int, segment: int) -> None:
        """Dropout depends on nothing that ran before, so recomputation and any schedule repeat it."""
        seed = hash((self.context.seed, microbatch, segment)) % 2**63
        torch.default_generator.manual_seed(seed)
        if (device := self.program.axes.device).type != "cpu":
            torch.get_device_module(device).manual_seed(seed)

    def _next(self, segment: int, step: int) -> int | None:
        return segment + step if segment + step in self.segments else None

    def forward(self, microbatch: int, inputs: list[Tensor]) -> list[Tensor]:
        program, context, micro = self.program, self.context, self.context.micros[microbatch]
        if microbatch in self.held:  # It ran before the user's backward().
            return []
        held: list[_Held] = []
        flows = context.graph and not self.first  # whether anything earlier wants a gradient
        calls = program.recorder.run(micro, self.blocks, False)[1] if self.blocks and not self.first else {}
        for segment in self.segments:
            inputs = [x.detach().requires_grad_(flows and x.is_floating_point()) for x in inputs]
            kept = _Held(segment, inputs, calls.pop(segment - 1, None))
            if context.graph and context.holds:
                held.append(kept)
            if segment == program.parts.exit:
                with context.offload.forward(kept, microbatch):
                    inputs = self._end(microbatch, kept)
                break
            with context.offload.forward(kept, microbatch), self.zero.using(segment, self._next(segment, 1)):
                self._seed(microbatch, segment)
                if segment == ENTRY:
                    with torch.set_grad_enabled(context.graph):
                        inputs, calls = program.recorder.enter(micro, self.blocks, context.outcome)
                    kept.outputs = inputs
                else:
                    inputs = self._first_run(kept, micro)
                inputs = [y.detach() for y in inputs]
            flows = flows or (context.graph and self.zero.trains(segment))
        if context.graph and context.holds:
            self.held[microbatch] = held
        return inputs

    def _end(self, microbatch: int, kept: _Held) -> list[Tensor]:
        program, context = self.program, self.context
        if not context.loss_head.fused:
            with self.zero.using(kept.segment, None):
                self._seed(microbatch, kept.segment)
                micro = context.micros[microbatch]
                hidden = program.normed(micro, kept.inputs)
                context.loss_head.forward(micro, program.head(), hidden)
                self._auxiliary(micro, hidden, backward=False)
        return []

    def _auxiliary(self, micro: Microbatch, hidden: Tensor, backward: bool) -> list[tuple[Tensor, Tensor]]:
        """What the model's auxiliary losses add to the backward pass, with the gradients."""
        given, loss = self.context.given, self.context.loss_head
        if given is None or not isinstance(loss, Loss):
            return []

        def run(block: Callable[..., Any], index: int, arguments: Arguments, x: Tensor) -> Tensor:
            return self._block(
                _Held(index + 1, [x], arguments, compiled=block), micro, loss.fused or not backward
            )[0]

        one = AuxiliaryPass(self.program, micro, given, loss, run, backward)
        with patched([(vars(micro.tokens), "lending", None)]):  # A module may fail on one data rank alone.
            one.run_all(hidden)
        return one.roots

    def _first_run(self, kept: _Held, micro: Microbatch) -> list[Tensor]:
        graph = self.context.graph
        recompute = self.program.plan.recompute if graph else "full"
        block = self.program.blocks[kept.segment - 1]
        compiled = graph_of(block) is not None
        keeps = recompute == "none" or (compiled and recompute == "selective")  # in its backward graph
        kept.saved = (
            activation_checkpointing.SavedResults() if recompute == "selective" and not keeps else None
        )
        # Without gradients it would be another graph, whose kernels might round, route and drop otherwise.
        with torch.set_grad_enabled(keeps or (compiled and graph)):
            outputs = self._block(kept, micro, first=True)
        kept.outputs, kept.compiled = outputs if keeps else None, graph_of(block)
        return outputs

    def _block(self, kept: _Held, micro: Microbatch, first: bool) -> list[Tensor]:
        assert kept.arguments is not None
        program, index, loss_head = self.program, kept.segment - 1, self.context.loss_head
        wiring, moe, filler = program.wiring.blocks[index], None, self.filler
        if program.parts.experts:
            statistics = self.context.outcome.routers
            moe = MoEContext(
                micro.given_rows, statistics, first, lambda: loss_head.scale, lambda: _work_off(filler)
            )
        ours = None if micro.whole and micro.tokens.plain else micro.attention
        with (
            program.adapter.around_block(ours),
            activation_checkpointing.using_saved(kept.saved),
            moe_pass(moe),
            spanning(micro.spans if program.parts.derived else None),
        ):
            carried = {
                i: kept.inputs[n].clone() if wiring.overwrites else kept.inputs[n]
                for i, n in wiring.carried.items()
            }
            results, _ = compat.flatten(kept.arguments.call(kept.compiled or program.blocks[index], carried))
        outputs = [(results + kept.inputs)[i] for i in wiring.handed_on]
        return outputs if wiring.adds is None else [outputs[0] + kept.inputs[wiring.adds], *outputs[1:]]

    def backward(self, microbatch: int, grads: list[Tensor], split: bool) -> list[Tensor]:
        held = self.held.pop(microbatch)
        backlog = self.deferred.setdefault(microbatch, deque()) if split else self.filler
        # Where tokens travel, even a whole B puts its weight gradients off, to make them while it waits.
        lag = int(self.program.axes.dispatch.size > 1)
        while held:
            kept, queue = held.pop(), Queue()
            backlog.append((kept.segment, queue))
            then = self._next(kept.segment, -1)
            self.context.offload.backward(kept, microbatch)
            with self.zero.using(kept.segment, then, backward=True, queue=queue if split or lag else None):
                self._backward(microbatch, kept, grads)
            grads = [
                torch.zeros_like(x) if x.grad is None else x.grad
                for x in kept.inputs
                if x.is_floating_point()
            ]
            if split:
                self.context.offload.deferred(queue, kept.segment, microbatch)
            else:
                self._finish(backlog, leaving=lag if held else 0)
        self.context.backwards_left -= 1
        return grads

    def _backward(self, microbatch: int, kept: _Held, grads: list[Tensor]) -> None:
        program, micro = self.program, self.context.micros[microbatch]
        outputs = kept.outputs
        if kept.segment == program.parts.exit:
            self._seed(microbatch, kept.segment)
            with torch.enable_grad():
                outputs = [program.normed(micro, kept.inputs)]
                grads = [self.context.loss_head.backward(micro, program.head(), outputs[0].detach())]
                for root, grad in self._auxiliary(micro, outputs[0], backward=True):
                    outputs, grads = [*outputs, root], [*grads, grad]
        elif outputs is None:
            self._seed(microbatch, kept.segment)
            with torch.enable_grad(), tiles.recomputing():
                outputs = self._block(kept, micro, first=False)
        floats = [y for y in outputs if y.is_floating_point()]
        if pairs := [(y, grad) for y, grad in zip(floats, grads, strict=True) if y.requires_grad]:
            compat.backward(*zip(*pairs, strict=True))

    def weights(self, microbatch: int) -> None:
        if self.context.backwards_left == 0:
            self.context.outcome.start()
        self._finish(self.deferred.pop(microbatch), leaving=0)

    def _finish(self, backlog: Backlog, leaving: int) -> None:
        while len(backlog) > leaving:
            segment, queue = backlog.popleft()
            if queue:
                _work_off([(segment, queue)])
            self.zero.finished(segment)


@torch.no_grad()
def _work_off(backlog: Sequence[tuple[int, Queue]]) -> None:
    for _, queue in backlog:
        run_deferred(queue)
