"""A module of stacked experts, computed where its weights are.

The module is called as `experts(tokens [n, h], top_k_index [n, k], top_k_weights [n, k])`. As in
transformers, an index equal to the number of experts is a dropped choice.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from torch_5d.core import hf_compat, operators
from torch_5d.core.comm import autograd_collectives
from torch_5d.core.gradients import Accumulator, accumulator_of
from torch_5d.core.mesh import Axis
from torch_5d.core.operators import Operator, Options
from torch_5d.expert import moe_context
from torch_5d.expert.expert_formats import Form
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.permute import Permutation
from torch_5d.expert.routed import RoutedExperts
from torch_5d.expert.token_copies import RowMap, count, scale_rows

Factors = Callable[[str], list[tuple[Tensor, Tensor, float]]]  # of a weight's low-rank updates


class SharedExperts:
    """Shared experts that the model calls right after the routed ones, on the same tokens."""

    def __init__(self, inner: Callable[[Tensor], Tensor]) -> None:
        self.inner = inner
        self.early: Tensor | None = None  # their result. No other microbatch runs before it is taken

    def forward(self, x: Tensor) -> Tensor:
        early, self.early = self.early, None
        return self.inner(x) if early is None else early.view_as(x)


class _StackedWeight:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.handle = module, name, operators.handle(self)

    def accumulator(self) -> Accumulator | None:
        return accumulator_of(getattr(self.module, self.name))


class StackedExperts(RoutedExperts):
    """Its `forward` takes the place of the module's. Make it while the module's weights are whole.

    Args:
        layer: The module's place among the model's layers of experts, if it runs in a stage of ours. Then
            its load is counted, and its weights have `Accumulator`s.
        repeated: The tensor axis, if each of its ranks has every token.
    """

    def __init__(
        self,
        module: Any,
        group: ProcessGroup | None,
        device: torch.device,
        ranks_per_node: int,
        *,
        expert_tp: int = 1,
        layer: int | None = None,
        repeated: Axis | None = None,
        capacity_factor: float | None = None,
        shared: SharedExperts | None = None,
        factors: Factors | None = None,
    ) -> None:
        super().__init__(len(module.down_proj), group, expert_tp, ranks_per_node, device)
        self.module, self.form, self.shared, self.factors = module, Form.of(module), shared, factors
        self.layer, self.in_stage, self.capacity_factor = layer, layer is not None, capacity_factor
        self.parts, self.part = (repeated.size, repeated.rank) if repeated else (1, 0)
        self.gather = autograd_collectives.gather(repeated.group) if repeated else None
        names = (self.form.up, "down_proj") if self.in_stage else ()
        self.owners = {name: _StackedWeight(module, name) for name in names}
        self.handle = operators.handle(self)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, experts, weights = hidden_states, top_k_index, top_k_weights
        if self.in_stage:
            (experts,) = _CountLoad.run(self, (), experts)
        if self.dispatch is None:
            # Leaving dropped choices out would wait for the device, to learn how many rows remain.
            weights = weights.masked_fill(experts == self.experts, 0)
            experts = top_k_index.clamp(max=self.experts - 1)
        if self.gather is not None:
            padded = [F.pad(z, (0, 0, 0, -z.size(0) % self.parts)) for z in (x, experts, weights)]
            x, experts, weights = [z.unflatten(0, (self.parts, -1))[self.part] for z in padded]
        finish = self.start(x, experts, weights)
        early = None if self.shared is None else self.shared.inner(hidden_states)
        y = finish()
        if self.gather is not None:
            y = self.gather(y)[: hidden_states.size(0)]  # [n/tp, h] -> [n, h]
        if self.shared is not None:
            self.shared.early = early
        return y

    def compute(self, rows: Tensor, permutation: Permutation) -> Tensor:
        module, form, (tokens, weights, experts, ends) = self.module, self.form, permutation
        hidden = self._linear(rows, form.up, ends, copied=tokens)
        by_expert = permutation.by_expert() if form.biased else None
        if by_expert is not None:
            hidden = hidden + by_expert.copy(getattr(module, f"{form.up}_bias"))
        hidden = form.activate(module, hidden)
        if not (form.biased or form.normed):
            # Weighting before the second matmul spares keeping its output for the router's gradient.
            return self._linear(scale_rows(hidden, weights).to(rows.dtype), "down_proj", ends, tokens)
        y = self._linear(hidden.to(rows.dtype), "down_proj", ends)
        if by_expert is not None:
            y = y + by_expert.copy(module.down_proj_bias)
        if form.normed:
            y = hf_compat.apply_post_expert_norm(module, y, experts)
        return tokens.sum(scale_rows(y, weights).to(rows.dtype))

    def _linear(
        self, x: Tensor, name: str, ends: Tensor, summed: RowMap | None = None, copied: RowMap | None = None
    ) -> Tensor:
        weight, transposed = getattr(self.module, name), self.form.transposed
        owner = self.owners.get(name)
        y = grouped_linear(x, weight, ends, summed, copied=copied, transposed=transposed, owner=owner)
        for left, right, scale in self.factors(name) if self.factors else ():
            factors = (left, right) if transposed else (right, left)
            first, second = [z[self.own.start : self.own.stop].contiguous() for z in factors]
            low = grouped_linear(x, first, ends, transposed=transposed) * scale
            y = y + grouped_linear(low, second, ends, summed, transposed=transposed)
        return y

    def over_capacity(self, experts: Tensor, real: Tensor, factor: float) -> Tensor:
        """The choices of real tokens that come too late for their expert."""
        chosen = experts.new_zeros(len(experts), self.experts + 1).scatter_(1, experts, 1) * real
        capacity = (real.sum() * (factor * experts.size(1) / self.experts)).ceil()
        return (chosen.cumsum(0).gather(1, experts) > capacity) & real & (experts < self.experts)


class _CountLoad(Operator):
    """Adds [n, k] choices to the statistics, and returns them. A dropped one is the number of experts."""

    label = "count_load"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        return tensors

    @staticmethod
    def forward(ctx: Any, owner: StackedExperts, _: Options, experts: Tensor) -> tuple[Tensor]:
        here = moe_context.current()
        if here is None:
            return (experts.clone(),)
        copies, counts = here.given.copies[:, None], here.first and owner.part == 0
        if counts:
            load = here.tally.load[owner.layer]
            load[: owner.experts].add_(count(experts, owner.experts + 1, copies)[:-1])
        if not owner.capacity_factor:
            return (experts.clone(),)
        late = owner.over_capacity(experts, copies > 0, owner.capacity_factor)
        if counts:
            here.tally.dropped += late.sum()
        return (experts.masked_fill(late, owner.experts),)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, None, None]:
        return None, None, None
