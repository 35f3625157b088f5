"""Our dispatch and grouped matmuls, over stacked weights that keep torchtitan's names and shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.core.gradients import Deferrer, ToAutograd
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.permute import Permutation
from torch_5d.expert.routed import RoutedExperts

Project = Callable[[Tensor, Tensor], Tensor]  # (rows sorted by expert, stacked weight) -> their product


class TitanExperts(RoutedExperts, Deferrer):
    """Takes the place of the `forward` of a layer's experts. A subclass says what an expert computes."""

    def expert(self, rows: Tensor, weights: Tensor, project: Project) -> Tensor:
        """[n, h] -> [n, h], with the router's `weights` [n, 1] applied."""
        raise NotImplementedError

    @torch.compiler.disable
    def run(
        self, x: Tensor, index: Tensor, weights: Tensor, meanwhile: Callable[[], object] | None = None
    ) -> Tensor:
        """Each token's weighted sum. `meanwhile` is called while the tokens travel."""
        finish = self.start(x, index, weights)
        if meanwhile:
            meanwhile()
        return finish()

    def compute(self, rows: Tensor, permutation: Permutation) -> Tensor:
        tokens, project = permutation.tokens, partial(self._project, permutation.ends)
        return tokens.sum(self.expert(rows, permutation.weights, project)).to(rows.dtype)

    def _project(self, ends: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
        weight = weight.to_local() if isinstance(weight, DTensor) else weight
        if torch.is_autocast_enabled(rows.device.type):
            weight = weight.to(torch.get_autocast_dtype(rows.device.type))
        operand = weight.detach().requires_grad_(weight.requires_grad)
        return grouped_linear(rows.to(weight.dtype), operand, ends, owner=ToAutograd(weight, self))
