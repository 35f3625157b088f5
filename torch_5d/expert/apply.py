"""Has a model's routers and experts run over the mesh."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from torch_5d.core.mesh import Axes
from torch_5d.expert import balance, layer
from torch_5d.expert.balance import Routed
from torch_5d.expert.tiled import ExpertTiles


@dataclass
class MoELayer:
    """One layer of experts."""

    experts: nn.Module
    shared: nn.Module | None  # known to be called next, on the same tokens
    routed: Routed | None  # None if its router needs nothing of us
    factors: layer.Factors | None = None
    added: bool = False  # as `TokenTiles` has it


def apply(
    mixtures: Sequence[MoELayer], axes: Axes, ranks_per_node: int, sequence_parallel: bool, recomputed: bool
) -> None:
    """Comes after the tensor plan, whose changes to shared experts it wraps.

    `recomputed` says that blocks are, whole.
    """
    repeated = None if sequence_parallel or axes.tp.size == 1 else axes.tp
    for index, mixture in enumerate(mixtures):
        shared = None
        if mixture.shared is not None and axes.dispatch.size > 1:
            shared = layer.SharedExperts(mixture.shared.forward)
            vars(mixture.shared)["forward"] = shared.forward
        if (routed := mixture.routed) is not None:
            sequence = axes.cp if repeated else axes.along("sequence", "cp", "tp")
            vars(routed.module)["forward"] = balance.BalancedRouter(
                routed, sequence, repeated.size if repeated else 1
            ).forward
        stacked = layer.StackedExperts(
            mixture.experts,
            axes.dispatch.group,
            axes.device,
            ranks_per_node,
            expert_tp=axes.expert.cuts[1].size,
            layer=index,
            repeated=repeated,
            capacity_factor=routed.routing.capacity_factor if routed else None,
            shared=shared,
            factors=mixture.factors,
        )
        stacked.tiles = ExpertTiles(stacked, axes.expert.cuts[1].size, recomputed, mixture.added)
        vars(mixture.experts)["forward"] = stacked.forward
