"""The layout under test, and the smaller ones that stand in for it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import fit
from torch_5d.models.shrink_layout import MAX_RANKS, largest_divisor, shrink_layout
from torch_5d.pipeline.schedules import registry
from torch_5d.plan import Plan, resolve

_OF_A_PIPELINE = ("stage_layers", "schedule_depth", "schedule_memory", "chunks", "schedule")
# These change what the reference computes, or nothing that a layout does.
_NO_CAUSE = ("routing", "seed", "timeout", "compare_every", "skip_nonfinite")


@dataclass(frozen=True)
class CheckedLayout:
    mesh: dict[str, int]  # all five dimensions
    plan: Plan

    @classmethod
    def of(cls, mesh: dict[str, int], plan: Plan) -> "CheckedLayout":
        """`dp=-1` becomes what the experts need, which is mostly 1."""
        if plan.fp8:
            raise PlanError("fp8's scales depend on the layout, so it has no reference. Check with fp8 off.")
        given = mesh | {"dp": 1 if mesh["dp"] == -1 else mesh["dp"]}
        fit(given, math.prod(n for n in given.values() if type(n) is int))
        spread, room = plan.ep * plan.expert_tp, given["cp"] * given["tp"]
        if mesh["dp"] == -1 and spread % room == 0:
            given["dp"] = spread // room
        resolve(plan, given, 1)
        return cls(given, plan)

    @property
    def ranks(self) -> int:
        return math.prod(self.mesh.values())

    @property
    def settings(self) -> dict[str, Any]:
        """All that is not at its default."""
        plan = {f.name: x for f in dataclasses.fields(Plan) if (x := getattr(self.plan, f.name)) != f.default}
        return {name: size for name, size in self.mesh.items() if size > 1} | plan

    def __str__(self) -> str:
        shown = [f"{name}={value}".replace("torch.", "") for name, value in self.settings.items()]
        return " ".join(shown) or "no parallelism"

    def replace(self, **settings: Any) -> "CheckedLayout":
        mesh = {name: settings.pop(name, size) for name, size in self.mesh.items()}
        return CheckedLayout(mesh, dataclasses.replace(self.plan, **settings))

    def suspects(self) -> list[str]:
        """In the order to try doing without them: options before the dimensions that they modify."""
        names = [name for name in self.settings if name not in _NO_CAUSE]
        return sorted(names, key=lambda name: (name in self.mesh, name in ("ep", "expert_tp")))

    def without(self, name: str) -> "CheckedLayout":
        """Experts keep their ranks: `dp` takes the place of a dimension that they were folded over."""
        if name not in self.mesh:
            return self.replace(**{name: getattr(Plan(), name)})
        less = self.replace(**{name: 1}, **(dict.fromkeys(_OF_A_PIPELINE) if name == "pp" else {}))
        spread, mesh = self.plan.ep * self.plan.expert_tp, less.mesh
        return less.replace(dp=math.lcm(mesh["dp"], spread // math.gcd(spread, mesh["cp"] * mesh["tp"])))

    def shrunk(self) -> "CheckedLayout":
        """On at most `MAX_RANKS` ranks, and with few more microbatches than fill the pipeline twice."""
        small = self._on_fewer_ranks() if self.ranks > MAX_RANKS else self
        plan, pp = small.plan, small.mesh["pp"]
        most = max(4, 2 * pp) if small.ranks > 4 else max(8, 4 * pp)
        if plan.schedule not in (None, *registry.NAMES) or (plan.microbatches or 4 * pp) <= most:
            return small
        return small.replace(
            microbatches=most, schedule_depth=plan.schedule_depth and min(plan.schedule_depth, most)
        )

    def _on_fewer_ranks(self) -> "CheckedLayout":
        plan = self.plan
        mesh, ep, expert_tp = shrink_layout(self.mesh, plan.ep, plan.expert_tp)
        room = mesh["dp"] * mesh["cp"] * mesh["tp"]
        changes: dict[str, Any] = {"expert_tp": expert_tp, "ep": ep}
        if plan.ranks_per_node:  # What spanned nodes still does.
            spans = plan.ranks_per_node < self.ranks // self.mesh["pp"]
            half, whole = largest_divisor(room, room // 2), room * mesh["dp_replicate"]
            changes["ranks_per_node"] = half if spans else whole
        if mesh["pp"] != self.mesh["pp"]:
            changes |= dict.fromkeys(_OF_A_PIPELINE[: 3 if plan.schedule in registry.NAMES else None])
        return self.replace(**mesh, **changes)
