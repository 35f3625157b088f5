"""What the last stage does with its hidden states: the loss, or the logits."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from torch_5d.core import graphs, host
from torch_5d.core.comm import collectives
from torch_5d.core.gradients import Accumulator, attach
from torch_5d.core.mesh import Axes
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.outcome import Outcome
from torch_5d.tensor.loss import Head, LossFn, Targets, ZLoss


class LossHead(Protocol):
    """`hidden` is [rows, local length, h], the same on all tensor ranks."""

    fused: bool  # whether `backward` does the work of `forward` too, which is then left out
    scale: float | Tensor  # the gradient of a token's loss

    def forward(self, micro: Microbatch, head: Head, hidden: Tensor) -> None: ...

    def backward(self, micro: Microbatch, head: Head, hidden: Tensor) -> Tensor:
        """Adds to the head's gradients, and returns this rank's share of the hidden state's."""


@contextlib.contextmanager
def training(head: Head) -> Iterator[None]:
    """A head's weight that was computed from others hands its gradient on to them."""
    weight = head.weight
    if weight.grad_fn is None:
        yield
        return
    dtype = torch.promote_types(weight.dtype, torch.float32)
    attach(weight, total := Accumulator(weight.shape, weight.shape, dtype, weight.device))
    yield
    weight.backward(total.take().to(weight.dtype))


class Loss:
    """Adds each counted token's loss to the outcome. `scale` is the gradient of their sum."""

    def __init__(self, outcome: Outcome, loss_fn: LossFn | None, scale: float | Tensor, fused: bool) -> None:
        self.outcome, self.scale, self.fused = outcome, scale, fused
        self.statistics: Tensor | None = None  # [places, STATISTICS], filled as `Scores.found` is
        self.loss_fn = loss_fn if isinstance(loss_fn, ZLoss | None) else self._guarded(loss_fn)

    def _guarded(self, loss_fn: LossFn) -> LossFn:
        """Only the last stage calls it, so its errors wait for the outcome, or the others would hang."""
        outcome = self.outcome  # With `self`, a cycle would keep the batch until a collection.

        def guarded(logits: Tensor, targets: Tensor, **extras: Tensor) -> Tensor:
            try:
                losses = loss_fn(logits, targets, **extras)
                if (fault := _fault_of(losses, logits, targets)) is None:
                    return losses
            except Exception as error:
                fault = ValueError(f"loss_fn raised {type(error).__name__}: {error}")
                fault.__cause__ = error
            outcome.fail(fault)
            return logits.new_zeros(len(targets))

        return guarded

    def _run(self, micro: Microbatch, head: Head, hidden: Tensor, backward: bool) -> Tensor | None:
        rows, index = micro.counted.source, micro.counted_index
        extras = {key: micro.of_counted(x) for key, x in rows.extras.items()}
        labels = rows.targets if rows.values is None else rows.values
        targets = Targets(micro.of_counted(labels), self.loss_fn or rows.loss_fn, extras)
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        weights = hidden.new_ones(len(index), dtype=dtype)
        if rows.weights is not None:
            weights = micro.of_counted(rows.weights).to(dtype)
        if head.idle:  # It still runs, so that a loss_fn is called alike on all ranks.
            weights = torch.zeros_like(weights)
        if self.statistics is not None:
            targets.statistics = self.statistics.new_empty(len(index), self.statistics.size(1))
        flat = hidden.flatten(0, 1)
        losses, grad = head.losses(
            flat.index_select(0, index), targets, weights * self.scale if backward else None
        )
        if head.tp.rank == 0 and (self.fused or not backward):
            self.outcome.loss += (losses * weights).sum(dtype=torch.float64)
        if self.statistics is not None and head.tp.rank == 0 and not head.idle:
            assert targets.statistics is not None
            self.statistics[host.send(micro.counted.origin, micro.device)] = targets.statistics
        return None if grad is None else torch.zeros_like(flat).index_add_(0, index, grad).view_as(hidden)

    def forward(self, micro: Microbatch, head: Head, hidden: Tensor) -> None:
        self._run(micro, head, hidden, backward=False)

    def backward(self, micro: Microbatch, head: Head, hidden: Tensor) -> Tensor:
        with training(head):
            grad = self._run(micro, head, hidden, backward=True)
        assert grad is not None
        return grad


def _fault_of(losses: Tensor, logits: Tensor, targets: Tensor) -> Exception | None:
    if getattr(losses, "shape", None) != targets.shape[:1]:
        found = f"the shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)
        return ValueError(
            f"loss_fn returned {found} for {len(targets)} tokens. Return one loss for each token, "
            "as reduction='none' does."
        )
    if logits.requires_grad and (others := graphs.leaves(losses, logits)):
        return ValueError(
            f"loss_fn uses a trainable tensor of the shape {tuple(others[0].shape)}, of whose gradient each "
            "rank would get only a share. Detach it, or make it a part of the model."
        )
    return None


class Logits:
    """For one microbatch. `grad` is the gradient of `result`, the same on all ranks that share the batch.

    Data ranks' gradients are averaged, as under DDP.
    """

    fused = False
    scale: float | Tensor = 0.0

    def __init__(self, axes: Axes) -> None:
        self.cp, self.data_size = axes.cp, axes.data_size
        self.result = self.grad = torch.empty(0)

    def forward(self, micro: Microbatch, head: Head, hidden: Tensor) -> None:
        if self.cp.size > 1:
            shares = collectives.all_gather(hidden, 0, self.cp.group).chunk(self.cp.size)
            hidden = micro.tokens.layout.join(shares, 1)
        hidden = hidden[:, : micro.tokens.length]
        self.result = head.logits(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])

    def take(self) -> Tensor:
        result, self.result = self.result, torch.empty(0)
        return result

    def backward(self, micro: Microbatch, head: Head, hidden: Tensor) -> Tensor:
        grad = self.grad[:, micro.places].masked_fill_(micro.beyond.to(micro.device)[:, None], 0)
        grad /= self.data_size
        with training(head):
            return head.logits_backward(hidden.flatten(0, 1), grad.flatten(0, 1)).view_as(hidden)
