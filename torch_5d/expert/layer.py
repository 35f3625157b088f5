"""A module of stacked experts, computed where its weights are.

The module is called as `experts(tokens [n, h], top_k_index [n, k], top_k_weights [n, k])`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from torch_5d.core import differentiable
from torch_5d.core.differentiable import Transfer
from torch_5d.core.layout import chunk
from torch_5d.core.mesh import Axis
from torch_5d.expert import visit
from torch_5d.expert.dispatch import AllToAll, Dispatch
from torch_5d.expert.form import Form
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.rows import count, spread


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
    factors: Callable[[str], list[tuple[Tensor, Tensor, float]]] | None = (
        None  # of a weight's low-rank updates
    )

    def __post_init__(self) -> None:
        self.form = Form.of(self.module)
        self.experts, ep = len(self.module.down_proj), self.group.size() // self.expert_tp
        self.own = chunk(self.experts, ep, self.group.rank() // self.expert_tp)
        owner = torch.arange(self.experts, device=self.device) // len(chunk(self.experts, ep, 0))
        self.dispatch: Dispatch | None = None
        if self.group.size() > 1:
            self.dispatch = AllToAll(self.group, owner, self.expert_tp, self.ranks_per_node)

    def _compute(self, x: Tensor, experts: Tensor, weights: Tensor, pairs: int | None) -> Tensor:
        """Each token's weighted sum over those of its experts that are here."""
        module, form, here = self.module, self.form, len(self.own)
        local = experts.flatten() - self.own.start
        local = local.masked_fill((local < 0) | (local >= here), here)
        order = local.argsort(stable=True)[:pairs]
        ends = count(local, here + 1)[:-1].cumsum(0, dtype=torch.int32)
        copies = spread(order // experts.size(1), len(x))
        hidden, weights = self._linear(copies(x), form.up, ends), weights.flatten()[order, None]
        if form.biased:
            hidden = hidden + getattr(module, f"{form.up}_bias")[local[order]]
        hidden = form.activate(module, hidden, once=visit.current() is not None)
        if not (form.biased or form.normed):
            # Weighting before the second matmul spares keeping its output for the router's gradient.
            return self._linear((hidden * weights).to(x.dtype), "down_proj", ends, copies.adjoint)
        y = form.finish(module, self._linear(hidden.to(x.dtype), "down_proj", ends), local[order])
        return copies.adjoint((y * weights).to(x.dtype))

    def _linear(self, x: Tensor, name: str, ends: Tensor, then: Transfer | None = None) -> Tensor:
        transposed, own = self.form.transposed, slice(self.own.start, self.own.stop)
        y = grouped_linear(x, getattr(self.module, name), ends, then, transposed)
        for left, right, scale in self.factors(name) if self.factors else ():
            first, second = (z[own].contiguous() for z in ((left, right) if transposed else (right, left)))
            low = grouped_linear(x, first, ends, None, transposed) * scale
            y = y + grouped_linear(low, second, ends, then, transposed)
        return y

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
