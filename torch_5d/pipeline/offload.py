"""Which activations wait on the host, and when they travel. It needs no torch, so the planner asks here too.

A rank's row of the table is a sequence of *passes*: one segment's F, backward pass or W on one microbatch.
What a pass leaves for a later one is a *stash*. A stash starts for the host as its pass ends, and its device
memory is free `window` passes later. It starts back `window` passes before it is needed. So only a stash that
is needed late enough goes at all, and within a stage the first blocks, which are needed last, go first.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Action, Table, parts

IN_FLIGHT = 2**31  # bytes on their way in each direction, besides one stash


class Pass(NamedTuple):
    kind: str  # F, W, or B for both a B and an I
    segment: int
    microbatch: int


def window(ranks: int, blocks: int) -> int:
    """For stages of this many blocks. A pipeline's copies come in bursts that outlast their passes."""
    return 1 if ranks == 1 else max(1, blocks // 2)


def schedule_memory(schedule: str | None, ranks: int, given: float | None) -> float | None:
    """With the host's room, `auto` may hold more than 1F1B. Much more, and its runs of Ws outpace PCIe 5."""
    return 1.25 * ranks if schedule == "auto" and given is None else given


def passes_of(action: Action, segments: Sequence[int]) -> list[Pass]:
    kind = "B" if action.kind == "I" else action.kind
    return [Pass(kind, s, action.microbatch) for s in (segments if kind == "F" else reversed(segments))]


class OffloadOrder:
    """One rank's passes. `segments` gives a stage's."""

    def __init__(self, actions: Sequence[Action], segments: Callable[[int], Sequence[int]], window: int):
        self.passes = [one for action in actions for one in passes_of(action, segments(action.stage))]
        self.place, self.window = {one: index for index, one in enumerate(self.passes)}, window

    def taker(self, maker: Pass) -> Pass | None:
        """The pass that needs the stash of `maker`, if that waits on the host."""
        taker = maker._replace(kind="B" if maker.kind == "F" else "W")
        if maker.kind == "W" or maker not in self.place or taker not in self.place:
            return None
        return taker if self.place[taker] - self.place[maker] > 2 * self.window + 1 else None

    def due(self, now: Pass, size: Callable[[Pass], int]) -> list[Pass]:
        """The passes whose stashes are to be on their way back as `now` starts, in the order of need."""
        found, total, first = [now], 0, self.place.get(now, len(self.passes)) + 1
        for later in self.passes[first : first + self.window]:
            total += size(later)
            if total > IN_FLIGHT and len(found) > 1:
                break
            found.append(later)
        return found


def must_have_left(window: int, age: int, leaving: int) -> bool:
    """Whether a pass waits for the oldest copy, which started `age` passes ago, of `leaving` bytes in all."""
    return age > window or (age > 1 and leaving > IN_FLIGHT)


class StashSize(NamedTuple):
    whole: int = 0  # bytes on the device
    travelling: int = 0  # Of tokens that `tp` has gathered, only the rank's own go.


class _Place(NamedTuple):
    size: StashSize
    ready: float  # when its copy ends
    since: int = 0  # the pass after which that started


class OffloadedStep(NamedTuple):
    time: float
    device: list[int]  # each rank's most bytes of stashes
    host: list[int]


@dataclass
class _Rank:
    """When a rank and each direction of its link are next free, and where its stashes are."""

    order: OffloadOrder
    free: float = 0.0
    out: float = 0.0
    back: float = 0.0
    clock: int = 0
    leaving: deque[_Place] = field(default_factory=deque)
    away: dict[Pass, _Place] = field(default_factory=dict)
    here: dict[Pass, _Place] = field(default_factory=dict)  # A stash counts whole as soon as it starts back.
    device: int = 0
    host: int = 0

    def run(self, now: Pass, duration: float, made: StashSize, rate: float | None) -> None:
        self.clock += 1
        leaving, order, nothing = self.leaving, self.order, _Place(StashSize(), 0.0)
        while leaving and must_have_left(
            order.window, self.clock - leaving[0].since, sum(x.size.travelling for x in leaving)
        ):
            self.free = max(self.free, leaving.popleft().ready)
        for one in order.due(now, lambda x: (self.away.get(x) or self.here.get(x, nothing)).size.travelling):
            if rate and one in self.away:
                size, stored, _ = self.away.pop(one)
                self.back = max(self.back, self.free, stored) + size.travelling / rate
                self.here[one] = _Place(size, self.back)
        held = sum(x.size.whole for x in (*self.here.values(), *leaving))
        self.device = max(self.device, held + made.whole)
        self.free = max(self.free, self.here.pop(now, nothing).ready) + duration
        if rate and made.whole and (taker := order.taker(now)):
            self.out = max(self.out, self.free) + made.travelling / rate
            self.away[taker] = _Place(made, self.out, self.clock)
            leaving.append(self.away[taker])
            self.host = max(self.host, sum(x.size.travelling for x in self.away.values()))
        elif made.whole:
            self.here[now._replace(kind="B" if now.kind == "F" else "W")] = _Place(made, 0.0)


def simulate(
    table: Table, costs: Costs, layers: Sequence[int], stashes: Mapping[str, StashSize], rate: float | None
) -> OffloadedStep:
    """One step with the host's link in it, which moves `rate` bytes each way in a unit of time.

    `layers` are each stage's blocks, and `stashes` what a block's "F" and its "I" leave. With
    `rate=None` nothing is offloaded.
    """
    edges = [sum(layers[:stage]) for stage in range(len(layers) + 1)]

    def segments(stage: int) -> range:
        return range(edges[stage], edges[stage + 1])

    ahead, cost = window(table.ranks, max(layers)), costs.by_kind(table.stages)
    ranks = [_Rank(OffloadOrder(table.actions(r), segments, ahead)) for r in range(table.ranks)]
    ends: dict[Action, float] = {}
    for index, cell in table.order:
        rank = ranks[index]
        for action in parts(cell):
            if maker := table.source.get(action):
                rank.free = max(rank.free, ends[maker] + costs.hop * (table.rank_of[maker] != index))
            each, duration = passes_of(action, segments(action.stage)), cost[action.kind][action.stage]
            for one in each:
                rank.run(one, duration / len(each), stashes.get(action.kind, StashSize()), rate)
            rank.free += 0.0 if each else duration
            ends[action] = rank.free
    return OffloadedStep(max(ends.values()), [x.device for x in ranks], [x.host for x in ranks])
