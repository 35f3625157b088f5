"""Evenly loaded experts: each token takes its groups, and then its experts within them, at random."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cache


@dataclass(frozen=True)
class EvenLoad:
    experts: int
    top_k: int
    groups: int = 1  # of neighbouring experts
    reach: int = 1  # how many of them a token may use


@cache
def share_reaching(load: EvenLoad, span: range) -> float:
    """The share of the tokens that take at least one of these experts."""
    size = load.experts // load.groups
    ways = Counter({(0, 0): 1})  # to pick so many groups, which hold so many of the span's experts
    for start in range(0, load.experts, size):
        held = len(range(max(start, span.start), min(start + size, span.stop)))
        ways += Counter({(picked + 1, n + held): w for (picked, n), w in ways.items() if picked < load.reach})
    pool = load.reach * size
    missing = sum(
        w * math.comb(pool - n, load.top_k) for (picked, n), w in ways.items() if picked == load.reach
    )
    return 1 - missing / (math.comb(load.groups, load.reach) * math.comb(pool, load.top_k))
