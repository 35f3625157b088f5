"""Our attention as an `InnerAttention`.

torchtitan allows head-tail order only to subclasses of its all-gather attention, so the rings are such.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.attention import FlexInnerAttention, VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan.models.common.attention.cp_mla import AllGatherKVMLAFlexAttention
from torchtitan.models.common.attention.mla import MLAAttention

from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core.errors import PlanError
from torch_5d.titan.settings import Settings


def _tokens(config: Any, positions: Tensor, **_: Any) -> Tokens:
    """A microbatch is one row, in which position 0 starts a document."""
    documents = positions.cpu().eq(0).cumsum(0)[None]
    return config.settings.tokens(spmd_mesh_group("cp"), len(positions), documents)


class InnerAttentionBase(FlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(FlexInnerAttention.Config):
        settings: Settings = field(default_factory=Settings)
        build_attention_metadata = _tokens

    def forward(
        self,
        q_THK: Tensor,  # torchtitan's sharding config finds these three by name.
        k_THK: Tensor,
        v_THV: Tensor,
        *,
        attention_metadata: Tokens,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q_THK, k_THK, v_THV))
        return attend(q, k, v, attention_metadata, scale=scale)[0].transpose(0, 1)


def _whole(attention_metadata: Tokens, *, permutation: Tensor | None) -> Tokens:
    return attention_metadata


class Ring(AllGatherKVFlexInnerAttention):
    @dataclass(kw_only=True, slots=True)
    class Config(AllGatherKVFlexInnerAttention.Config):
        settings: Settings = field(default_factory=Settings)
        build_attention_metadata = _tokens

    forward = InnerAttentionBase.forward
    prepare_cp_metadata = staticmethod(_whole)


class LatentRing(AllGatherKVMLAFlexAttention):
    """Expands this rank's latents to keys and values, which an inner `InnerAttentionBase` passes round."""

    @dataclass(kw_only=True, slots=True)
    class Config(AllGatherKVMLAFlexAttention.Config):
        pass

    forward = MLAAttention.forward
    prepare_cp_metadata = staticmethod(_whole)


def replacing(own: Any, settings: Settings, sharded: bool) -> Any:
    """The config that takes the place of an attention layer's `inner_attention`."""
    if type(own) is MLAAttention.Config:
        return (LatentRing if sharded else MLAAttention).Config(
            wkv_b=own.wkv_b,
            packed_kv_head_dim=own.packed_kv_head_dim,
            inner_attention=replacing(own.inner_attention, settings, False),
            sharding_config=own.sharding_config,
        )
    causal = getattr(own, "window_size", (-1, 0)) == (-1, 0)
    if type(own) not in (FlexInnerAttention.Config, VarlenInnerAttention.Config) or not causal:
        raise PlanError(
            f"The ring replaces plain causal flex or varlen attention, not {type(own).__qualname__}. "
            "Leave out torchtitan's ContextParallelTransform."
        )
    return (Ring if sharded else InnerAttentionBase).Config(
        settings=settings, sharding_config=own.sharding_config
    )
