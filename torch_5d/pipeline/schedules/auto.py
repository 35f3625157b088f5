"""The search for the table that idles least, for given costs and memory.

It starts from the known schedules, so it is never worse than one that fits, and from drafts in which every
microbatch takes the same course. Its effort is counted in actions and not in seconds, and its dice are
seeded, so every rank finds the same table.
"""

import math
import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count
from typing import NamedTuple

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import dualpipe, straight, v_shaped
from torch_5d.pipeline.schedules.greedy import EAGER, PATIENT, Draft, Policy, Route, fill
from torch_5d.pipeline.table import MAX_FORWARDS, Cell, Placement, Table, check_counts

EFFORT = 450_000  # actions that a search places
MAX_TRIALS = 300
MAX_CHUNKS = 4  # where the count is free
CHUNK_GAIN = 0.01  # of the step, that a chunk past the second must save to be worth its messages
_POLICIES = (PATIENT, EAGER, Policy(0.6, 0.0), Policy(0.0, 0.8), Policy(0.3, 0.3, weight_first=True))


@lru_cache(maxsize=32)
def search(placement: Placement, microbatches: int, costs: Costs, memory: float | None = None) -> Table:
    """The best order found for stages that are already placed.

    Args:
        costs: Each stage's.
        memory: The most activations on a rank, in units of 1/ranks of the model. By default 1F1B's.
    """
    one = _Search(placement, microbatches, costs, memory)
    one.run(EFFORT)
    one.compare_with_known()
    return one.table()


