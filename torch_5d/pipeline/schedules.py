"""The schedules by name: where their stages go, and their tables."""

from collections.abc import Sequence
from functools import lru_cache

from torch_5d.core.errors import PlanError, suggest
from torch_5d.pipeline import dual, simulator, straight
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Cell, Placement, Table, check_size

_ONE_CHUNK = {
    "gpipe": straight.gpipe,
    "1f1b": straight.one_f_one_b,
    "zb-h1": straight.zb_h1,
    "zb-h2": straight.zb_h2,
}
_TWO_CHUNKS = {"dualpipe": dual.dualpipe, "dualpipe-v": dual.dualpipe_v}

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
    _check_counts(ranks=ranks, chunks=chunks)
    if chunks != natural and name not in ("interleaved", "auto"):
        raise PlanError(
            f"{name} holds {natural} stage{'s' * (natural > 1)} a rank, not chunks={chunks}. "
            f"Use chunks={natural}, or the schedule interleaved or auto."
        )
    check_size(ranks * chunks, 1)
    if name == "dualpipe":
        if ranks % 2:
            fewer = f"{ranks - 1} or " * (ranks > 1)
            raise PlanError(
                f"dualpipe needs an even number of pipeline ranks, not {ranks}. "
                f"Use {fewer}{ranks + 1}, or the schedule dualpipe-v."
            )
        return tuple((stage, ranks - 1 - stage) for stage in range(ranks))
    return looped(ranks, chunks) if name == "interleaved" else folded(ranks, chunks)


def looped(ranks: int, chunks: int) -> Placement:
    """Ranks 0 1 2 0 1 2 ..."""
    return tuple((rank,) for _ in range(chunks) for rank in range(ranks))


def folded(ranks: int, chunks: int) -> Placement:
    """Ranks 0 1 2 2 1 0 ...: a V, whose turns need no message."""
    return tuple(
        (ranks - 1 - rank if chunk % 2 else rank,) for chunk in range(chunks) for rank in range(ranks)
    )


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
        costs: Each stage's costs. `auto` orders its actions by them; the others only their messages.
        memory: The most activations that a rank may hold, in units of 1/ranks of the model.
        depth: For `interleaved`, the microbatches in a round: from `ranks` (depth-first, the default) to
            `microbatches` (breadth-first).
    """
    placement = layout(name, ranks, chunks)
    _check_counts(microbatches=microbatches)
    check_size(len(placement), microbatches)
    if depth is not None and name != "interleaved":
        raise PlanError(f"depth={depth} is a setting of the schedule interleaved, not of {name}.")
    rows: Sequence[Sequence[Cell]]
    if name == "interleaved":
        depth = ranks if depth is None else depth
        if depth < min(ranks, microbatches):
            raise PlanError(f"depth={depth} cannot fill {ranks} ranks. Use depth={ranks} or more.")
        chunks = len(placement) // ranks
        rows = [straight.interleaved(rank, ranks, microbatches, chunks, depth) for rank in range(ranks)]
    else:
        rows = [(_ONE_CHUNK | _TWO_CHUNKS)[name](rank, ranks, microbatches) for rank in range(ranks)]
    table = Table(rows, placement, costs or Costs())
    if memory is not None and not simulator.memory(table) <= memory:
        raise PlanError(
            f"{name} holds {simulator.memory(table):g} activations, more than memory={memory:g}. "
            "Raise the limit, or use the schedule auto."
        )
    return table


def _check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise PlanError(f"{name}={count!r} must be a whole number of at least 1.")
