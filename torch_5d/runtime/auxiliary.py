"""Runs a model's `AuxiliaryLoss` modules in the last segment, beside the head.

As with the fused loss, a training step runs their forward pass only when its backward pass starts. So they
keep nothing while a microbatch waits, and no schedule has to know of them.
"""

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torch_5d.core import host
from torch_5d.models.trace.stubs import Arguments
from torch_5d.runtime.batch import IGNORED, CheckedBatch
from torch_5d.runtime.loss_heads import Loss, training
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.program import Program
from torch_5d.tensor.loss import Targets

# Calls a block in the place of the model's block of this number, with these arguments, on a hidden state.
RunBlock = Callable[[nn.Module, int, Arguments, Tensor], Tensor]


class AuxiliaryPass:
    """The `LossContext` of one microbatch. `roots` are where the backward pass starts, with their gradients.

    `given` stands in for the extras of a blank microbatch.
    """

    def __init__(
        self,
        program: Program,
        micro: Microbatch,
        given: CheckedBatch,
        loss: Loss,
        run: RunBlock,
        backward: bool,
    ) -> None:
        self._program, self._micro, self._loss, self._run = program, micro, loss, run
        self._source, self._given, self._backward = micro.piece.predictions.source, given, backward
        self._shape = len(micro.rows), micro.own.stop - micro.own.start
        self._arguments: dict[int, Arguments] = {}
        self._total = loss.outcome.loss.new_zeros(())
        self._embeds = False  # whether the module that runs has asked for the embedding's weights
        self.roots: list[tuple[Tensor, Tensor]] = []

    def run_all(self, hidden: Tensor) -> None:
        """`hidden` is the head's input. An error waits for the outcome, or other stages would hang."""
        outcome = self._loss.outcome
        for number, (name, module) in enumerate(self._program.parts.auxiliary.items()):
            self._embeds = module.uses_embeddings
            try:
                losses = module(hidden[:, self._micro.own].flatten(0, 1), self)
                if losses is not None:
                    self._add(losses)
            except (torch.OutOfMemoryError, dist.DistError):
                raise
            except Exception as error:
                outcome.fail(fault := ValueError(f"{name} raised {type(error).__name__}: {error}"))
                fault.__cause__ = error
            if self._loss.fused or not self._backward:
                outcome.auxiliary[number] += self._total
            self._total.zero_()

    @cached_property
    def _origin(self) -> Tensor:
        """[rows, local length]: each token's place in the rows as given, flattened, or -1."""
        origin, ids = self._micro.piece.origin, self._source.ids
        origin = torch.arange(ids.numel(), device="cpu").view_as(ids) if origin is None else origin
        return origin[:, self._micro.places]

    def _ahead(self, places: int) -> tuple[Tensor, Tensor]:
        """The same for the tokens so many `places` later, and whether each is in an unbroken document."""
        if type(places) is not int or places < 0:
            raise ValueError(f"ahead={places!r} is no number of places. Use a whole number from 0.")
        source, origin, length = self._source, self._origin, self._source.ids.size(1)
        there = (origin % length + places < length) & ~self._micro.beyond & self._micro.piece.real
        there &= origin >= 0
        later = origin + places * there
        if source.documents is not None:
            there &= source.documents.take(later) == source.documents.take(origin)
        if source.padding is not None and places:
            for step in range(places + 1):
                there &= ~source.padding.take(origin + step * there)
        return later, there

    def _counted(self, ahead: int, own: slice, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Which of the `own` tokens have a label `ahead`, those labels, and their weights."""
        later, there = (x[:, own].flatten() for x in self._ahead(ahead))
        index = (there & (self._source.targets.take(later) != IGNORED)).nonzero()[:, 0]
        later, weights, device = later[index], self._source.weights, self._micro.device
        weights = (
            torch.ones(len(later), device="cpu")
            if weights is None
            else weights.take(later.to(weights.device))
        )
        index, labels, weights = (
            host.send(x, device) for x in (index, self._source.targets.take(later), weights)
        )
        return index, labels, weights.to(torch.promote_types(dtype, torch.float32))

    def _add(self, losses: Tensor) -> None:
        if not isinstance(losses, Tensor) or losses.shape != (tokens := self._shape[0] * self._shape[1],):
            found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
            raise ValueError(f"It returned {found}. Return one loss for each token, or None.")
        index, _, weights = self._counted(0, self._micro.own, losses.dtype)
        if tokens == len(self._micro.rows) * len(self._micro.places) and self._program.axes.tp.rank > 0:
            weights = torch.zeros_like(weights)  # Without sequence parallelism the first rank has them too.
        losses = losses.index_select(0, index)
        self._total += (losses.detach() * weights).sum(dtype=torch.float64)
        if self._backward:
            self.roots.append((losses, (weights * self._loss.scale).to(losses.dtype)))

    @cached_property
    def extras(self) -> Mapping[str, Tensor]:
        origin, device = self._origin[:, self._micro.own].flatten(), self._micro.device
        if not self._micro.piece.real:
            blank = self._given.extras.items()
            return {key: x.new_zeros(len(origin), *x.shape[2:], device=device) for key, x in blank}
        extras, length = self._source.extras.items(), self._source.ids.size(1)
        return {key: host.send(x[origin // length, origin % length], device) for key, x in extras}

    def embeddings(self, ahead: int) -> Tensor:
        if not self._embeds:
            raise ValueError("It asks for embeddings. Set uses_embeddings = True in its class.")
        (later, there), micro = self._ahead(ahead), self._micro
        ids = self._source.ids.take(later)
        there &= ids < self._program.inputs.inputs  # An image's placeholder may lie past the vocabulary.
        found = self._program.recorder.embedded(host.send(ids * there, micro.device), micro)
        return found.masked_fill(host.send(~there[:, micro.own, None], micro.device), 0).flatten(0, 1)

    def run_block(self, block: nn.Module, x: Tensor) -> Tensor:
        program = self._program
        if (index := program.parts.twin_of(block)) is None:
            raise ValueError(f"run_block takes a block of its own, not this {type(block).__name__}.")
        if index not in self._arguments:
            self._arguments |= program.recorder.run(self._micro, range(index, index + 1), False)[1]
        x = x.unflatten(0, self._shape).to(program.wiring.final.dtype)
        return self._run(block, index, self._arguments[index], x).flatten(0, 1)

    def add_cross_entropy(self, x: Tensor, ahead: int, weight: float) -> None:
        head = self._program.head()
        index, labels, weights = self._counted(ahead, slice(None), x.dtype)
        weights = weights * (0 if head.idle else weight)
        x = self._micro.spans.local.gather(x.unflatten(0, self._shape)).flatten(0, 1)  # -> [b x s/cp, h]
        x = x.index_select(0, index).to(head.weight.dtype)
        if self._backward:
            with training(head):
                losses, grad = head.losses(x.detach(), Targets(labels), weights * self._loss.scale)
            assert grad is not None
            self.roots.append((x, grad))
        else:
            losses, _ = head.losses(x, Targets(labels), None)
        if head.tp.rank == 0:
            self._total += (losses * weights).sum(dtype=torch.float64)