@lru_cache(maxsize=32)
def choose(
    ranks: int, microbatches: int, costs: Costs, memory: float | None = None, chunks: int | None = None
) -> Table:
    """As `search`, but it also picks the placement, and the number of chunks unless given.

    Here `costs` are one number each, for a rank's whole share of the model. The table's `placement` and
    `costs` are those of the stages that it chose.
    """
    check_counts(ranks=ranks, microbatches=microbatches, chunks=1 if chunks is None else chunks)
    # Many chunks pay only while there are few microbatches, and are slow to search when there are many.
    most = min(
        max(EFFORT // (60 * ranks * microbatches), 2), MAX_CHUNKS, MAX_FORWARDS // (ranks * microbatches)
    )
    counts = [chunks] if chunks else range(1, most + 1)
    placements = dict.fromkeys(way(ranks, v) for v in counts for way in (v_shaped.folded, straight.looped))
    searches = [_Search(each, microbatches, costs.scaled(ranks / len(each)), memory) for each in placements]

    def score(one: _Search) -> tuple[float, int]:
        v = len(one.placement) // ranks
        return round(one.best.time / searches[0].floor * (1 + CHUNK_GAIN * max(v - 2, 0)), 9), v

    for one in searches:
        if not any(other.perfect and other.floor <= one.floor for other in searches):
            one.run(EFFORT // (3 * len(searches)))
            one.compare_with_known()
    min(searches, key=score).run(2 * EFFORT // 3)
    return min(searches, key=score).table()


class _Trial(NamedTuple):
    time: float
    total: float  # of all ranks' ends, which breaks ties
    filled: Draft


class _Search:
    def __init__(self, placement: Placement, microbatches: int, costs: Costs, memory: float | None) -> None:
        check_counts(stages=len(placement), microbatches=microbatches)
        if any(len(ranks) != 1 for ranks in placement):
            raise PlanError("auto orders stages that are on one rank each. For two copies, use dualpipe.")
        self.placement, self.microbatches, self.costs = placement, microbatches, costs
        self.route = Route(placement, costs)
        self.limit = _limit(self.route, microbatches, memory)
        self.floor = _floor(self.route, microbatches) or 1.0
        self.best = _Trial(math.inf, math.inf, [])
        self.trials = self._trials()

    @property
    def perfect(self) -> bool:
        return self.best.time <= self.floor * (1 + 1e-9)

    def run(self, effort: int) -> None:
        actions = 3 * self.route.stages * self.microbatches
        for _ in range(max(min(effort // actions, MAX_TRIALS * effort // EFFORT), 1)):
            if not self.perfect:
                next(self.trials)

    def compare_with_known(self) -> None:
        """Tries each known schedule that fits as it is, and the best of them with its waits filled."""
        route, fitting = self.route, []
        for rows in () if self.perfect else _known(self.placement, self.microbatches, self.costs, self.limit):
            filled = route.legs_of(rows)
            if all(
                max(accumulate((k < route.stages) - 2 * (k < 0) for k in row)) <= self.limit for row in filled
            ):
                fitting.append(self._keep(route.ends(filled), filled))
        if fitting and not self.perfect:
            draft = [[k for k in row if k >= 0] for row in min(fitting).filled]
            self._keep(*fill(route, draft, self.limit, PATIENT))

    def table(self) -> Table:
        return Table(straight.fused(self.route.rows(self.best.filled)), self.placement, self.costs)

    def _keep(self, ends: list[float], filled: Draft) -> _Trial:
        trial = _Trial(max(ends), sum(ends), filled)
        self.best = trial if trial[:2] < self.best[:2] else self.best
        return trial

    def _trials(self) -> Iterator[None]:
        """Climbs from the plain course of a microbatch, changing its pace over some legs, or the policy."""
        route, dice = self.route, random.Random(0)
        interval = max(sum(route.time[k] + route.weight[k] / 2 for k in legs) for legs in route.legs) or 1.0
        gaps = [max((a + b) / interval, 0.01) for a, b in zip(route.time, route.hop[1:], strict=True)]
        best = ((math.inf, math.inf), gaps := self._stretched(gaps), PATIENT)
        for turn in count():
            _, gaps, policy = best
            if turn < len(_POLICIES):
                policy = _POLICIES[turn]
            elif dice.random() < 0.3:
                policy = Policy(dice.random(), dice.choice((0.0, dice.random())), dice.random() < 0.3)
            else:
                gaps = self._varied(gaps, dice)
            draft = route.repeated(list(accumulate(gaps, initial=0.0)), self.microbatches)
            score = self._keep(*fill(route, draft, self.limit, policy))[:2]
            best = (score, gaps, policy) if score <= best[0] else best
            yield

    def _varied(self, gaps: list[float], dice: random.Random) -> list[float]:
        ranks, factor = self.route.ranks, math.exp(dice.gauss(0.0, 0.5))
        start = dice.randrange(len(gaps))
        stop = start + 1 + dice.randrange(len(gaps))
        if dice.random() < 0.5:  # whole crossings of the pipeline
            start, stop = start - start % ranks, stop + -stop % ranks
        return self._stretched(
            [g * factor if start <= k < stop else g for k, g in enumerate(gaps)], dice.random() < 0.3
        )

    def _stretched(self, gaps: list[float], shrink_only: bool = False) -> list[float]:
        """The gaps between a microbatch's legs, as long as the memory allows: slack absorbs delays."""

        def fits(factor: float) -> bool:
            offsets = list(accumulate((gap * factor for gap in gaps), initial=0.0))
            return self.route.fits(offsets, self.microbatches, self.limit)

        # Alone in the pipeline, a microbatch always fits. Past 3 intervals for each rank, nothing is gained.
        low = 0.5 / sum(gaps)
        high = max(1.0 if shrink_only else 6 * self.route.ranks * low, low)
        if not fits(high):
            for _ in range(8):
                middle = math.sqrt(low * high)
                low, high = (middle, high) if fits(middle) else (low, middle)
            high = low
        return [gap * high for gap in gaps]


def _limit(route: Route, microbatches: int, memory: float | None) -> int:
    """The memory limit in activations of one stage."""
    chunks, share = max(map(len, route.legs)) // 2, route.stages / route.ranks
    memory = max(route.ranks, chunks / share) if memory is None else memory
    if not memory * share + 1e-9 >= chunks:
        raise PlanError(
            f"memory={memory:g} does not hold one microbatch. Use memory={chunks / share:g} or more."
        )
    return int(min(memory * share + 1e-9, chunks * microbatches))


def _floor(route: Route, microbatches: int) -> float:
    """No step is shorter than a rank's wait for its first input plus its work."""
    starts = list(accumulate((a + b for a, b in zip(route.time, route.hop[1:], strict=True)), initial=0.0))
    return max(
        starts[legs[0]] + microbatches * sum(route.time[k] + route.weight[k] / 2 for k in legs)
        for legs in route.legs
    )


def _known(placement: Placement, m: int, costs: Costs, limit: int) -> Iterator[Sequence[Sequence[Cell]]]:
    """The named schedules with this placement, less some that are sure to hold more than `limit`."""
    p = 1 + max(placement)[0]
    v = len(placement) // p
    if placement == straight.looped(p, 1):
        for row in (straight.one_f_one_b, straight.zb_h1, straight.zb_h2):
            yield [row(rank, p, m) for rank in range(p)]
    if placement == straight.looped(p, v) and limit >= (v - 1) * min(p, m):
        for depth, split in [(p, False), (p, True)] + [(m, False)] * (limit >= (v - 1) * m):
            yield [straight.interleaved(rank, p, m, v, depth, split) for rank in range(p)]
    if placement == v_shaped.folded(p, 2):
        yield v_shaped.v_min(p, m, costs)
    if placement == v_shaped.folded(p, 2) and limit >= min(p - 1, m):
        yield v_shaped.v_half(p, m, costs)
    if placement == v_shaped.folded(p, 2) and limit >= min(2 * p - 1, m):
        yield v_shaped.zb_v(p, m)
        yield [dualpipe.dualpipe_v(rank, p, m) for rank in range(p)]
