"""Tries a few ways to deal a batch's documents out to microbatches, and takes the quickest."""

import math
from functools import cached_property

import torch

from torch_5d.context.costs import TokenCosts
from torch_5d.runtime.repack import balance
from torch_5d.runtime.repack.balance import Capacity, SharedPrefix, Subtree
from torch_5d.runtime.repack.documents import NeededTokens
from torch_5d.runtime.repack.prefixes import PrefixTree

_HEADROOM = 16  # Fewer microbatches leave one token in so many free, for the masks that they need.


class Dealer:
    """A step takes the microbatches' work, and `waiting` times the longest one's besides."""

    def __init__(
        self, needed: NeededTokens, tree: PrefixTree, costs: TokenCosts, whole_rows: bool, waiting: float
    ) -> None:
        self.tree, self.waiting, lengths = tree, waiting, needed.stops - needed.starts
        self.lengths, self.costs = lengths.tolist(), costs.before(lengths).tolist()
        self.counted = needed.counted_within(needed.starts, needed.stops)[1]
        self.rows = needed.rows.tolist() if whole_rows else None
        depths = list({0, *tree.shared})  # Any part of the tree forks only where the whole does.
        before = costs.before(torch.tensor(depths, device="cpu")).tolist()
        self.prefix_costs = dict(zip(depths, before, strict=True))

    def cost(self, tree: PrefixTree) -> int:
        shared = sum(map(self.prefix_costs.__getitem__, tree.shared))
        return sum(map(self.costs.__getitem__, tree.order)) - shared

    def evenly(self, capacity: Capacity, home: list[int]) -> list[PrefixTree]:
        """Leaving each document in the microbatch that is its `home` is one way, and always fits."""
        count = len(capacity.tokens)
        if count == 1 or not home:
            return [self.tree]
        return min([self.tree.split(home, count), *self._ways(capacity)], key=self._duration)

    def fewest(self, capacity: Capacity, least: int) -> list[PrefixTree] | None:
        """In fewer microbatches than `capacity` has, which are all alike, if they fit."""
        room = capacity.tokens[0] - capacity.tokens[0] // _HEADROOM
        count = max(least, math.ceil((sum(self.lengths) - sum(self.tree.shared)) / room))
        step = 1
        while count < len(capacity.tokens):
            if trees := self.within(capacity, room, count):
                return trees
            count, step = count + step, 2 * step
        return None

    def within(self, capacity: Capacity, room: int, count: int) -> list[PrefixTree] | None:
        """In `count` microbatches of `room` tokens, or of the longest document's, if they fit."""
        rooms = [min(max([room, *self.lengths]), capacity.tokens[0])] * count
        return min(self._ways(capacity._replace(tokens=rooms)), key=self._duration, default=None)

    def _duration(self, trees: list[PrefixTree]) -> float:
        costs = list(map(self.cost, trees))
        return sum(costs) + self.waiting * max(costs)

    def _ways(self, capacity: Capacity) -> list[list[PrefixTree]]:
        """With trees as whole as memory allows, and with none costlier than an even share."""
        count, ways = len(capacity.tokens), list[list[PrefixTree]]()
        even = [self.cost(self.tree) / count] if count > 1 and any(self.tree.shared) else []
        for share in (math.inf, *even) if self.lengths else ():
            if (found := balance.deal(*self._leaves, capacity, share)) is not None:
                part_of = [0] * len(self.lengths)
                for part, members in enumerate(found):
                    for member in members:
                        part_of[member] = part
                ways.append(self.tree.split(part_of, count))
        return ways

    @cached_property
    def _leaves(self) -> tuple[list[Subtree], list[SharedPrefix]]:
        """Each document, or each whole row in the place of its longest, and their prefixes."""
        tree, columns = self.tree, zip(self.lengths, self.costs, self.counted.tolist(), strict=True)
        leaves = [Subtree(tokens, cost, counted, [i]) for i, (tokens, cost, counted) in enumerate(columns)]
        if self.rows is not None:
            by_row: dict[int, list[Subtree]] = {}
            for row, leaf in zip(self.rows, leaves, strict=True):
                by_row.setdefault(row, []).append(leaf)
            leading = [0] * len(leaves)
            for own in by_row.values():
                (longest,) = max(own).members
                leaves[longest], leading[longest] = balance.merged(own), 1
            tree = tree.split(leading, 2)[1]
        prefixes = {tokens: SharedPrefix(tokens, cost) for tokens, cost in self.prefix_costs.items()}
        return [leaves[i] for i in tree.order], [prefixes[tokens] for tokens in tree.shared]
