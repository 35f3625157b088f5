"""A module of stacked experts, computed where its weights are.

The module is called as `experts(tokens [n, h], top_k_index [n, k], top_k_weights [n, k])`, and has
`gate_up_proj` [experts, 2 x width, h], `down_proj` [experts, h, width] and `act_fn`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from torch_5d.core import differentiable
from torch_5d.core.errors import PlanError
from torch_5d.core.layout import Cut, chunk
from torch_5d.core.mesh import Axes, Axis
from torch_5d.core.patch import Change
from torch_5d.expert.dispatch import AllToAll, node_size
from torch_5d.expert.grouped import grouped_linear
from torch_5d.expert.rows import count, spread

_TALLY: ContextVar[tuple[Tensor, Tensor] | None] = ContextVar("tally", default=None)


@contextlib.contextmanager
def counting(load: Tensor, real: Tensor) -> Iterator[None]:
    """Adds the choices of the `real` tokens to `load` [layers, experts]. Recomputation runs outside it."""
    token = _TALLY.set((load, real))
    try:
        yield
    finally:
        _TALLY.reset(token)


def expert_count(module: Any, name: str) -> int:
    shapes = {key: tuple(weight.shape) for key, weight in module.named_parameters()}
    match shapes:
        case {"gate_up_proj": (e, both, h), "down_proj": down, **rest}:
            if not rest and down == (e, h, both / 2) and callable(getattr(module, "act_fn", None)):
                return e
    raise PlanError(
        f"{name} has the parameters {shapes}. A module of experts needs gate_up_proj [experts, 2 x width, "
        "hidden], down_proj [experts, hidden, width], an act_fn and nothing else."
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


class Forward:
    """Takes the place of the module's `forward`.

    `repeated` is the tensor axis when each of its ranks has every token: they then take a share each.
    """

    def __init__(
        self,
        module: nn.Module,
        group: ProcessGroup,
        device: torch.device,
        *,
        experts: int,
        layer: int = 0,
        expert_tp: int = 1,
        ranks_per_node: int = 1,
        repeated: Axis | None = None,
    ) -> None:
        self.module: Any = module
        self.layer, self.experts, self.repeated = layer, experts, repeated
        ep = group.size() // expert_tp
        self.own = chunk(experts, ep, group.rank() // expert_tp)
        owner = torch.arange(experts, device=device) // len(chunk(experts, ep, 0))
        self.dispatch = None
        if group.size() > 1:
            self.dispatch = AllToAll(group, owner, expert_tp, node_size(group, ranks_per_node))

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

    def _routed(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        if self.dispatch is None:
            return self._compute(x, experts, weights, None)
        return self.dispatch(x, experts, weights, self._compute)

    @torch.compiler.disable
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if tally := _TALLY.get():
            load, real = tally
            load[self.layer] += count(top_k_index, load.size(1), real.reshape(-1, 1))
        inputs = (hidden_states, top_k_index, top_k_weights)
        if (tp := self.repeated) is None:
            return self._routed(*inputs)
        tokens = len(hidden_states)
        shares = [F.pad(x, (0, 0, 0, -tokens % tp.size)).chunk(tp.size)[tp.rank] for x in inputs]
        return differentiable.gather(tp.group)(self._routed(*shares))[:tokens]


def changes(modules: Sequence[Any], axes: Axes, ranks_per_node: int, sequence_parallel: bool) -> list[Change]:
    """What has each module of experts computed where its weights will be."""
    options: dict[str, Any] = {
        "expert_tp": axes.expert.cuts[1].size,
        "ranks_per_node": ranks_per_node,
        "repeated": None if sequence_parallel or axes.tp.size == 1 else axes.tp,
    }
    group, device = axes.dispatch.group, axes.device
    return [
        (
            vars(module),
            "forward",
            Forward(module, group, device, experts=len(module.down_proj), layer=i, **options),
        )
        for i, module in enumerate(modules)
    ]
