"""A step's seconds and bytes: the stages' work, laid out by the pipeline's simulator, and what follows it."""

from collections.abc import Iterator
from typing import NamedTuple

from torch_5d.pipeline import simulator
from torch_5d.pipeline.costs import Costs
from torch_5d.planner.cost import sizes
from torch_5d.planner.cost.links import Group, Links
from torch_5d.planner.cost.segments import ENTRY, HEAD, Segment, Segments
from torch_5d.planner.cost.stages import PlannedStages
from torch_5d.planner.layout import Layout, Workload

DIMENSIONS = ("dp", "tp", "cp", "ep", "pp")
_WHOLE = 5  # rounds, up to which a step is simulated whole


class Seconds(NamedTuple):
    """A step on the busiest rank. Each dimension has the part of its communication that is not hidden."""

    compute: float
    dp: float
    tp: float
    cp: float
    ep: float
    pp: float
    host: float  # the link to it
    bubble: float
    optimizer: float


def hop(work: Workload, layout: Layout, links: Links) -> tuple[float, float]:
    """The seconds until a stage's result is on the next rank, and those that it costs the sender."""
    seconds = links.seconds("send", sizes.boundary(work, layout.slice), Group(layout.pp, layout.stage_ranks))
    own = seconds * (1 - work.hardware.overlap)
    return seconds - own, own


def simulated_counts(stages: PlannedStages, microbatches: int) -> tuple[int, ...]:
    """A long step is two short ones, and the line through them."""
    one = stages.round(microbatches)
    return (microbatches,) if microbatches <= _WHOLE * one else (2 * one, 3 * one)


class StepTime:
    def __init__(self, work: Workload, layout: Layout, segments: Segments, stages: PlannedStages) -> None:
        self.work, self.layout, self.segments, self.stages = work, layout, segments, stages
        self.links = Links(work.hardware, work.gpus)

    def costs(self) -> Costs:
        each = [[self.segments[kind].passes for kind in kinds] for kinds in self.stages.kinds]
        f, i, w = (tuple(sum(passes[n] for passes in stage) for stage in each) for n in range(3))
        return Costs(f, i, w, *hop(self.work, self.layout, self.links))

    def _held(self, rank: int) -> Iterator[tuple[int, Segment, float]]:
        """Each of a rank's segments, with its stage and the microbatches that pass through it."""
        for stage in self.stages.of_rank(rank):
            for kind in self.stages.kinds[stage]:
                yield stage, self.segments[kind], self._passing(stage, rank)

    def _passing(self, stage: int, rank: int) -> int:
        holders, m = self.stages.placement[stage], self.layout.microbatches
        return m if len(holders) == 1 else (m + (holders[0] == rank)) // 2

    def _messages(self, rank: int) -> int:
        placement, count = self.stages.placement, 0
        for stage in self.stages.of_rank(rank):
            copy = placement[stage].index(rank)
            near = [other for other in (stage - 1, stage + 1) if 0 <= other < len(placement)]
            count += self._passing(stage, rank) * sum(placement[other][copy] != rank for other in near)
        return count

    def _shadows(self, rank: int) -> float:
        """The bytes of weights that go to their shadows, and of gradients that return."""
        (w, _, r), sent = self.work.widths, 0.0
        tied = self.work.shape.tied and not self.layout.joins_ends
        for stage, segment, _ in self._held(rank):
            holders, is_head = self.stages.placement[stage], segment is self.segments[HEAD]
            if len(holders) > 1:
                sent += segment.shard * (w if holders[0] == rank else r)
            elif tied and (is_head or segment is self.segments[ENTRY]):
                sent += segment.units[0].shard * (r if is_head else w)
        return sent

    def traffic(self, rank: int) -> dict[str, float]:
        """The bytes that a rank sends in a step. ZeRO's count as `dp`, though it shards over `cp` too."""
        sent = dict.fromkeys(DIMENSIONS, 0.0)
        for _, segment, count in self._held(rank):
            for dimension in DIMENSIONS:
                sent[dimension] += count * segment.sent.get(dimension, 0) + segment.sent_once.get(
                    dimension, 0
                )
        sent["pp"] = self._messages(rank) * sizes.boundary(self.work, self.layout.slice) + self._shadows(rank)
        sent["tp"] += self._gathered_again(rank) if self.layout.offload_activations else 0.0
        return sent

    def _gathered_again(self, rank: int) -> float:
        """Of tokens that tp has gathered, only a rank's own are offloaded."""
        order, m = self.stages.offload_order(rank, self.layout.microbatches), self.layout.microbatches
        kinds = [kind for stage in self.stages.kinds for kind in stage]
        made = (one for one in order.passes if order.taker(one))
        sent = sum(self.segments[kinds[one.segment]].sizes.gathered[one.kind == "B"] for one in made)
        return sent * m / min(m, 3 * self.stages.round(m))

    def working(self, rank: int) -> dict[str, float]:
        """The seconds of a rank's actions, by cause."""
        seconds = dict.fromkeys(("compute", "host", *DIMENSIONS), 0.0)
        for _, segment, count in self._held(rank):
            for cause, passes in segment.seconds.items():
                seconds[cause] += count * sum(passes)
        seconds["pp"] = self._messages(rank) * hop(self.work, self.layout, self.links)[1]
        return seconds

    def ends(self, rank: int) -> tuple[float, float, float]:
        """What comes once a step: ZeRO's seconds, the shadows', and the optimizer's."""
        held, group = list(self._held(rank)), Group(self.layout.pp, self.layout.stage_ranks)
        once = sum(segment.once for _, segment, _ in held) + self.segments[ENTRY].edge * (rank == 0)
        update = sum(segment.update for stage, segment, _ in held if self.stages.placement[stage][0] == rank)
        shadows = self.links.seconds("send", self._shadows(rank), group)
        return once, shadows * (1 + (not self.layout.traits.mirrored)), update

    def busiest(self) -> int:
        return max(range(self.layout.pp), key=lambda rank: sum(self.working(rank).values()))

    def pipeline(self) -> float:
        """From the first forward pass to the last backward pass."""
        costs, m = self.costs(), self.layout.microbatches
        counts = simulated_counts(self.stages, m)
        times = [simulator.simulate(self.stages.table(count), costs).time for count in counts]
        if len(counts) == 1:
            return times[0]
        busiest = sum(self.working(self.busiest()).values()) / m
        return times[1] + (m - counts[1]) * max((times[1] - times[0]) / (counts[1] - counts[0]), busiest)

    def seconds(self) -> Seconds:
        ranks, work = range(self.layout.pp), self.working(self.busiest())
        bubble = max(self.pipeline() - sum(work.values()), 0.0) if self.layout.pp > 1 else 0.0
        once, shadows, update = max(map(self.ends, ranks), key=sum)
        return Seconds(
            work["compute"],
            work["dp"] + once,
            work["tp"],
            work["cp"],
            work["ep"],
            work["pp"] + shadows,
            work["host"],
            bubble,
            update,
        )
