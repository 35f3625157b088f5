"""The choices that a user has made, and how they can clash."""

import math
from dataclasses import dataclass

from torch_5d.config.options import PINS, RECOMPUTE
from torch_5d.core.errors import PlanError, divisors, nearest, suggest
from torch_5d.pipeline.schedules import registry
from torch_5d.planner.layout import RESIDENT, Workload
from torch_5d.planner.shape import ModelShape, ceil_div

MAX_GPUS, MAX_PP, MAX_STAGES, MAX_ROW = 2**20, 128, 1024, 2**24


def require(name: str, value: object, least: int, most: int) -> None:
    if type(value) is not int or not least <= value <= most:
        raise PlanError(f"{name}={value!r:.60} is out of range. Use a whole number from {least} to {most:,}.")


def tensor_fault(shape: ModelShape, tp: int) -> str | None:
    """Why the model cannot be cut over `tp` ranks."""
    widths = [shape.mlp_width(kind, 1) for kind in shape.kinds]
    if tp > shape.heads:
        return f"tp={tp} is more than the model's {shape.heads} heads. Use tp={shape.heads} or less."
    if tp > (least := min([shape.vocabulary, *filter(None, widths)])):
        return f"tp={tp} is more than a layer's {least} features. Use tp={least} or less."
    if shape.fused and shape.kv_heads < tp and (tp % shape.kv_heads or shape.heads % tp):
        return f"tp={tp} cuts the fused projection's {shape.heads} heads unevenly. Use tp={shape.kv_heads}."
    return None


@dataclass(frozen=True, kw_only=True)
class Pins:
    """`None` leaves a choice to the search."""

    pp: int | None = None
    dp: int | None = None
    cp: int | None = None
    tp: int | None = None
    ep: int | None = None
    zero: int | None = None
    schedule: str | None = None
    chunks: int | None = None
    micro_batch: int | None = None
    recompute: str | None = None
    dp_replicate: int = 1
    expert_tp: int = 1
    offload_activations: bool | None = None
    offload_weights: bool | None = None

    def __post_init__(self) -> None:
        choices = {"schedule": registry.NAMES, "recompute": RECOMPUTE}
        ranges = {"zero": (0, 3), "pp": (1, MAX_PP), "chunks": (1, MAX_STAGES)}
        for name, value in vars(self).items():
            if name in RESIDENT:
                if not isinstance(value, bool | None):
                    raise PlanError(f"{name}={value!r:.60} must be True or False.")
            elif value is not None and name not in choices:
                require(name, value, *ranges.get(name, (1, MAX_GPUS)))
            elif value is not None and value not in choices[name]:
                raise PlanError(f"There is no {name}={value!r:.60}. {suggest(str(value), choices[name])}")

    @property
    def complete(self) -> bool:
        return all(getattr(self, name) is not None for name in PINS)

    def check(self, work: Workload) -> None:
        if (reason := dict(work.shape.refused).get("dp")) and not self.complete:
            raise PlanError(reason)
        self._check_mesh(work.gpus)
        self._check_batch(work)
        self._check_model(work)
        if (self.pp or 1) * (self.chunks or 1) > MAX_STAGES:
            raise PlanError(f"pp x chunks = {self.pp} x {self.chunks} is over the limit of {MAX_STAGES:,}.")
        if self.schedule:
            registry.layout(self.schedule, self.pp or 2, self.chunks)

    def _check_mesh(self, gpus: int) -> None:
        given = {name: size for name in ("pp", "dp", "cp", "tp") if (size := getattr(self, name))}
        size, shown = math.prod(given.values()), " x ".join(f"{name}={n}" for name, n in given.items())
        if len(given) == 4 and size != gpus:
            raise PlanError(f"{shown} makes {size:,} GPUs, not {gpus:,}. Change one, or leave dp out.")
        if gpus % size:
            name, last = max(given.items(), key=lambda item: (gpus % (size // item[1]) == 0, item[1]))
            rest = size // last
            way = nearest(name, last, divisors(gpus // rest)) if gpus % rest == 0 else f"{size:,} GPUs"
            raise PlanError(f"{shown} does not divide {gpus:,} GPUs. Use {way}.")
        if self.dp and self.dp % self.dp_replicate:
            raise PlanError(f"dp_replicate={self.dp_replicate} does not divide the dp={self.dp} data ranks.")

    def _check_batch(self, work: Workload) -> None:
        dp, rows = self.dp or 1, self.micro_batch or 1
        if dp > work.global_batch or rows > ceil_div(work.global_batch, dp):
            raise PlanError(
                f"dp x micro_batch = {dp} x {rows} is more than the global batch of {work.global_batch:,} "
                "sequences. Lower them, or raise the batch."
            )
        if (self.cp or 1) > work.seq_len:
            raise PlanError(f"cp={self.cp} is more than the {work.seq_len} tokens of a sequence.")

    def _check_model(self, work: Workload) -> None:
        experts, ep, cut = work.shape.experts, self.ep or 1, self.expert_tp
        if fault := tensor_fault(work.shape, self.tp or 1):
            raise PlanError(fault)
        if not experts and ep * cut > 1:
            raise PlanError(f"ep={ep}, expert_tp={cut}: the model has no experts. Leave both at 1.")
        if experts and ceil_div(experts.width, cut) * (cut - 1) >= experts.width:
            raise PlanError(f"expert_tp={cut} is too many for experts of width {experts.width}.")
        if (room := max(work.gpus // (self.pp or 1) // self.dp_replicate, 1)) % ep:
            raise PlanError(
                f"ep={ep} does not divide dp x cp x tp = {room}. Use {nearest('ep', ep, divisors(room))}."
            )
