"""All that the package knows of one schedule. Every default is safe for a schedule that says no more."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import v_shaped
from torch_5d.pipeline.table import Cell, Placement

Rows = Sequence[Sequence[Cell]]  # each rank's, in the order that it runs them


class ScheduleSizes(NamedTuple):
    """What rows are made for: p ranks, m microbatches, v stages a rank, and rounds of `depth`."""

    p: int
    m: int
    v: int
    depth: int
    costs: Costs


class PassTimes(NamedTuple):
    """A rank's seconds for a microbatch's F, I and W, its v stages, and the microbatches for each rank."""

    f: float
    i: float
    w: float
    v: int
    rounds: float

    @property
    def whole(self) -> float:
        return self.f + self.i + self.w


@dataclass(frozen=True, kw_only=True)
class ScheduleEntry:
    """A schedule's table, and the traits that the planner, the dry run and recipes ask about.

    Args:
        rows: Each rank's actions. With None, `auto` searches for them.
        placement: From the ranks and the chunks, the ranks that hold each stage, its owner first.
        chunks: The stages on a rank (virtual stages).
        any_chunks: Whether the user may choose another number.
        takes_depth: Whether the user may choose the microbatches in a round.
        titan_names: What torchtitan calls it, if that is more than a change of case.
        periodic: Whether it repeats itself every round. If so, a few rounds stand for a long step, and the
            planner tries it unasked.
        whole_backward: Whether I and W are always one action, B.
        paired: Whether a forward and a backward pass hide each other's all-to-alls.
        ordered_by_cost: Whether its rows depend on the stages' costs.
        assumes_equal_passes: Whether its order is made for F = I = W, with no slack for a longer one.
        in_flight: From p and v, the most microbatches that a rank holds, and that wait for their W, each of
            1/p of the model. It must err low: the planner drops layouts by it.
        bubble: The idle time for each rank past the first. It must err low too.
    """

    rows: Callable[[ScheduleSizes], Rows] | None
    placement: Callable[[int, int], Placement] = v_shaped.folded
    chunks: int = 1
    any_chunks: bool = False
    takes_depth: bool = False
    titan_names: tuple[str, ...] = ()
    periodic: bool = False
    whole_backward: bool = False
    paired: bool = False
    ordered_by_cost: bool = False
    assumes_equal_passes: bool = False
    in_flight: Callable[[int, int], tuple[float, float]] = lambda p, v: (1 / v, 0)
    bubble: Callable[[PassTimes], float] = lambda t: 0.0

    @cached_property
    def mirrored(self) -> bool:
        """Whether every stage has a second copy."""
        return len(self.placement(2, self.chunks)[0]) > 1

    def joins_ends(self, ranks: int, chunks: int) -> bool:
        """Whether the first and the last stage are on the same ranks."""
        return _joins_ends(self.placement, ranks, chunks)


@lru_cache(maxsize=1024)
def _joins_ends(placement: Callable[[int, int], Placement], ranks: int, chunks: int) -> bool:
    stages = placement(ranks, chunks)
    return set(stages[0]) == set(stages[-1])
