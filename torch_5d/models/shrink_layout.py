"""A layout on few enough ranks for one machine, for `check` and for `train --shrink`."""

import math
from collections.abc import Collection, Mapping

from torch_5d.core.errors import divisors

MAX_RANKS = 16


def largest_divisor(n: int, most: int) -> int:
    return max(d for d in divisors(n) if d <= max(most, 1))


def shrink_layout(
    mesh: Mapping[str, int], ep: int, expert_tp: int, fixed: Collection[str] = ()
) -> tuple[dict[str, int], int, int]:
    """The three on at most `MAX_RANKS`. Only a mesh with all five dimensions loses one."""
    small = dict(mesh)
    free = [name for name in ("dp_replicate", "dp", "cp", "pp", "tp") if name not in fixed]
    while math.prod(small.values()) > MAX_RANKS and small[largest := max(free, key=small.__getitem__)] > 1:
        size = small[largest]
        small[largest] = size // 2 if size % 4 == 0 or size == 2 else 2
    room = small["dp"] * small["cp"] * small["tp"]
    expert_tp = largest_divisor(room, min(expert_tp, room // min(ep, 2)))
    return small, largest_divisor(room // expert_tp, ep), expert_tp
