"""Deals documents out to microbatches: evenly by cost, within their memory, and with few prefixes repeated.

This is plain Python on integers, so every rank that has the batch finds the same.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import NamedTuple

_SWAPPED = 12  # of a microbatch's smallest groups are tried in exchanges
_LEEWAY = 0.05  # of an even share, by which a tree may pass it and stay whole


class Subtree(NamedTuple):
    """Documents that stay together. Its tokens and cost count what they share once."""

    tokens: int
    cost: int
    counted: int
    members: list[int]


class SharedPrefix(NamedTuple):
    tokens: int
    cost: int


class Capacity(NamedTuple):
    """What the microbatches of the rows as given would have held."""

    tokens: Sequence[int]  # each one's
    counted: int  # the most labels of any
    excess: Callable[[int], int]  # the tokens whose memory the head would take besides, for more labels

    def holds(self, room: int, tokens: int, counted: int) -> bool:
        return tokens + (self.excess(counted) if counted > self.counted else 0) <= room


_ROOT = SharedPrefix(0, 0)


def deal(
    leaves: Sequence[Subtree], prefixes: Sequence[SharedPrefix], capacity: Capacity, share: float
) -> list[list[int]] | None:
    """The members of each microbatch, or None if no way was found to fit them in.

    `leaves` are in depth-first order, and each has its prefix in common with the one before it. A tree
    stays whole unless it is too large, or its branches cost more than `share`.
    """
    for room in sorted({max(capacity.tokens), min(capacity.tokens)}, reverse=True):
        trees = _trees(leaves, prefixes, capacity, room, share)
        if (found := _longest_first(trees, _ROOT, capacity.tokens, capacity)) is not None:
            return [tree.members for tree in found]
    return None


def _trees(
    leaves: Sequence[Subtree], prefixes: Sequence[SharedPrefix], capacity: Capacity, room: int, share: float
) -> list[Subtree]:
    """Joins the branches of each fork, the deepest first."""
    forks: list[tuple[SharedPrefix, list[Subtree]]] = [(_ROOT, [])]  # from the root to the current leaf
    for leaf, following in zip(leaves, [*prefixes[1:], _ROOT], strict=True):
        below = [leaf]
        while forks[-1][0].tokens > following.tokens:
            prefix, branches = forks.pop()
            below = _joined(branches + below, prefix, capacity, room, share)
        if forks[-1][0].tokens < following.tokens:
            forks.append((following, below))
        else:
            forks[-1][1].extend(below)
    return forks[0][1]


def _joined(
    branches: list[Subtree], prefix: SharedPrefix, capacity: Capacity, room: int, share: float
) -> list[Subtree]:
    """As few trees as will do, each with its own copy of the prefix."""
    whole = merged(branches, prefix)
    by_size = math.ceil((whole.tokens - prefix.tokens) / max(room - prefix.tokens, 1))
    count = max(by_size, math.ceil((whole.cost - prefix.cost) / share - _LEEWAY), 1)
    if count == 1 and capacity.holds(room, whole.tokens, whole.counted):
        return [whole]
    while count < len(branches) and count <= len(capacity.tokens):
        if (found := _longest_first(branches, prefix, [room] * count, capacity)) is not None:
            return [tree for tree in found if tree.members]
        count += 1 + count // 8
    return branches


def merged(branches: Sequence[Subtree], prefix: SharedPrefix = _ROOT) -> Subtree:
    if not branches:
        return Subtree(0, 0, 0, [])
    tokens, cost, counted, members = zip(*branches, strict=True)
    repeats = len(branches) - 1
    flat = [member for own in members for member in own]
    return Subtree(
        sum(tokens) - repeats * prefix.tokens, sum(cost) - repeats * prefix.cost, sum(counted), flat
    )


class _Bin:
    """Holds branches of one prefix. Its tokens and cost are those past the prefix."""

    def __init__(self, prefix: SharedPrefix, room: int, capacity: Capacity) -> None:
        self.prefix, self.room, self.holds = prefix, room - prefix.tokens, capacity.holds
        self.branches: list[Subtree] = []
        self.tokens = self.cost = self.counted = 0

    @property
    def free(self) -> int:
        return self.room - self.tokens

    def takes(self, branch: Subtree) -> bool:
        tokens = self.tokens + branch.tokens - self.prefix.tokens
        return self.holds(self.room, tokens, self.counted + branch.counted)

    def add(self, branch: Subtree) -> None:
        self.branches.append(branch)
        self.tokens += branch.tokens - self.prefix.tokens
        self.cost += branch.cost - self.prefix.cost
        self.counted += branch.counted

    def takes_instead(self, old: Subtree, new: Subtree) -> bool:
        return self.holds(
            self.room, self.tokens + new.tokens - old.tokens, self.counted + new.counted - old.counted
        )

    def exchange(self, old: Subtree, new: Subtree) -> None:
        self.branches[self.branches.index(old)] = new
        self.tokens += new.tokens - old.tokens
        self.cost += new.cost - old.cost
        self.counted += new.counted - old.counted


def _longest_first(
    branches: list[Subtree], prefix: SharedPrefix, rooms: Sequence[int], capacity: Capacity
) -> list[Subtree] | None:
    """Each branch goes to the cheapest bin that has room for it."""
    bins = [_Bin(prefix, room, capacity) for room in rooms]
    cheapest = [(0, i) for i in range(len(bins))]
    full: list[tuple[int, int]] = []  # the bins that were too full, until the branches get short enough
    for branch in sorted(branches, key=itemgetter(0), reverse=True):
        while full and -full[0][0] >= branch.tokens - prefix.tokens:
            i = heapq.heappop(full)[1]
            heapq.heappush(cheapest, (bins[i].cost, i))
        while cheapest and not bins[i := cheapest[0][1]].takes(branch):
            heapq.heappop(cheapest)
            heapq.heappush(full, (-bins[i].free, i))
        if cheapest:
            bins[i].add(branch)
            heapq.heapreplace(cheapest, (bins[i].cost, i))
        elif _squeezed_in(branch, bins):
            full = sorted((-one.free, i) for i, one in enumerate(bins))
        else:
            return None
    return [merged(one.branches, prefix) for one in bins]


def _squeezed_in(branch: Subtree, bins: list[_Bin]) -> bool:
    """Full rows leave gaps that are each too small. Exchanges for shorter branches gather them in one bin."""
    emptiest, *others = sorted(bins, key=lambda one: -one.free)
    for other in others:
        free = other.free
        pairs = [
            (a.tokens - b.tokens, a, b)
            for a in (emptiest.branches[-_SWAPPED:] if free > 0 else ())
            for b in other.branches[-_SWAPPED:]
            if 0 < a.tokens - b.tokens <= free and other.takes_instead(b, a) and emptiest.takes_instead(a, b)
        ]
        if pairs:
            _, longer, shorter = max(pairs, key=itemgetter(0))
            emptiest.exchange(longer, shorter)
            other.exchange(shorter, longer)
        if emptiest.takes(branch):
            emptiest.add(branch)
            return True
    return False
