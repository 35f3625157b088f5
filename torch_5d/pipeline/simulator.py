"""When each action of a table would run, and what the table idles and holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Action, Pair, Table, parts


@dataclass(frozen=True)
class Timeline:
    """One step of a table, all ranks starting at time 0."""

    table: Table
    spans: dict[Action, tuple[float, float]]  # start and end
    ends: tuple[float, ...]  # when each rank is done
    work: float  # the busiest rank's F, I and W

    @property
    def time(self) -> float:
        return max(self.ends)

    @property
    def bubble(self) -> float:
        """How long the busiest rank does not compute."""
        return max(self.time - self.work, 0.0)

    @property
    def idle(self) -> float:
        """The bubble as a share of the step."""
        return self.bubble / self.time if self.time else 0.0


def simulate(
    table: Table, costs: Costs | None = None, *, joint: bool = False, starts: Sequence[float] = ()
) -> Timeline:
    """Runs every action as soon as its rank is free and its input has arrived.

    Args:
        costs: By default the table's own.
        joint: A pair starts only once both its inputs are there, as it must if its parts take turns.
        starts: When each rank becomes free.
    """
    costs = costs or table.costs
    cost, source, rank_of = costs.by_kind(table.stages), table.source, table.rank_of
    senders = set(remote_sources(table)) if costs.overhead else ()
    spans: dict[Action, tuple[float, float]] = {}
    free = list(starts) or [0.0] * table.ranks
    work = [0.0] * table.ranks

    def arrival(action: Action, rank: int) -> float:
        maker = source.get(action)
        return spans[maker][1] + costs.hop if maker and rank_of[maker] != rank else 0.0

    for rank, cell in table.order:
        if joint and isinstance(cell, Pair):
            free[rank] = max(free[rank], arrival(cell.backward, rank))
        for action in parts(cell):
            start, duration = max(free[rank], arrival(action, rank)), cost[action.kind][action.stage]
            work[rank] += duration
            free[rank] = start + duration + (costs.overhead if action in senders else 0.0)
            spans[action] = (start, free[rank])
    return Timeline(table, spans, tuple(free), max(work))


def period(table: Table, costs: Costs | None = None) -> float:
    """The time a step in steady state, where each rank starts a step as soon as it ends the one before."""
    timeline = simulate(table, costs)
    times = [timeline.time]
    for _ in range(6):
        before, timeline = timeline, simulate(table, costs, starts=timeline.ends)
        gains = [b - a for a, b in zip(before.ends, timeline.ends, strict=True)]
        if max(gains) - min(gains) <= 1e-9 * max(gains):
            return max(gains)
        times.append(timeline.time)
    return max((times[-1] - times[-5]) / 4, timeline.work)


def remote_sources(table: Table) -> dict[Action, Action]:
    """The messages of a step: each action whose result leaves its rank, and the action that takes it."""
    rank_of = table.rank_of
    return {maker: taker for taker, maker in table.source.items() if rank_of[maker] != rank_of[taker]}


def peaks(table: Table) -> list[int]:
    """The most activations that each rank holds, each being one stage's."""
    change = {"F": int(table.trains), "I": 0, "B": -1, "W": -1}
    return [
        max(accumulate((change[a.kind] for a in table.actions(r)), initial=0)) for r in range(table.ranks)
    ]


def memory(table: Table) -> float:
    """The highest peak, in activations of 1/ranks of the model. 1F1B holds as many as it has ranks."""
    return max(peaks(table)) * table.ranks / table.stages


def check_memory(table: Table, limit: float | None) -> None:
    if limit is not None and not memory(table) <= limit:
        raise PlanError(
            f"The schedule holds {memory(table):g} activations, more than memory={limit:g}. "
            "Raise the limit, or use the schedule auto."
        )
