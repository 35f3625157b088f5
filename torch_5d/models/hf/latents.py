"""Lets MLA's latents reach attention unexpanded, so that they travel in place of keys and values."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from torch_5d.core import hf_compat, linear
from torch_5d.core.patch import Change, is_from
from torch_5d.models.hf import fused_kernels
from torch_5d.models.hf.adapter import OURS, unexpanded
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan


def changes(parts: ModelParts, plan: Plan, sizes: Mapping[str, int], in_fp8: Collection[str]) -> list[Change]:
    """For the layers whose expansion is one plain matmul, which attention can do for any rank's tokens."""
    if sizes["cp"] == 1 or plan.context not in ("ring", "all-gather"):
        return []
    latent = [module for module in parts.model.modules() if hasattr(module, "kv_b_proj")]
    stock = [module for module in latent if fused_kernels.is_unchanged(module, "forward", "expand_kv")]
    fused_kernels.warn_of_unrecognised(
        [module for module in stock if not _expands_as_deepseek(type(module))],
        "context parallelism sends its keys and values in place of the smaller latents",
    )
    return [
        (vars(module), "expand_kv", unexpanded)
        for name, module in parts.model.named_modules()
        if _expands_for_attention_alone(module)
        and _is_plain(module.kv_b_proj, sizes["tp"])
        and f"{name}.kv_b_proj" not in in_fp8
        # Outside a region, a tensor-parallel layer gathers its own input.
        and (sizes["tp"] == 1 or name in parts.tensor.regions)
    ]


def _expands_for_attention_alone(module: Any) -> bool:
    """Whether it expands as DeepSeek-V3 does, and hands the results to our attention and nothing else."""
    return (
        _expands_as_deepseek(type(module))
        and not vars(module).keys() & {"forward", "expand_kv"}
        and hf_compat.attention(module.config) == OURS
    )


def _expands_as_deepseek(kind: Any) -> bool:
    if not hasattr(kind, "expand_kv") or not is_from(kind.forward, ("transformers.", "kernels.")):
        return False
    if (expansion := hf_compat.deepseek_expansion()) is None:
        return False
    own, known = kind.expand_kv.__code__, expansion.__code__
    source = inspect.getsource(kind.forward)
    same = (own.co_code, own.co_names) == (known.co_code, known.co_names)
    return same and source.count("key_states") == source.count("value_states") == 2


def _is_plain(up: Any, tp: int) -> bool:
    """Also whether a latent is smaller than what a tensor rank makes of it."""
    return linear.is_plain(up) and up.bias is None and up.in_features * tp < up.out_features
