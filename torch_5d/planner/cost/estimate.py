"""All that is predicted about one layout."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch_5d.config.options import DTYPE, KINDS
from torch_5d.planner.cost import memory
from torch_5d.planner.cost.memory import RankPeak
from torch_5d.planner.cost.memory_simulator import GIB
from torch_5d.planner.cost.segments import Catalogue
from torch_5d.planner.cost.stages import Cutter
from torch_5d.planner.cost.timing import DIMENSIONS, StepTime
from torch_5d.planner.layout import Layout, Workload
from torch_5d.planner.search.placement import warnings_of
from torch_5d.planner.shape import ceil_div

if TYPE_CHECKING:
    from torch_5d.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A layout and its predictions. Its fields are the keys of the command's JSON."""

    pp: int
    dp: int  # all data ranks, of which `dp_replicate` is a factor
    cp: int
    tp: int
    ep: int
    zero: int
    schedule: str
    chunks: int
    micro_batch: int
    recompute: str
    microbatches: int
    memory_gib: float
    fits: bool
    step_seconds: float
    mfu: float
    tokens_per_second: float
    dp_replicate: int
    expert_tp: int
    offload_activations: bool
    offload_weights: bool
    host_gib: float  # what a node's ranks offload
    stage_layers: tuple[int, ...]
    worst_pp_rank: int
    memory: dict[str, float]  # GiB by item, at the worst rank's peak
    seconds: dict[str, float]  # by cause
    traffic: dict[str, float]  # by dimension, the most bytes that a rank sends in a step
    warnings: tuple[str, ...]
    _work: Workload = field(repr=False)

    @property
    def mesh(self) -> dict[str, int]:
        """The arguments of `init_mesh`."""
        shards = self.dp // self.dp_replicate
        return {"pp": self.pp, "dp_replicate": self.dp_replicate, "dp": shards, "cp": self.cp, "tp": self.tp}

    @property
    def plan(self) -> "Plan":
        import torch

        from torch_5d.expert.routing import Routing
        from torch_5d.plan import Plan

        work = self._work
        values = {name: getattr(self if name in vars(self) else work, name) for name in KINDS}
        values |= {name: getattr(torch, x) for name, x in values.items() if x and KINDS[name] is DTYPE}
        values["routing"] = work.routing and Routing(**work.routing)
        return Plan(**values)

    def days(self, tokens: float) -> float:
        return tokens / self.tokens_per_second / 86400

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if not key.startswith("_")}


def layout_of(estimate: Estimate) -> Layout:
    return Layout(*(getattr(estimate, name) for name in Layout._fields))


class Estimator:
    def __init__(self, work: Workload) -> None:
        self.work, self.catalogue, self.cut = work, Catalogue(work), Cutter(work)
        self.limit = work.hardware.usable_gib * GIB

    def _rows(self, layout: Layout) -> int:
        return ceil_div(self.work.global_batch, layout.dp)

    def memory(self, layout: Layout, limit: float = math.inf) -> RankPeak:
        """Rows are dealt evenly to the microbatches, so the largest may be under `micro_batch`."""
        layout = layout._replace(micro_batch=ceil_div(self._rows(layout), layout.microbatches))
        stages = self.cut(layout)
        return memory.worst(self.work, layout, self.catalogue.segments(layout), stages, limit)

    def node_bytes(self, peak: RankPeak) -> float:
        return peak.host * min(self.work.gpus, self.work.hardware.gpus_per_node)

    def has_host_room(self, peak: RankPeak) -> bool:
        return self.node_bytes(peak) <= self.work.hardware.host_gib * GIB

    def fits(self, peak: RankPeak, limit: float) -> bool:
        return sum(peak.items) <= limit and self.has_host_room(peak)

    def step(self, layout: Layout) -> StepTime:
        """With microbatches of the average size, which may be a fraction."""
        layout = layout._replace(micro_batch=self._rows(layout) / layout.microbatches)  # type: ignore[arg-type]
        stages = self.cut(layout)
        return StepTime(self.work, layout, self.catalogue.segments(layout), stages)

    def estimate(self, layout: Layout, peak: RankPeak | None = None) -> Estimate:
        work, step, peak = self.work, self.step(layout), peak or self.memory(layout)
        items = peak.items
        seconds, sent = step.seconds(), [step.traffic(rank) for rank in range(layout.pp)]
        rate = work.global_batch * work.seq_len / sum(seconds)
        return Estimate(
            **layout._asdict(),
            memory_gib=sum(items) / GIB,
            fits=self.fits(peak, self.limit),
            host_gib=self.node_bytes(peak) / GIB,
            step_seconds=sum(seconds),
            mfu=rate
            * work.computed
            * work.shape.flops_per_token(work.document_length)
            / (work.gpus * work.hardware.peak_tflops * 1e12),
            tokens_per_second=rate,
            stage_layers=step.stages.layers,
            worst_pp_rank=peak.rank,
            memory={item: size / GIB for item, size in items._asdict().items()},
            seconds=seconds._asdict(),
            traffic={dimension: round(max(each[dimension] for each in sent)) for dimension in DIMENSIONS},
            warnings=tuple(warnings_of(work, layout, sum(items) / GIB)),
            _work=work,
        )
