"""Loss heads that hand the caller numbers for each label, and take those numbers' gradients back."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import host
from torch_5d.runtime.batch import GivenBatch
from torch_5d.runtime.cut import restore
from torch_5d.runtime.loss_heads import training
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.tensor.loss import STATISTICS, Head, Targets


def by_name(given: GivenBatch, found: Tensor, stats: Collection[str]) -> dict[str, Any]:
    """The log-probabilities and `stats`, from the columns of `found`, in the shapes that the user passed."""
    columns = {name: found[:, STATISTICS.index(name)] for name in ("log_probs", *stats)}
    for name in columns.keys() - STATISTICS[:2]:
        columns[name] = columns[name].bool() if name == "is_top1" else columns[name].detach()
    return {name: restore(given, x.clone()) for name, x in columns.items()}


class Scores:
    """`found` is [places, k], and this rank fills the rows of the labels that it predicts.

    `grad` has that shape too, and is whole.
    """

    fused = False
    scale: float | Tensor = 0.0

    def __init__(self, found: Tensor) -> None:
        self.found, self.grad = found, torch.empty(0)

    def compute(self, head: Head, hidden: Tensor, micro: Microbatch) -> Tensor:
        """[n, h] -> [n, k]"""
        raise NotImplementedError

    def differentiate(self, head: Head, hidden: Tensor, micro: Microbatch, grad: Tensor) -> Tensor:
        """[n, k] -> [n, h]"""
        raise NotImplementedError

    def rows(self, micro: Microbatch) -> Tensor:
        """Those of `found` that the microbatch's predictions fill."""
        return micro.counted.origin

    def expect(self, grad: Tensor) -> None:
        """Before the backward pass. A forward pass that is repeated for it then stops short of the head."""
        self.grad, self.fused = grad, True

    def forward(self, micro: Microbatch, head: Head, hidden: Tensor) -> None:
        found = self.compute(head, hidden.flatten(0, 1).index_select(0, micro.counted_index), micro)
        if head.tp.rank == 0 and not head.idle:
            self.found[host.send(self.rows(micro), micro.device)] = found.to(self.found.dtype)

    def backward(self, micro: Microbatch, head: Head, hidden: Tensor) -> Tensor:
        flat, index = hidden.flatten(0, 1), micro.counted_index
        grad = self.grad[host.send(self.rows(micro), micro.device)]
        with training(head):
            grad = self.differentiate(
                head, flat.index_select(0, index), micro, torch.zeros_like(grad) if head.idle else grad
            )
        return torch.zeros_like(flat).index_add_(0, index, grad).view_as(hidden)


class ClassScores(Scores):
    """A classifier's logits, with a row for each of the `counted` places of the given batch."""

    def __init__(self, found: Tensor, counted: Tensor) -> None:
        super().__init__(found)
        self.counted = counted

    def rows(self, micro: Microbatch) -> Tensor:
        return torch.searchsorted(self.counted, micro.counted.origin)

    def compute(self, head: Head, hidden: Tensor, micro: Microbatch) -> Tensor:
        return head.logits(hidden)

    def differentiate(self, head: Head, hidden: Tensor, micro: Microbatch, grad: Tensor) -> Tensor:
        return head.logits_backward(hidden, grad)


class LogProbs(Scores):
    """Its columns are the first of `STATISTICS`, or all of them. Only the first two take gradients."""

    def __init__(self, found: Tensor, temperature: float) -> None:
        super().__init__(found)
        self.temperature, self.through_entropy = temperature, False

    def _tempered(self, head: Head) -> Head:
        cap = head.cap and head.cap / self.temperature
        return dataclasses.replace(head, scale=head.scale / self.temperature, cap=cap)

    def compute(self, head: Head, hidden: Tensor, micro: Microbatch) -> Tensor:
        targets = Targets(micro.of_counted(micro.counted.source.targets))
        if self.found.size(1) > 1:
            targets.statistics = self.found.new_empty(len(hidden), len(STATISTICS))
        losses, _ = self._tempered(head).losses(hidden, targets, None)
        return -losses[:, None] if targets.statistics is None else targets.statistics

    def expect(self, grad: Tensor) -> None:
        super().expect(grad)
        self.through_entropy = grad.size(1) > 1 and (grad.is_meta or bool(grad[:, 1].any()))

    def differentiate(self, head: Head, hidden: Tensor, micro: Microbatch, grad: Tensor) -> Tensor:
        targets = Targets(micro.of_counted(micro.counted.source.targets))
        targets.entropy_weights = grad[:, 1] if self.through_entropy else None
        _, dhidden = self._tempered(head).losses(hidden, targets, -grad[:, 0])
        assert dhidden is not None
        return dhidden
