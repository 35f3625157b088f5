"""Which data ranks lend which of their attention heads to which others, so that all end a layer together.

Moving whole documents cannot do that: one that fills a row costs more than a mean rank's whole batch.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

_TOLERANCE = 0.02  # of the mean work, by which the busiest rank may pass it
_LEAST_GAIN = 0.03  # of the busiest rank's work


class Load(NamedTuple):
    """A data rank's work in one layer of one microbatch, in the unit of `TokenCosts`."""

    besides: int  # all but attention
    pairs: int
    transfer: int  # The wait that moving all its heads would cause.

    @property
    def total(self) -> int:
        return self.besides + self.pairs


class Loan(NamedTuple):
    lender: int
    helper: int
    units: range  # of the lender's heads, which are cut into equal units


def plan_loans(loads: Sequence[Load], units: int) -> list[Loan]:
    """No rank both lends and helps. A lender keeps its first units, and at least one."""
    totals = [load.total for load in loads]
    low, high = round((1 + _TOLERANCE) * sum(totals) / len(totals)), round((1 - _LEAST_GAIN) * max(totals))
    if low > high or (best := _within(high, loads, units)) is None:
        return []
    while 200 * (high - low) > high:
        middle = (low + high) // 2
        if (found := _within(middle, loads, units)) is None:
            low = middle + 1
        else:
            high, best = middle, found
    return best


def _within(bound: int, loads: Sequence[Load], units: int) -> list[Loan] | None:
    """Loans with which every rank ends by `bound`. The largest units go first, to the idlest ranks."""
    helpers = sorted((load.total, rank) for rank, load in enumerate(loads) if load.total <= bound)
    lenders = [rank for rank, load in enumerate(loads) if load.total > bound]
    loans = []
    for rank in sorted(lenders, key=lambda rank: -loads[rank].pairs):
        besides, pairs, transfer = loads[rank]
        kept, stop = (bound - besides) * units // max(pairs, 1), units
        cost, used = -(-(pairs + transfer) // units), []
        while stop > kept:
            if kept < 1 or not helpers:
                return None
            free, helper = heapq.heappop(helpers)
            free = max(free, besides)  # Heads exist only once their lender has made them.
            if (count := min((bound - free) // cost, stop - kept)) < 1:
                return None
            loans.append(Loan(rank, helper, range(stop - count, stop)))
            used.append((free + count * cost, helper))
            stop -= count
        for helper_load in used:
            heapq.heappush(helpers, helper_load)
    return loans


def pairs_moved(loans: Sequence[Loan], loads: Sequence[Load], units: int) -> list[float]:
    """What each rank gains, or loses."""
    moved = [0.0] * len(loads)
    for lender, helper, lent in loans:
        moved[lender] -= loads[lender].pairs * len(lent) / units
        moved[helper] += loads[lender].pairs * len(lent) / units
    return moved
