"""The longest row that fits."""

from collections.abc import Callable

from torch_5d.core.errors import PlanError
from torch_5d.planner.layout import Workload
from torch_5d.planner.search.best_first import Search
from torch_5d.planner.search.pins import MAX_ROW, Pins

SHORTEST = 256
_STEPS = 64  # between a length and its double


def longest_row(job: Callable[[int], tuple[Workload, Pins]]) -> int | None:
    """To within a 64th, or None if not even the shortest fits. `job` gives the job for a row's length."""

    def fits(length: int) -> bool:
        return Search(*job(length)).can_fit()

    positions = job(SHORTEST)[0].shape.positions
    most, low = positions or MAX_ROW, None
    # A longer row may fit where a shorter one has no layout, since it can be cut over more ranks.
    for length in sorted(
        {most, *(SHORTEST << n for n in range((most // SHORTEST).bit_length()))}, reverse=True
    ):
        try:
            if fits(length):
                low = length
                break
        except PlanError:
            if length <= SHORTEST:
                raise
    if low is None:
        return None
    step, base = low // 2, low
    while step >= base // _STEPS:
        low += step * (low + step <= most and fits(low + step))
        step //= 2
    return low
