"""The bytes that a rank sends, by collective and by the dimension that it runs over."""

from dataclasses import dataclass
from typing import Any

from torch_5d.core import compat

# For each c10d operator: its name, and the place of what it sends among its arguments.
_OPERATORS = {
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    compat.ALL_GATHER_BASE: ("all_gather", 1),
    "allgather_": ("all_gather", 1),
    compat.REDUCE_SCATTER_BASE: ("reduce_scatter", 1),
    "reduce_scatter_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "send": ("send", 0),
}
HOST = "host"  # stands for the dimension of a copy over the link to the host
_DIMENSIONS = {"dispatch": "ep", "default_pg": "world"}


@dataclass
class Line:
    collective: str
    dimension: str  # the purpose that its group was made for
    ranks: int
    calls: int = 0
    bytes: int = 0


class Traffic:
    def __init__(self) -> None:
        self._lines: dict[tuple[str, str, int], Line] = {}

    def add(self, op: Any, args: tuple[Any, ...]) -> None:
        if (known := _OPERATORS.get(op.overloadpacket.__name__)) is None:
            return
        (name, place), group = known, compat.group_among(args)
        tensors = args[place] if isinstance(args[place], list) else [args[place]]
        size, n = sum(x.nbytes for x in tensors), group.size()
        if n == 1:
            return
        if name == "all_to_all":
            rows = args[4] or [1] * n
            sent = size * (sum(rows) - rows[group.rank()]) // max(sum(rows), 1)
        else:  # as a ring does it
            parts = {"all_reduce": 2 * (n - 1), "all_gather": n * (n - 1), "reduce_scatter": n - 1}
            sent = size * parts.get(name, n) // n
        self.count(Line(name, _DIMENSIONS.get(group.group_desc, group.group_desc), n, 1, sent))

    def count(self, more: Line) -> None:
        key = more.collective, more.dimension, more.ranks
        line = self._lines.setdefault(key, Line(*key))
        line.calls, line.bytes = line.calls + more.calls, line.bytes + more.bytes

    def lines(self) -> list[Line]:
        """The largest first."""
        return sorted(self._lines.values(), key=lambda line: -line.bytes)
