"""Our dispatch and grouped matmuls, over stacked weights that keep torchtitan's names and shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from torch_5d.core import gradients
from torch_5d.expert.dispatch import AllToAll
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.rows import count, spread
from torch_5d.pipeline.standalone.deferral import Defers, Work

Project = Callable[[Tensor, Tensor], Tensor]  # (rows sorted by expert, stacked weight) -> their product


class _ToAutograd(gradients.Accumulator):
    """Hands a weight's gradient to autograd when the schedule has time, for FSDP2 to reduce."""

    def __init__(self, weight: Tensor, later: Callable[[Work], None]) -> None:
        self.weight, self.put = weight, later

    def later(self, work: Work) -> None:
        self.put(work)

    def add(self, grad: Tensor) -> None:
        self.weight.backward(grad)


class Experts(Defers):
    """Takes the place of the `forward` of a layer's experts. A subclass says what an expert computes.

    The experts lie in order on the ranks of `group`, where `width` neighbours share each one's width.
    """

    def __init__(
        self, experts: int, group: ProcessGroup | None, width: int, ranks_per_node: int, device: torch.device
    ) -> None:
        self.here = experts // (group.size() // width) if group else experts
        self.first = group.rank() // width * self.here if group else 0
        owner = torch.arange(experts, device=device) // self.here
        self.dispatch = AllToAll(group, owner, width, ranks_per_node) if group else None

    def expert(self, rows: Tensor, weights: Tensor, project: Project) -> Tensor:
        """[n, h] -> [n, h], with the router's `weights` [n, 1] applied."""
        raise NotImplementedError

    @torch.compiler.disable
    def run(
        self, x: Tensor, index: Tensor, weights: Tensor, meanwhile: Callable[[], object] | None = None
    ) -> Tensor:
        """Each token's weighted sum. `meanwhile` is called while the tokens travel."""
        wait = self.dispatch.start(x, index, weights) if self.dispatch else None
        if meanwhile:
            meanwhile()
        if wait is None:
            return self._compute(x, index, weights, index.numel())
        arrived = wait()
        return arrived.combine(self._compute(*arrived[:4]))

    def _compute(self, x: Tensor, index: Tensor, weights: Tensor, pairs: int) -> Tensor:
        local = index.flatten() - self.first
        local = local.masked_fill((local < 0) | (local >= self.here), self.here)
        order = local.argsort(stable=True)[:pairs]
        ends = count(local, self.here + 1)[:-1].cumsum(0, dtype=torch.int32)
        copies = spread(order // index.size(1), len(x))
        project = partial(self._project, ends)
        return copies.adjoint(self.expert(copies(x), weights.flatten()[order, None], project)).to(x.dtype)

    def _project(self, ends: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to_local() if isinstance(weight, DTensor) else weight
        if torch.is_autocast_enabled(rows.device.type):
            weight = weight.to(torch.get_autocast_dtype(rows.device.type))
        operand = weight.detach().requires_grad_(weight.requires_grad)
        gradients.attach(operand, _ToAutograd(weight, self.later))
        return grouped_linear(rows.to(weight.dtype), operand, ends)
