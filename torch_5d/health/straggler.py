"""Names a slow rank.

All ranks of a job take equally long for a step, since they wait for each other. The slow one is that which
waits least. Each rank's busy time, from one call to the next, rides on messages that a call sends anyway.
"""

import time
import warnings
from collections import deque
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

from torch_5d.core.comm.waits import Waits

_LOST = 0.1  # seconds a call, below which nobody cares and noise rules
_WITHIN, _BETWEEN = 1.5, 2.0  # times the usual, within a stage and between stages, whose costs are estimates
_STRIKES, _CALLS = 3, 6


class StageTimes(NamedTuple):
    """Busy seconds of the ranks of one pipeline rank."""

    usual: float
    most: float
    rank: float  # that took the most

    @classmethod
    def of(cls, seconds: Sequence[float], ranks: Sequence[int]) -> "StageTimes":
        return cls(median_low(seconds), *max(zip(seconds, ranks, strict=True)))


def slowest(stages: Sequence[StageTimes], costs: Sequence[float]) -> tuple[int, float, float] | None:
    """The rank that loses most time, its seconds, and those of its like. `costs` are each stage's work."""
    found = []
    for index, (usual, most, rank) in enumerate(stages):
        bars = [(usual, _WITHIN)]
        if others := [i for i in range(len(stages)) if i != index]:
            scaled = median_low(stages[i].usual / costs[i] for i in others) * costs[index]
            bars.append((max(scaled, median_low(stages[i].usual for i in others)), _BETWEEN))
        found += [(int(rank), most, bar) for bar, times in bars if most > max(times * bar, bar + _LOST)]
    return max(found, key=lambda one: one[1] - one[2], default=None)


class StragglerDetector:
    def __init__(self, waits: Waits, costs: Sequence[float]) -> None:
        self.waits, self.costs = waits, costs
        self._last: float | None = None
        self._excess = 1.0
        self._slow: deque[int | None] = deque(maxlen=_CALLS)
        self._named: set[int] = set()

    def busy(self) -> float:
        """This rank's seconds since the last time, without its waits. The user's code counts."""
        now = -self.waits.seconds() + time.perf_counter()
        last, self._last = self._last, now
        return 0.0 if last is None else max(now - last, 0.0) / self._excess

    def expect(self, work: Sequence[float], own: int) -> None:
        """Repacked rows of one shape differ in their work. A rank that has more than usual is not slow."""
        self._excess = max(work[own] / usual, 1.0) if (usual := median_low(work)) else 1.0

    def judge(self, stages: Sequence[StageTimes]) -> int | None:
        """The rank that keeps being slow, the same on all ranks. It warns once of each."""
        slow = slowest(stages, self.costs)
        self._slow.append(slow[0] if slow else None)
        if slow is None or self._slow.count(slow[0]) < _STRIKES:
            return None
        rank, seconds, usual = slow
        if rank not in self._named:
            self._named.add(rank)
            warnings.warn(
                f"Rank {rank} is slow, and the others wait for it: it works for {seconds:.2f} s a call, "
                f"where {usual:.2f} s is usual. Look at its device, its data loader and its batches' size.",
                stacklevel=5,
            )
        return rank
