"""A rank's experts on one tile of the tokens that have arrived after another.

Tokens still travel together. Ranks have different numbers of them, and so need not agree on the tiles.
"""

from typing import TYPE_CHECKING

from torch import Tensor

from torch_5d.core import tile_sizes
from torch_5d.core.tiles import TokenTiles
from torch_5d.expert.async_all_to_all import AsyncAllToAll
from torch_5d.expert.permute import permute

if TYPE_CHECKING:
    from torch_5d.expert.layer import StackedExperts


class ExpertTiles(TokenTiles):
    def __init__(self, layer: "StackedExperts", expert_tp: int, recomputed: bool, added: bool) -> None:
        hidden, width = layer.form.sizes(layer.module)
        super().__init__(self._compute, max(hidden, width // expert_tp), recomputed, added)
        self.layer, self.expert_tp = layer, expert_tp

    def wanted(self, sent: Tensor, experts: Tensor) -> bool:
        """By the tokens that this rank sends, since a graph cannot branch on the number that arrives."""
        return self.suit(experts.numel() * self.expert_tp, sent)

    def count(self, x: Tensor, *others: Tensor) -> int:
        here = max(len(self.layer.own), 1)
        rows = max(len(x), others[0].numel() * here // self.layer.experts)
        return tile_sizes.token_tiles(rows, self.width * x.itemsize, x.is_cpu, here)

    def __call__(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        layer = self.layer
        trained = list(layer.module.parameters())
        for name in (layer.form.up, "down_proj") if layer.factors else ():
            trained += [z for left, right, _ in layer.factors(name) for z in (left, right)]  # type: ignore[misc]
        return self.run([x, experts, weights], trained)

    def pairs(self, experts: Tensor) -> int:
        """Of a token and one of this rank's experts. It waits for the device, once for a large tile."""
        return int(((experts >= self.layer.own.start) & (experts < self.layer.own.stop)).sum())

    def _compute(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        ticket = None
        if self.layer.dispatch is not None:
            ticket = x.new_empty(1)
            vars(ticket.untyped_storage())["exchange"] = AsyncAllToAll([], self.pairs(experts))
        permutation = permute(x, experts, weights, self.layer.own, ticket)
        return self.layer.compute(permutation.tokens.copy(x), permutation)
