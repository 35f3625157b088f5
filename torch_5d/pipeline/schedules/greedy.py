"""Turns an order of F and I into rows that waste little time within a memory limit.

Note [Legs and drafts]
    A microbatch travels 2S legs through S stages: leg k < S is the F of stage k, and leg 2S-1-k its I. A
    draft lists each rank's legs, the i-th mention of a leg being microbatch i. It must be able to finish,
    and fit the memory if each W followed its I at once. `fill` follows it, and spends every wait on later
    work that is ready or on a W. Both properties survive that, so it never gets stuck.
"""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Action, Cell, Placement, parts

Draft = list[list[int]]


class Policy(NamedTuple):
    """When a wait is worth filling: if it lasts at least this share of the work that would fill it."""

    weight: float = 0.0  # for a W
    early: float = 0.0  # for an F or I ahead of its turn
    weight_first: bool = False


EAGER, PATIENT = Policy(), Policy(weight=0.6, early=0.8)


class Route:
    """Each leg's rank and time, and the delay before it."""

    def __init__(self, placement: Placement, costs: Costs) -> None:
        self.stages = len(placement)
        cost, owners = costs.by_kind(self.stages), [owner for (owner,) in placement]
        self.ranks = 1 + max(owners)
        self.rank = owners + owners[::-1]
        sends = [a != b for a, b in zip(self.rank, [*self.rank[1:], owners[0]], strict=True)]
        self.time = [x + costs.overhead * s for x, s in zip(cost["F"] + cost["I"][::-1], sends, strict=True)]
        self.hop = [0.0] + [costs.hop * s for s in sends]
        self.weight = cost["W"] + cost["W"][::-1]
        self.legs: Draft = [[] for _ in range(self.ranks)]
        for k, rank in enumerate(self.rank):
            self.legs[rank].append(k)

    def repeated(self, offsets: Sequence[float], microbatches: int) -> Draft:
        """The draft in which microbatch i starts leg k at time i + offsets[k]. Offsets must not fall."""
        return [
            [k for _, k in sorted((i + offsets[k], k) for k in legs for i in range(microbatches))]
            for legs in self.legs
        ]

    def fits(self, offsets: Sequence[float], microbatches: int, limit: int) -> bool:
        # More than `limit` microbatches are never in flight: the first stage holds them all.
        return self.peak(self.repeated(offsets, min(microbatches, limit + 1))) <= limit

    def legs_of(self, rows: Sequence[Sequence[Cell]]) -> Draft:
        """The inverse of `rows`. A B becomes an I and a W, which is never slower."""
        legs: dict[tuple[int, str], tuple[int, ...]] = {}
        for stage, k in enumerate(reversed(range(self.stages, 2 * self.stages))):
            legs |= {(stage, "F"): (stage,), (stage, "I"): (k,), (stage, "W"): (~k,), (stage, "B"): (k, ~k)}
        return [[k for cell in row for action in parts(cell) for k in legs[action[:2]]] for row in rows]

    def levels(self, legs: list[int]) -> list[int]:
        """The activations held after each leg of a draft's row, if no W waits."""
        stages = self.stages
        return list(accumulate([1 if k < stages else -1 for k in legs]))

    def peak(self, draft: Draft) -> int:
        return max(max(self.levels(legs)) for legs in draft)

    def ends(self, filled: Draft) -> list[float]:
        """When each rank ends, if it keeps to its row."""
        arrivals: list[deque[float]] = [deque() for _ in self.hop]
        rows, free, runnable = [deque(legs) for legs in filled], [0.0] * self.ranks, set(range(self.ranks))
        while runnable:
            row = rows[rank := runnable.pop()]
            while row and (row[0] <= 0 or arrivals[row[0]]):
                if (k := row.popleft()) < 0:
                    free[rank] += self.weight[~k]
                    continue
                free[rank] = max(free[rank], arrivals[k].popleft() if k else 0.0) + self.time[k]
                arrivals[k + 1].append(free[rank] + self.hop[k + 1])
                runnable.add(self.rank[(k + 1) % len(self.rank)])
        return free

    def rows(self, filled: Draft) -> list[list[Action]]:
        """The result of `fill` as actions."""
        counts = dict.fromkeys(range(-2 * self.stages, 2 * self.stages), 0)

        def action(k: int) -> Action:
            counts[k] += 1
            leg = max(k, ~k)
            kind = "W" if k < 0 else "F" if k < self.stages else "I"
            return Action(min(leg, 2 * self.stages - 1 - leg), kind, counts[k] - 1)

        return [[action(k) for k in legs] for legs in filled]


