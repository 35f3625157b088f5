"""Our dispatch as torchtitan's `RoutedExperts`. Its own routers choose, node limits included."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch_remat as remat
from torch import Tensor, nn
from torchtitan.config.transform import convert_config_type
from torchtitan.distributed.spmd_types import spmd_sparse_mesh
from torchtitan.models.common.aux_loss import AuxLoss
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts, TokenChoiceTopKRouter
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from torch_5d.core.errors import PlanError
from torch_5d.titan import release
from torch_5d.titan.experts import Project, TitanExperts
from torch_5d.titan.settings import Settings


class _Gated(TitanExperts):
    module: Any

    def expert(self, rows: Tensor, weights: Tensor, project: Project) -> Tensor:
        module = self.module
        both = project(rows, module.w13.weight.flatten(1, 2)).unflatten(-1, (2, -1))
        return project(module.activation_fn(both) * weights, module.w2.weight)


class Dispatched(RoutedExperts):
    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        settings: Settings = field(default_factory=Settings)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.settings = config.settings

    def connect(self) -> None:
        """Comes after the stages are cut, since a process group cannot be copied."""
        sparse, node = spmd_sparse_mesh(), self.settings.node
        group = None if sparse is None else sparse.get_group("ep")
        self.ours = _Gated(self.w2.group_size, group, 1, node, torch.device(release.device_type()))
        self.ours.module = self

    def forward(
        self,
        x_TD: Tensor,  # torchtitan's sharding config finds these by name.
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        name, again = self.remat_region_name("dispatch"), self.remat_should_recompute("dispatch")
        return remat.region(self.ours.run, name, recompute=again)(x_TD, topk_expert_ids_TK, topk_scores_TK)


def replacing(own: Any, settings: Settings) -> Any:
    plain = {
        "config": (own, [RoutedExperts]),
        "w13": (own.w13, [GroupedLinear]),
        "w2": (own.w2, [GroupedLinear]),
        "token_dispatcher": (own.token_dispatcher, [LocalTokenDispatcher, AllToAllTokenDispatcher]),
    }
    odd = [name for name, (given, kinds) in plain.items() if type(given) not in [k.Config for k in kinds]]
    if odd := odd + ["output_postprocess"] * (own.output_postprocess is not None):
        raise PlanError(
            f"Our dispatch replaces plain routed experts, and these have another {' and '.join(odd)}. "
            "Leave out the transform that changed them."
        )
    ours = convert_config_type(own, Dispatched)
    ours.settings = settings
    return ours


def tallies(part: nn.Module) -> list[Tensor]:
    """What a stage adds up over a step, besides gradients."""
    loads = [m.tokens_per_expert_E for m in part.modules() if isinstance(m, TokenChoiceTopKRouter)]
    return loads + [m.instance_acc for m in part.modules() if isinstance(m, AuxLoss)]
