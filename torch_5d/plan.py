"""What the user wants."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_5d.context.tokens import TRANSPORTS
from torch_5d.core.errors import PlanError, divisors, nearest, suggest
from torch_5d.expert.routing import Routing
from torch_5d.pipeline.schedules import registry

_CHOICES = {
    "schedule": registry.NAMES,
    "context": TRANSPORTS,
    "recompute": ("none", "selective", "full"),
}
_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
COMPARE_EVERY = 100


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a model is laid over a mesh. `None` leaves a choice to us, and `model.plan` shows it."""

    zero: int | None = None
    microbatches: int | None = None
    schedule: str | None = None
    schedule_depth: int | None = None
    schedule_memory: float | None = None
    chunks: int | None = None
    stage_layers: Sequence[int] | None = None
    ep: int = 1
    expert_tp: int = 1
    routing: Routing | None = None
    ranks_per_node: int | None = None
    sequence_parallel: bool = True
    context: str = "ring"
    recompute: str = "none"
    param_dtype: torch.dtype | None = None
    master_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype = torch.float32
    compile: bool = False
    seed: int = 0
    timeout: float | None = None
    compare_every: int | None = None
    skip_nonfinite: bool = True
    fp8: bool = False

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if (value is not None or field.default is not None) and (way := _way_out(field.name, value)):
                raise PlanError(f"Plan cannot take {field.name}={value!r}. {way}")
        if self.stage_layers is not None:
            object.__setattr__(self, "stage_layers", tuple(self.stage_layers))


def _way_out(name: str, value: Any) -> str | None:
    """What to use instead, if the field cannot take this value."""
    if name == "schedule" and isinstance(value, str) and value.lower().endswith(".csv"):
        return None
    if name in _CHOICES:
        return None if value in _CHOICES[name] else suggest(str(value), _CHOICES[name])
    whole = type(value) is int
    match name:
        case "zero":
            fine, way = whole and 0 <= value <= 3, "Use 0, 1, 2 or 3."
        case "schedule_memory":
            fine, way = isinstance(value, int | float) and value > 0, "Use a number of activations above 0."
        case "timeout":
            fine, way = type(value) in (int, float) and value > 0, "Use seconds above 0, or float('inf')."
        case "compare_every":
            fine, way = whole and value >= 0, "Use a number of calls, or 0 for never."
        case "seed":
            fine, way = whole, "Use a whole number."
        case "stage_layers":
            fine = isinstance(value, list | tuple) and all(type(n) is int and n >= 0 for n in value)
            way = "Use a list with the number of blocks in each stage."
        case "sequence_parallel" | "compile" | "skip_nonfinite" | "fp8":
            fine, way = type(value) is bool, "Use True or False."
        case "param_dtype" | "master_dtype" | "reduce_dtype":
            fine, way = value in _FLOATS, f"Use one of: {', '.join(map(str, _FLOATS))}."
        case "routing":
            fine, way = isinstance(value, Routing), "Use a Routing, or None for the model's own router."
        case _:
            fine, way = whole and value >= 1, "Use a whole number from 1."
    return None if fine else way


def resolve(plan: Plan, sizes: dict[str, int], ranks_per_node: int) -> Plan:
    """The plan with our choices filled in, but for those that need the model or the process group."""
    folded = sizes["dp"] * sizes["cp"] * sizes["tp"]
    if folded % (plan.ep * plan.expert_tp):
        room = f"dp x cp x tp = {sizes['dp']} x {sizes['cp']} x {sizes['tp']} = {folded}"
        if folded % plan.ep:
            raise PlanError(
                f"ep={plan.ep} does not divide {room}. Use {nearest('ep', plan.ep, divisors(folded))}."
            )
        working = nearest("expert_tp", plan.expert_tp, divisors(folded // plan.ep))
        raise PlanError(
            f"ep x expert_tp = {plan.ep} x {plan.expert_tp} does not divide {room}. Use {working}."
        )
    pipelined, chunks = sizes["pp"] > 1, plan.chunks
    any_chunks = plan.schedule is None or registry.entry(plan.schedule).any_chunks
    if chunks is None and plan.stage_layers and any_chunks:
        chunks = max(1, len(plan.stage_layers) // sizes["pp"])
    ours: dict[str, Any] = {
        "zero": 1 if pipelined else 3,
        "schedule": "interleaved" if (chunks or 1) > 1 else "zb-h1" if pipelined else "1f1b",
        "chunks": chunks,
        "ranks_per_node": ranks_per_node,
        "compare_every": COMPARE_EVERY,
    }
    return dataclasses.replace(plan, **{k: v for k, v in ours.items() if getattr(plan, k) is None})
