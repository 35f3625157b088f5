"""The schedules by name: where their stages go, and their tables."""

from collections.abc import Sequence
from functools import lru_cache

from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline import simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import auto, dualpipe, straight, v_shaped
from torch_5d.pipeline.table import Cell, Placement, Table, check_counts

_ONE_CHUNK = {
    "gpipe": straight.gpipe,
    "1f1b": straight.one_f_one_b,
    "zb-h1": straight.zb_h1,
    "zb-h2": straight.zb_h2,
}

NAMES = (
    "gpipe",
    "1f1b",
    "interleaved",
    "zb-h1",
    "zb-h2",
    "zb-v",
    "v-half",
    "v-min",
    "dualpipe",
    "dualpipe-v",
    "auto",
)


def layout(name: str, ranks: int, chunks: int | None = None) -> Placement:
    """For each stage the ranks that hold it, its owner first. `chunks=None` is the schedule's own count."""
    if name not in NAMES:
        raise PlanError(f"There is no schedule {name!r}. {suggest(str(name), NAMES)}")
    natural = 1 if name in _ONE_CHUNK else 2
    chunks = natural if chunks is None else chunks
    check_counts(ranks=ranks, chunks=chunks)
    if chunks != natural and name not in ("interleaved", "auto"):
        raise PlanError(
            f"{name} holds {natural} stage{'s' * (natural > 1)} a rank, not chunks={chunks}. "
            f"Use chunks={natural}, or the schedule interleaved or auto."
        )
    if name == "dualpipe":
        if ranks % 2:
            fewer = f"{ranks - 1} or " * (ranks > 1)
            raise PlanError(
                f"dualpipe needs an even number of pipeline ranks, not {ranks}. "
                f"Use {fewer}{ranks + 1}, or the schedule dualpipe-v."
            )
        return tuple((stage, ranks - 1 - stage) for stage in range(ranks))
    return (straight.looped if name == "interleaved" else v_shaped.folded)(ranks, chunks)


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
    if depth is not None and name != "interleaved":
        raise PlanError(f"depth={depth} is a setting of the schedule interleaved, not of {name}.")
    if depth is not None and depth < min(ranks, microbatches):
        raise PlanError(f"depth={depth} cannot fill {ranks} ranks. Use depth={ranks} or more.")
    if name == "auto":
        return auto.search(placement, microbatches, costs, memory)
    table = Table(
        rows_of(name, ranks, microbatches, len(placement) // ranks, depth or ranks, costs), placement, costs
    )
    simulator.check_memory(table, memory)
    return table


def rows_of(name: str, p: int, m: int, v: int, depth: int, costs: Costs) -> Sequence[Sequence[Cell]]:
    match name:
        case "interleaved":
            return [straight.interleaved(rank, p, m, v, depth) for rank in range(p)]
        case "dualpipe":
            return [dualpipe.dualpipe(rank, p, m) for rank in range(p)]
        case "dualpipe-v":
            return [dualpipe.dualpipe_v(rank, p, m) for rank in range(p)]
        case "zb-v":
            rows = v_shaped.zb_v(p, m)
        case "v-half":
            rows = v_shaped.v_half(p, m, costs)
        case "v-min":
            rows = v_shaped.v_min(p, m, costs)
        case _:
            rows = [_ONE_CHUNK[name](rank, p, m) for rank in range(p)]
    return straight.fused(rows)
