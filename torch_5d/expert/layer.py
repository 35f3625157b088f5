"""A module of stacked experts, computed where its weights are.

The module is called as `experts(tokens [n, h], top_k_index [n, k], top_k_weights [n, k])`, and has
`gate_up_proj` [experts, 2 x width, h], `down_proj` [experts, h, width] and `act_fn`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from torch_5d.core import differentiable
from torch_5d.core.errors import PlanError
from torch_5d.core.layout import Cut, chunk
from torch_5d.core.mesh import Axis
from torch_5d.expert import visit
from torch_5d.expert.dispatch import AllToAll, Dispatch
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.rows import count, spread


def expert_count(module: Any, name: str) -> int:
    shapes = {key: tuple(weight.shape) for key, weight in module.named_parameters()}
    match shapes:
        case {"gate_up_proj": (e, both, h), "down_proj": down, **rest}:
            gated = not hasattr(module, "_apply_gate") or module._apply_gate.__name__ == "_default_apply_gate"
            if not rest and down == (e, h, both / 2) and callable(getattr(module, "act_fn", None)) and gated:
                return e
    raise PlanError(
        f"{name} has the parameters {shapes}. A module of experts needs gate_up_proj [experts, 2 x width, "
        "hidden], down_proj [experts, hidden, width] and nothing else, and must compute act_fn(gate) * up."
    )


def cuts(module: Any, ep: int, expert_tp: int) -> dict[str, tuple[Cut, Cut]]:
    """Each weight's cuts over ep and expert_tp. A rank may be left with no expert."""
    experts, _, width = module.down_proj.shape
    if not chunk(width, expert_tp, expert_tp - 1):
        raise PlanError(
            f"expert_tp={expert_tp} is too many for experts of width {width}. Use a divisor of it."
        )
    spread_out = Cut(0, tuple((chunk(experts, ep, rank),) for rank in range(ep)))
    own = [chunk(width, expert_tp, rank) for rank in range(expert_tp)]
    return {
        "gate_up_proj": (spread_out, Cut(1, tuple((r, range(width + r.start, width + r.stop)) for r in own))),
        "down_proj": (spread_out, Cut(2, tuple((r,) for r in own))),
    }


@dataclass
class Shared:
    """Takes the place of the `forward` of shared experts, which the model calls next on the same tokens."""

    module: nn.Module
    inner: Callable[[Tensor], Tensor]

    @torch.compiler.disable
    def __call__(self, x: Tensor) -> Tensor:
        here = visit.current()
        return here.early.pop(self.module).view_as(x) if here and self.module in here.early else self.inner(x)


@dataclass
class Forward:
    """Takes the place of the module's `forward`. Make it while the module's weights are whole."""

    module: Any
    group: ProcessGroup
    device: torch.device
    ranks_per_node: int
    expert_tp: int = 1
    layer: int = 0
    repeated: Axis | None = None  # the tensor axis, if each of its ranks has every token
    capacity_factor: float | None = None
    shared: Shared | None = None

    def __post_init__(self) -> None:
        self.experts, ep = len(self.module.down_proj), self.group.size() // self.expert_tp
        self.own = chunk(self.experts, ep, self.group.rank() // self.expert_tp)
        owner = torch.arange(self.experts, device=self.device) // len(chunk(self.experts, ep, 0))
        self.dispatch: Dispatch | None = None
        if self.group.size() > 1:
            self.dispatch = AllToAll(self.group, owner, self.expert_tp, self.ranks_per_node)

    def _compute(self, x: Tensor, experts: Tensor, weights: Tensor, pairs: int | None) -> Tensor:
        """Each token's weighted sum over those of its experts that are here."""
        module, here = self.module, len(self.own)
        local = experts.flatten() - self.own.start
        local = local.masked_fill((local < 0) | (local >= here), here)
        order = local.argsort(stable=True)[:pairs]
        ends = count(local, here + 1)[:-1].cumsum(0, dtype=torch.int32)
        copies = spread(order // experts.size(1), len(x))
        gate, up = grouped_linear(copies(x), module.gate_up_proj, ends).chunk(2, dim=-1)
        # Weighting before the second matmul spares keeping its output for the router's gradient.
        hidden = (module.act_fn(gate) * up * weights.flatten()[order, None]).to(x.dtype)
        return grouped_linear(hidden, module.down_proj, ends, then=copies.adjoint)

    def _over_capacity(self, experts: Tensor, real: Tensor, factor: float) -> Tensor:
        """The choices of real tokens that come too late for their expert."""
        chosen = experts.new_zeros(len(experts), self.experts).scatter_(1, experts, 1) * real
        capacity = (real.sum() * (factor * experts.size(1) / self.experts)).ceil()
        return (chosen.cumsum(0).gather(1, experts) > capacity) & real

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        here, tp, experts = visit.current(), self.repeated, top_k_index
        if here is not None:
            real, counts = here.real.reshape(-1, 1), here.first and not (tp and tp.rank)
            if counts:
                here.tally.load[self.layer, : self.experts] += count(experts, self.experts, real)
            if self.capacity_factor:
                late = self._over_capacity(experts, real, self.capacity_factor)
                experts = experts.masked_fill(late, self.experts)
                here.tally.dropped += late.sum() * counts
        x, weights = hidden_states, top_k_weights
        if tp is not None:
            padded = (F.pad(z, (0, 0, 0, -len(z) % tp.size)) for z in (x, experts, weights))
            x, experts, weights = (z.chunk(tp.size)[tp.rank] for z in padded)
        if self.dispatch is None:
            kept = int((experts < self.experts).sum()) if self.capacity_factor else None
            y = self._compute(x, experts, weights, kept)
        else:
            wait = self.dispatch.start(x, experts, weights)
            if self.shared and here:
                here.early[self.shared.module] = self.shared.inner(hidden_states)
            arrived = wait()
            y = arrived.combine(self._compute(*arrived[:4]))
        return y if tp is None else differentiable.gather(tp.group)(y)[: len(hidden_states)]