def fill(route: Route, draft: Draft, limit: int, policy: Policy) -> tuple[list[float], Draft]:
    """When each rank ends, and its legs with the W of leg k as ~k. `limit` counts a stage's activations."""
    microbatches = draft[route.rank[0]].count(0)
    arrivals: list[deque[float]] = [deque([0.0] * microbatches)] + [deque() for _ in route.rank]
    ranks = [_Rank(route, legs, limit, policy, arrivals) for legs in draft]
    events = [(0.0, index) for index in range(route.ranks)]
    while events:
        now, index = heapq.heappop(events)
        rank = ranks[index]
        if now != rank.wakes:
            continue
        leg = rank.pick(now)
        if leg is None:
            rank.wakes = min(
                (q[0] for k in route.legs[index] if (q := arrivals[k]) and q[0] > now), default=math.inf
            )
        else:
            rank.row.append(leg)
            rank.free = rank.wakes = now + (route.time[leg] if leg >= 0 else route.weight[~leg])
        if rank.wakes < math.inf:
            heapq.heappush(events, (rank.wakes, index))
        if leg is not None and 0 <= leg < len(route.rank) - 1:
            arrivals[leg + 1].append(arrival := rank.free + route.hop[leg + 1])
            taker = ranks[route.rank[leg + 1]]
            if taker.free <= arrival < taker.wakes:
                taker.wakes = arrival
                heapq.heappush(events, (arrival, route.rank[leg + 1]))
    assert all(rank.held == 0 and not rank.turns[rank.legs[0]] for rank in ranks)
    return [rank.free for rank in ranks], [rank.row for rank in ranks]


class _Rank:
    def __init__(
        self, route: Route, legs: list[int], limit: int, policy: Policy, arrivals: list[deque[float]]
    ):
        self.route, self.limit, self.policy, self.arrivals = route, limit, policy, arrivals
        self.legs, self.levels = legs, route.levels(legs)
        self.turns: dict[int, deque[int]] = {k: deque() for k in sorted(set(legs))}  # places in `legs`
        for place, k in enumerate(legs):
            self.turns[k].append(place)
        self.taken = [False] * (len(legs) + 1)
        self.place = self.held = 0
        self.weights: deque[int] = deque()
        self.row: list[int] = []
        self.free = self.wakes = 0.0

    def pick(self, now: float) -> int | None:
        if self.place == len(self.legs):
            return self.weight() if self.weights else None
        leg = self.legs[self.place]
        if leg < self.route.stages and self.held == self.limit:
            return self.weight()
        wait = queue[0] - now if (queue := self.arrivals[leg]) else math.inf
        if wait <= 0:
            return self.take(leg)
        weight_fits = self.weights and wait >= self.policy.weight * self.route.weight[self.weights[0]]
        if not (weight_fits and self.policy.weight_first) and (early := self.early(now, wait)) is not None:
            return self.take(early)
        return self.weight() if weight_fits else None

    def early(self, now: float, wait: float) -> int | None:
        """The first later leg that is ready, and leaves room for every F that it passes."""
        ready = [(turns[0], k) for k, turns in self.turns.items() if (q := self.arrivals[k]) and q[0] <= now]
        for place, k in sorted(ready):
            if wait < self.policy.early * self.route.time[k]:
                continue
            passed, forward = self.levels[self.place : place], k < self.route.stages
            if not forward or max(self.held, *passed) < self.limit:
                change = 1 if forward else -1
                self.levels[self.place : place] = [level + change for level in passed]
                return k
        return None

    def take(self, leg: int) -> int:
        self.arrivals[leg].popleft()
        self.taken[self.turns[leg].popleft()] = True
        while self.taken[self.place]:
            self.place += 1
        if leg < self.route.stages:
            self.held += 1
        else:
            self.weights.append(leg)
        return leg

    def weight(self) -> int:
        self.held -= 1
        return ~self.weights.popleft()
