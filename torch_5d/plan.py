"""What the user wants."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch

from torch_5d.config.options import DTYPE, KINDS, PlanOptions
from torch_5d.core.errors import PlanError, divisors, nearest, suggest
from torch_5d.expert.routing import Routing
from torch_5d.pipeline.schedules import registry

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
COMPARE_EVERY = 100


@dataclass(frozen=True, kw_only=True)
class Plan(PlanOptions):
    """How a model is laid over a mesh. `None` leaves a choice to us, and `model.plan` shows it."""

    # The schema has all fields, and their order. These four get the types that need torch.
    routing: Routing | None = None
    param_dtype: torch.dtype | None = None
    master_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype = torch.float32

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
    if name == "routing":
        return None if isinstance(value, Routing) else "Use a Routing, or None for the model's own router."
    if (kind := KINDS[name]) is DTYPE:
        return None if value in _FLOATS else f"Use one of: {', '.join(map(str, _FLOATS))}."
    if choices := registry.NAMES if name == "schedule" else kind.choices:
        return None if value in choices else suggest(str(value), choices)
    return None if kind.fits(value) else kind.way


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
