"""What tokens cost in a model's blocks, attention's square included. All balancing reads this."""

from collections import Counter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.kernels.attention.masks import HIDDEN, Documents


class TokenCosts(NamedTuple):
    """Work is counted in attention's pairs of a query and a key, as integers, so that all ranks agree."""

    token: int  # All that a token costs besides its pairs, for each layer of attention.
    windows: tuple[int | None, ...] = (None,)  # One for each such layer.
    heads: tuple[int, int] = (1, 1)  # Query heads and KV heads, over which the pairs are spread.

    @property
    def widest(self) -> int | None:
        return None if None in self.windows else max(filter(None, self.windows))

    def before(self, depths: Tensor) -> Tensor:
        """The work of a sequence's first `depths` tokens, in all layers."""
        work = depths * (self.token * len(self.windows))
        for window, layers in Counter(self.windows).items():
            growing = depths.clamp(max=window) if window else depths
            work = work + layers * (growing * (growing + 1) // 2 + (depths - growing) * growing)
        return work


class WorkSums:
    """The work of described rows, padded to `total` tokens. It is found run by run, with no token's own."""

    def __init__(self, documents: Documents, costs: TokenCosts, total: int) -> None:
        starts, depths = [], []
        for index, row in enumerate(documents.rows):
            for start, document in zip(row.queries.starts, [*row.queries.ids, HIDDEN], strict=True):
                starts.append(index * total + start)
                depths.append(-total if document == HIDDEN else start - row.origin(document))
        self._costs, self._rows = costs, torch.arange(len(documents.rows), device="cpu") * total
        self._starts, self._depths = (torch.tensor(x, device="cpu") for x in (starts, depths))
        own = self._of(self._depths[:-1] + self._starts.diff()) - self._of(self._depths[:-1])
        self._offsets = F.pad(own.cumsum(0), (1, 0)) - self._of(self._depths)

    def _of(self, depths: Tensor) -> Tensor:
        """Tokens at negative depths have no pairs."""
        costs = self._costs
        return costs.before(depths.clamp(min=0)) + depths.clamp(max=0) * (costs.token * len(costs.windows))

    def between(self, edges: Tensor) -> Tensor:
        """[..., n + 1] rising places -> [..., n], summed over the rows"""
        places = edges[..., None] + self._rows
        run = torch.searchsorted(self._starts, places, right=True) - 1
        return (self._offsets[run] + self._of(self._depths[run] + places - self._starts[run])).sum(-1).diff()
