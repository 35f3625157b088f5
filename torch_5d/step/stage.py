"""A stage runs its segments one at a time, each with a graph of its own.

That is what lets it say when weights are gathered and gradients reduced, recompute a block, and split
the backward pass, all without hooks. No microbatch's state lives on a module.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_5d.core import compat, replay
from torch_5d.core.gradients import Queue
from torch_5d.expert.layer import counting
from torch_5d.models.parts import ENTRY
from torch_5d.models.stubs import Arguments
from torch_5d.step.endings import Ending
from torch_5d.step.microbatch import Microbatch
from torch_5d.step.program import Program


@dataclass
class _Held:
    """What a segment keeps from its forward pass until its backward pass."""

    segment: int
    inputs: list[Tensor]
    outputs: list[Tensor] | None  # None if they are to be recomputed
    arguments: Arguments | None = None
    tape: replay.Tape | None = None


@dataclass
class Context:
    """What the stages of one call share."""

    micros: Sequence[Microbatch]
    ending: Ending
    load: Tensor  # [layers, experts]
    seed: int
    graph: bool  # whether a backward pass will follow
    backwards_left: int = 0  # this rank's Bs and Is
    only_weights_left: Callable[[], None] = lambda: None


class Stage:
    def __init__(self, program: Program, index: int, context: Context) -> None:
        self.program, self.context, self.store = program, context, program.store
        self.blocks, self.segments = program.stages.blocks(index), program.stages.segments(index)
        self.first = index == 0
        self.held: dict[int, list[_Held]] = {}
        self.deferred: dict[int, list[tuple[int, Queue]]] = {}

    def input_buffers(self, microbatch: int) -> list[Tensor]:
        return [
            self.context.micros[microbatch].empty(x) for x in self.program.wiring.entering(self.blocks.start)
        ]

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
        held: list[_Held] = []
        flows = context.graph and not self.first  # whether anything earlier wants a gradient
        calls: dict[int, Arguments] = {}
        if self.blocks and not self.first:
            with torch.no_grad():
                _, calls = program.recorder.run(micro, self.blocks, first=False)
        for segment in self.segments:
            inputs = [x.detach().requires_grad_(flows and x.is_floating_point()) for x in inputs]
            held.append(kept := _Held(segment, inputs, None, calls.pop(segment - 1, None)))
            if segment == program.parts.exit and context.ending.fused:
                inputs = []
                break
            recomputed = context.graph and kept.arguments is not None and program.plan.recompute != "none"
            with self.store.using(segment, self._next(segment, 1)):
                self._seed(microbatch, segment)
                with torch.set_grad_enabled(
                    context.graph and not recomputed and segment != program.parts.exit
                ):
                    if segment == ENTRY:
                        inputs, calls = program.recorder.run(micro, self.blocks, first=True)
                    elif segment == program.parts.exit:
                        context.ending.forward(micro, program.head(), program.normed(inputs[0]))
                        inputs = []
                    else:
                        kept.tape = (
                            replay.Tape() if recomputed and program.plan.recompute == "selective" else None
                        )
                        with counting(context.load, micro.real_tokens) if context.load.numel() else _NOTHING:
                            inputs = self._block(kept, micro)
            kept.outputs = None if recomputed else inputs
            flows = flows or (context.graph and self.store.trains(segment))
            if not context.graph:
                held.clear()
        if context.graph:
            self.held[microbatch] = held
        return inputs

    def _block(self, kept: _Held, micro: Microbatch) -> list[Tensor]:
        assert kept.arguments is not None
        program, index = self.program, kept.segment - 1
        wiring = program.wiring.blocks[index]
        ours = None if micro.whole and micro.tokens.plain else micro.attention
        with program.adapter.around_block(ours), replay.playing(kept.tape):
            carried = dict(zip(wiring.carried, kept.inputs, strict=True))
            results, _ = compat.flatten(kept.arguments.call(program.blocks[index], carried))
        return [results[i] for i in wiring.handed_on]

    def backward(self, microbatch: int, grads: list[Tensor], split: bool) -> list[Tensor]:
        held, deferred = self.held.pop(microbatch), []
        while held:
            kept = held.pop()
            queue: Queue | None = [] if split else None
            with self.store.using(kept.segment, self._next(kept.segment, -1), backward=True, queue=queue):
                self._backward(microbatch, kept, grads)
            inputs = [x for x in kept.inputs if x.is_floating_point()]
            grads = [torch.zeros_like(x) if x.grad is None else x.grad for x in inputs]
            if queue is None:
                self.store.finished(kept.segment)
            else:
                deferred.append((kept.segment, queue))
        if split:
            self.deferred[microbatch] = deferred
        self.context.backwards_left -= 1
        return grads

    @torch.enable_grad()
    def _backward(self, microbatch: int, kept: _Held, grads: list[Tensor]) -> None:
        program, micro = self.program, self.context.micros[microbatch]
        outputs = kept.outputs
        if kept.segment == program.parts.exit:
            self._seed(microbatch, kept.segment)
            outputs = [program.normed(kept.inputs[0])]
            grads = [self.context.ending.backward(micro, program.head(), outputs[0].detach())]
        elif outputs is None:
            self._seed(microbatch, kept.segment)
            outputs = self._block(kept, micro)
        floats = [y for y in outputs if y.is_floating_point()]
        if pairs := [(y, grad) for y, grad in zip(floats, grads, strict=True) if y.requires_grad]:
            torch.autograd.backward([y for y, _ in pairs], [grad for _, grad in pairs])

    @torch.no_grad()
    def weights(self, microbatch: int) -> None:
        if self.context.backwards_left == 0:
            self.context.only_weights_left()
        for segment, queue in self.deferred.pop(microbatch):
            while queue:
                queue.pop(0)()
            self.store.finished(segment)


_NOTHING = contextlib.nullcontext()
