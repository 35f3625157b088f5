"""Runs any table on the ranks of a process group."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import overlap
from torch_5d.core.comm.collectives import Pending, exchange
from torch_5d.core.errors import PlanError
from torch_5d.pipeline.rank_program import Message, RankStep, program
from torch_5d.pipeline.table import Action, Table
from torch_5d.pipeline.trace import Trace


class ExecutableStage(Protocol):
    """What the executor needs. It asks for buffers early, but for gradients' only after the forward."""

    def input_buffers(self, microbatch: int, /) -> list[Tensor]:
        """Empty tensors to receive the stage's inputs into."""

    def gradient_buffers(self, microbatch: int, /) -> list[Tensor]:
        """Empty tensors to receive the gradients of its outputs into."""

    def forward(self, microbatch: int, inputs: list[Tensor], /) -> list[Tensor]:
        """The next stage's inputs. The first stage is given none, and the last returns none."""

    def backward(self, microbatch: int, grads: list[Tensor], split: bool, /) -> list[Tensor]:
        """The gradients for the stage before. With `split` this is I, and `weights` follows."""

    def weights(self, microbatch: int, /) -> None:
        """W: the weight gradients that a split backward left."""


def run(
    table: Table, stages: Mapping[int, ExecutableStage], group: ProcessGroup, *, trace: Trace | None = None
) -> None:
    """Runs this rank's row. `stages` are those that the table places on it, by number."""
    if table.ranks != group.size():
        raise PlanError(f"The table has {table.ranks} rows, but the pipeline has {group.size()} ranks.")
    held = [stage for stage, ranks in enumerate(table.placement) if group.rank() in ranks]
    if sorted(stages) != held:
        raise PlanError(f"The table puts stages {held} on rank {group.rank()}, which has {sorted(stages)}.")
    _Run(stages, group, trace).all(table)


class _Run:
    """One step's messages in flight, each under the action that takes it."""

    def __init__(
        self, stages: Mapping[int, ExecutableStage], group: ProcessGroup, trace: Trace | None
    ) -> None:
        self.stages, self.group, self.trace = stages, group, trace
        self.rank = group.rank()
        self.inbox: dict[Action, tuple[list[Tensor], Pending]] = {}
        self.outbox: dict[Action, Pending] = {}

    def all(self, table: Table) -> None:
        receives, steps = program(table, self.rank)
        self.receive(receives)
        remaining = iter(steps)
        for step in remaining:
            if step.paired:
                self.pair(step, next(remaining))
            else:
                self.finish(step, self.compute(step))
        for pending in self.outbox.values():
            pending.wait()

    def pair(self, forward: RankStep, backward: RankStep) -> None:
        # The backward part's message is behind the forward part's in Note [Message order].
        grads: list[Tensor] = []
        parts = [
            lambda: self.finish(forward, self.compute(forward)),
            lambda: grads.extend(self.compute(backward)),
        ]
        # A backward pass opens with an all-to-all, which the forward's attention can hide if it goes
        # second. But it goes first where another rank waits for it.
        overlap.run_overlapped(*(parts if self.group.size() > 1 else parts[::-1]))
        self.finish(backward, grads)

    def compute(self, step: RankStep) -> list[Tensor]:
        index, kind, microbatch = step.action
        stage = self.stages[index]
        tensors: list[Tensor] = []
        if step.action in self.inbox:
            tensors, pending = self.inbox.pop(step.action)
            pending.wait()
        for taker in step.settle:
            self.outbox.pop(taker).wait()
        start = self.trace.now() if self.trace is not None else 0.0
        if kind == "F":
            tensors = stage.forward(microbatch, tensors)
        elif kind == "W":
            stage.weights(microbatch)
        else:
            tensors = stage.backward(microbatch, tensors, kind == "I")
        if self.trace is not None:
            self.trace.add(step.action, start)
        return tensors

    def finish(self, step: RankStep, tensors: list[Tensor]) -> None:
        if step.result:
            taker, peer = step.result
            tensors = [x.detach() for x in tensors]
            if peer == self.rank:
                self.inbox[taker] = (tensors, Pending())
            else:
                self.outbox[taker] = exchange([(peer, x.contiguous()) for x in tensors], (), self.group)
        self.receive(step.receives)

    def receive(self, transfers: Iterable[Message]) -> None:
        for taker, peer in transfers:
            stage = self.stages[taker.stage]
            buffers = (stage.input_buffers if taker.kind == "F" else stage.gradient_buffers)(taker.microbatch)
            self.inbox[taker] = (buffers, exchange((), [(peer, x) for x in buffers], self.group))
