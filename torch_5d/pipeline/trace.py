"""When each action of a real run started and ended."""

import json
import statistics
import time
from collections import defaultdict
from os import PathLike
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from torch_5d.core.overlap import accelerator
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.table import Action

Event = tuple[Action, float, float]  # start and end, in seconds


class Trace:
    """Records one rank's actions over any number of steps. On an accelerator it waits for each action."""

    def __init__(self) -> None:
        self.events: list[Event] = []

    def now(self) -> float:
        if accelerator():
            # Not the whole device: a receive that was posted early would hold that up.
            torch.accelerator.current_stream().synchronize()
        return time.time()

    def add(self, action: Action, start: float) -> None:
        self.events.append((action, start, self.now()))

    def write(self, path: str | PathLike[str], group: ProcessGroup) -> None:
        """Writes a Chrome trace of all ranks, from the group's first. Every rank of the group calls it."""
        ranks = self._gather(group)
        if group.rank() == 0:
            origin = min((start for events in ranks for _, start, _ in events), default=0.0)
            spans = [
                {"name": str(action), "cat": action.kind, "ph": "X", "pid": rank, "tid": action.stage}
                | {"ts": 1e6 * (start - origin), "dur": 1e6 * (end - start)}
                for rank, events in enumerate(ranks)
                for action, start, end in events
            ]
            Path(path).write_text(json.dumps({"traceEvents": spans}))

    def costs(self, group: ProcessGroup, hop: float = 0.0) -> Costs:
        """Each stage's median F, I and W in seconds, the same on every rank of the group, which all call it.

        A stage that only ran whole backward passes is taken to spend half of them on W.
        """
        times = defaultdict(list)
        for events in self._gather(group):
            for action, start, end in events:
                times[action.stage, action.kind].append(max(end - start, 0.0))
        if not times:
            raise ValueError("The trace is empty. Run a step with it first.")
        median = {key: statistics.median(values) for key, values in times.items()}
        stages = range(1 + max(stage for stage, _ in median))
        f, i, w = (
            tuple(median.get((stage, kind), median.get((stage, "B"), 0.0) / 2) for stage in stages)
            for kind in "FIW"
        )
        return Costs(f, i, w, hop)

    def _gather(self, group: ProcessGroup) -> list[list[Event]]:
        ranks: list[list[Event]] = [[] for _ in range(group.size())]
        dist.all_gather_object(ranks, self.events, group=group)
        return ranks
