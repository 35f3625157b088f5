"""Routed experts over a group of ranks: dispatch, permute, compute and combine."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core.shard_spec import chunk
from torch_5d.expert.dispatch import AllToAll
from torch_5d.expert.permute import Permutation, permute
from torch_5d.expert.tiled import ExpertTiles


class RoutedExperts:
    """A subclass says what an expert computes.

    The experts lie in order on the ranks of `group`, where `width` neighbours share each one's width.
    """

    def __init__(
        self, experts: int, group: ProcessGroup | None, width: int, ranks_per_node: int, device: torch.device
    ) -> None:
        size, rank = (group.size(), group.rank()) if group else (width, 0)
        self.experts, self.own = experts, chunk(experts, size // width, rank // width)
        self.tiles: ExpertTiles | None = None
        self.dispatch = None
        if group and size > 1:
            owner = torch.arange(experts, device=device) // len(chunk(experts, size // width, 0))
            self.dispatch = AllToAll(group, owner, width, ranks_per_node)

    def compute(self, rows: Tensor, permutation: Permutation) -> Tensor:
        """[rows, h] -> [n, h]: each token's weighted sum over those of its experts that are here."""
        raise NotImplementedError

    def start(self, x: Tensor, experts: Tensor, weights: Tensor) -> Callable[[], Tensor]:
        """Sends [n, h] tokens to their [n, k] experts. The result waits, and returns each token's sum."""
        dispatch = self.dispatch
        tiles = self.tiles if self.tiles is not None and self.tiles.wanted(x, experts) else None
        if dispatch is None and tiles is not None:
            return lambda: tiles(x, experts, weights)
        if dispatch is None:
            return lambda: self.compute(*self._permute(x, experts, weights, None))
        sent = dispatch.start(x, experts, weights)

        def finish() -> Tensor:
            if tiles is not None:
                return dispatch.combine(sent, tiles(*dispatch.finish(sent)))
            # The tokens that arrive get no name here, so they are freed once their rows are made.
            rows, permutation = self._permute(*dispatch.finish(sent), sent.ticket)
            return dispatch.combine(sent, self.compute(rows, permutation))

        return finish

    def _permute(
        self, x: Tensor, experts: Tensor, weights: Tensor, ticket: Tensor | None
    ) -> tuple[Tensor, Permutation]:
        permutation = permute(x, experts, weights, self.own, ticket)
        return permutation.tokens.copy(x), permutation
