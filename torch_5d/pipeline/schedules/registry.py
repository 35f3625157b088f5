"""The schedules by name. To add one, add an entry to `SCHEDULES`: every other folder reads it from there."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline import simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import auto, dualpipe, straight, v_shaped
from torch_5d.pipeline.schedules.entry import PassTimes, Rows, ScheduleEntry, ScheduleSizes
from torch_5d.pipeline.table import Action, Placement, Table, check_counts


def _by_rank(row: Callable[[int, int, int], Sequence[Action]]) -> Callable[[ScheduleSizes], Rows]:
    """The rows, from a function of the rank, p and m."""
    return lambda s: straight.fused([row(rank, s.p, s.m) for rank in range(s.p)])


def _least_bubble(t: PassTimes) -> float:
    return max(t.f, (t.f + t.i) / 2 - t.w) / t.v


SCHEDULES = {
    "gpipe": ScheduleEntry(
        rows=_by_rank(straight.gpipe),
        whole_backward=True,
        in_flight=lambda p, v: (p, 0),
        bubble=lambda t: t.whole,
    ),
    "1f1b": ScheduleEntry(
        rows=_by_rank(straight.one_f_one_b),
        periodic=True,
        whole_backward=True,
        in_flight=lambda p, v: (p, 0),
        bubble=lambda t: t.whole,
    ),
    "interleaved": ScheduleEntry(
        rows=lambda s: [straight.interleaved(rank, s.p, s.m, s.v, s.depth) for rank in range(s.p)],
        placement=straight.looped,
        chunks=2,
        any_chunks=True,
        takes_depth=True,
        titan_names=("Interleaved1F1B", "LoopedBFS"),
        periodic=True,
        whole_backward=True,
        in_flight=lambda p, v: (p + (p - 1) / v, 0),
        bubble=lambda t: t.whole / t.v,
    ),
    "zb-h1": ScheduleEntry(
        rows=_by_rank(straight.zb_h1),
        periodic=True,
        in_flight=lambda p, v: (p, p - 1),
        bubble=lambda t: max(t.f + t.i - t.w, t.f),
    ),
    "zb-h2": ScheduleEntry(
        rows=_by_rank(straight.zb_h2),
        periodic=True,
        in_flight=lambda p, v: (2 * p - 1, 2 * p - 2),
        bubble=lambda t: max(t.f + t.i - 2 * t.w, t.f),
    ),
    "zb-v": ScheduleEntry(
        rows=lambda s: straight.fused(v_shaped.zb_v(s.p, s.m)),
        chunks=2,
        titan_names=("ZBVZeroBubble",),
        periodic=True,
        in_flight=lambda p, v: (p, p - 1),
        bubble=_least_bubble,
    ),
    "v-half": ScheduleEntry(
        rows=lambda s: straight.fused(v_shaped.v_half(s.p, s.m, s.costs)),
        chunks=2,
        periodic=True,
        ordered_by_cost=True,
        assumes_equal_passes=True,
        in_flight=lambda p, v: (p / 2, 0.5),
        bubble=lambda t: max(t.whole / 2 - t.w / 2, t.f / 2),
    ),
    "v-min": ScheduleEntry(
        rows=lambda s: straight.fused(v_shaped.v_min(s.p, s.m, s.costs)),
        chunks=2,
        periodic=True,
        ordered_by_cost=True,
        assumes_equal_passes=True,
        in_flight=lambda p, v: (max(p / 3, 1), 0),
        bubble=lambda t: t.whole / 2,
    ),
    "dualpipe": ScheduleEntry(
        rows=lambda s: [dualpipe.dualpipe(rank, s.p, s.m) for rank in range(s.p)],
        placement=lambda p, v: tuple((stage, p - 1 - stage) for stage in range(p)),
        chunks=2,
        periodic=True,
        paired=True,
        in_flight=lambda p, v: (p, p / 2 - 1),
        bubble=_least_bubble,
    ),
    "dualpipe-v": ScheduleEntry(
        rows=lambda s: [dualpipe.dualpipe_v(rank, s.p, s.m) for rank in range(s.p)],
        chunks=2,
        titan_names=("DualPipeV",),
        periodic=True,
        paired=True,
        in_flight=lambda p, v: (p, p / 2),
        bubble=lambda t: t.f / 2 if t.rounds >= 2 else (t.f + t.i) / 2,
    ),
    "auto": ScheduleEntry(
        rows=None,
        chunks=2,
        any_chunks=True,
        titan_names=("InterleavedZeroBubble",),
        ordered_by_cost=True,
        bubble=_least_bubble,
    ),
}
NAMES = tuple(SCHEDULES)
_UNNAMED = ScheduleEntry(rows=None)


def entry(name: str) -> ScheduleEntry:
    """A table's file, or a schedule that is yet to be chosen, has the default traits."""
    return SCHEDULES.get(name, _UNNAMED)


def layout(name: str, ranks: int, chunks: int | None = None) -> Placement:
    """For each stage the ranks that hold it, its owner first. `chunks=None` is the schedule's own count."""
    if name not in NAMES:
        raise PlanError(f"There is no schedule {name!r}. {suggest(str(name), NAMES)}")
    schedule = SCHEDULES[name]
    natural = schedule.chunks
    chunks = natural if chunks is None else chunks
    check_counts(ranks=ranks, chunks=chunks)
    if chunks != natural and not schedule.any_chunks:
        free = " or ".join(other for other in NAMES if SCHEDULES[other].any_chunks)
        raise PlanError(
            f"{name} holds {natural} stage{'s' * (natural > 1)} a rank, not chunks={chunks}. "
            f"Use chunks={natural}, or the schedule {free}."
        )
    if schedule.mirrored and ranks % 2:
        fewer = f"{ranks - 1} or " * (ranks > 1)
        raise PlanError(
            f"{name} needs an even number of pipeline ranks, not {ranks}. "
            f"Use {fewer}{ranks + 1}, or the schedule dualpipe-v."
        )
    return schedule.placement(ranks, chunks)


@lru_cache(maxsize=32)
def build(
    name: str,
    ranks: int,
    microbatches: int,
    chunks: int | None = None,
    *,
    costs: Costs | None = None,
    memory: float | None = None,
    depth: int | None = None,
) -> Table:
    """The table of a schedule, for any number of microbatches. Equal arguments give equal tables.

    Args:
        costs: Each stage's costs. `auto`, `v-half` and `v-min` order their actions by them, and
            all schedules their messages.
        memory: The most activations that a rank may hold, in units of 1/ranks of the model. `auto`
            uses what it is given, by default as much as 1F1B. Another schedule that needs more is refused.
        depth: For `interleaved`, the microbatches in a round: from `ranks` (depth-first, the default) to
            `microbatches` (breadth-first).
    """
    placement = layout(name, ranks, chunks)
    check_counts(stages=len(placement), microbatches=microbatches)
    costs = costs or Costs()
    schedule = SCHEDULES[name]
    if depth is not None and not schedule.takes_depth:
        takers = " or ".join(other for other in NAMES if SCHEDULES[other].takes_depth)
        raise PlanError(f"depth={depth} is a setting of the schedule {takers}, not of {name}.")
    if depth is not None and depth < min(ranks, microbatches):
        raise PlanError(f"depth={depth} cannot fill {ranks} ranks. Use depth={ranks} or more.")
    if schedule.rows is None:
        return auto.search(placement, microbatches, costs, memory)
    sizes = ScheduleSizes(ranks, microbatches, len(placement) // ranks, depth or ranks, costs)
    table = Table(schedule.rows(sizes), placement, costs)
    simulator.check_memory(table, memory)
    return table
