"""What tokens cost in a model's blocks, attention's square included. All balancing reads this."""

from collections import Counter
from typing import NamedTuple

from torch import Tensor


class TokenCosts(NamedTuple):
    """Work is counted in attention's pairs of a query and a key, as integers, so that all ranks agree."""

    token: int  # All that a token costs besides its pairs, for each layer of attention.
    windows: tuple[int | None, ...] = (None,)  # One for each such layer.

    def before(self, depths: Tensor) -> Tensor:
        """The work of a sequence's first `depths` tokens, in all layers."""
        work = depths * (self.token * len(self.windows))
        for window, layers in Counter(self.windows).items():
            growing = depths.clamp(max=window) if window else depths
            work = work + layers * (growing * (growing + 1) // 2 + (depths - growing) * growing)
        return work

    def at(self, depths: Tensor) -> Tensor:
        """The work of single tokens, each with `depths` before it. At -1 a token has no pairs."""
        seen = depths + 1
        pairs = (n * (seen.clamp(max=w) if w else seen) for w, n in Counter(self.windows).items())
        return sum(pairs, seen.new_full((), self.token * len(self.windows)))
