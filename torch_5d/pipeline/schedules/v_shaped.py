"""Schedules whose stages go down the ranks and back: rank r holds stages r and 2p-1-r.

After "Pipeline Parallelism with Controllable Memory" (Qi et al., 2024). The first stage, whose activations
live longest, shares a rank with the last, whose live shortest, so all ranks hold about the same.
"""

from collections import Counter
from itertools import accumulate, product

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules.greedy import EAGER, PATIENT, Draft, Route, fill
from torch_5d.pipeline.table import Action, Placement


def folded(ranks: int, chunks: int) -> Placement:
    """Ranks 0 1 2 2 1 0 ...: a V, whose turns need no message."""
    return tuple(
        (ranks - 1 - rank if chunk % 2 else rank,) for chunk in range(chunks) for rank in range(ranks)
    )


def zb_v(p: int, m: int) -> list[list[Action]]:
    """Holds p activations, and does not idle in steady state when F = I = W."""
    return [_zb_v(rank, p, m) for rank in range(p)]


def v_half(p: int, m: int, costs: Costs) -> list[list[Action]]:
    """Holds (p+2)//2 activations, and idles about half as long as 1F1B when F = I = W."""
    return _from_block(p, m, costs, down=2, limit=2 * ((p + 2) // 2))


def v_min(p: int, m: int, costs: Costs) -> list[list[Action]]:
    """Holds (p+4)//3 activations, and idles about two thirds as long as 1F1B when F = I = W."""
    return _from_block(p, m, costs, down=1, limit=2 * ((p + 4) // 3))


def _zb_v(rank: int, p: int, m: int) -> list[Action]:
    """Spelled with capitals for the rank's first stage, and small letters for its second."""
    n = max(m, 2 * p - 1)  # Microbatches past m are left out below.
    warm_up = "F" * (2 * (p - rank) - 1) + "fF" * rank + "fiw" * (p - rank)
    steady = "FIWfiw" * (n - 2 * p + rank + 1) + "IWfiw" * (p - 1 - rank)
    cool_down = "Ii" * rank + "IW" * (p - rank) + "w" * rank + "W" * rank
    seen: Counter[str] = Counter()
    row = []
    for letter in warm_up + steady + cool_down:
        row.append(Action(rank if letter.isupper() else 2 * p - 1 - rank, letter.upper(), seen[letter]))
        seen[letter] += 1
    return [action for action in row if action.microbatch < m]


def _from_block(p: int, m: int, costs: Costs, down: int, limit: int) -> list[list[Action]]:
    route = Route(folded(p, 2), costs)
    draft = _block(route, m, down, limit)
    _, filled = min(
        (fill(route, draft, limit, policy) for policy in (EAGER, PATIENT)), key=lambda x: max(x[0])
    )
    return route.rows(filled)


def _block(route: Route, m: int, down: int, limit: int) -> Draft:
    """A microbatch enters every 6 ticks, and takes `down` ticks to the next rank and 1 to the one before.

    The pauses at its three turns are the shortest with which no two actions of a rank share a tick.
    """
    p = route.ranks
    for a, b, c in sorted(product(range(1, 7), repeat=3), key=sum):
        gaps = [*[down] * (p - 1), a, *[1] * (p - 1), b, *[down] * (p - 1), c, *[1] * (p - 1)]
        ticks = list(accumulate(gaps, initial=0))
        if all(len({ticks[k] % 6 for k in legs}) == 4 for legs in route.legs):
            offsets = [tick / 6 for tick in ticks]
            if route.fits(offsets, m, limit):
                return route.repeated(offsets, m)
    raise AssertionError(f"no block for {p} ranks")
