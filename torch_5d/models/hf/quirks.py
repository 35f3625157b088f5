"""What single families in transformers do that a stage could not repeat: replaced, or else refused."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat, hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change

_CACHED = "max_seq_len_cached"
_TUNED, _TUNED_BY_US = "attn_temperature_tuning", "has_temperature"


def refuse_unsupported(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if rate := vars(module).get("layerdrop"):
            raise PlanError(f"{name} skips blocks at random (layerdrop={rate}). Set that to 0 in the config.")
        if _is_rwkv(module) and _rescales(module):
            raise PlanError(f"{name} rescales its weights in eval mode. Load it with rescale_every=0.")
        if vars(module).get("attention_type") == "block_sparse":
            raise PlanError(
                f"{name} replaces its block-sparse attention modules when a sequence is short. "
                'Load it with attention_type="original_full".'
            )


def declare_experts(model: nn.Module) -> None:
    """Says of Llama 4's experts what other classes say of theirs. The model reads neither attribute."""
    for module in filter(_is_llama4_moe, model.modules()):
        vars(module.experts).update(has_gate=True, is_transposed=True)


def changes(model: Any) -> list[Change]:
    found: list[Change] = []
    for module in model.modules():
        if _is_llama4_moe(module) and any("has_gate" in vars(x) for x in module.experts.modules()):
            found.append((vars(module), "forward", partial(_top_expert_only, module)))
        if _is_rwkv(module) and not _rescales(module):
            found.append((vars(module), hf_compat.RWKV_RESCALE, partial(_without_rescaling, module)))
        if hasattr(type(module), hf_compat.GEMMA_LAST_TOKENS):
            found.append((vars(module), hf_compat.GEMMA_LAST_TOKENS, _all_tokens))
        if "dynamic" in str(vars(module).get("rope_type")) and "original_max_seq_len" in vars(module):
            found.append((vars(module), "forward", partial(_without_cached_table, module, module.forward)))
    return found


def without_counting(model: nn.Module) -> list[Change]:
    """Llama 4 scales queries by their places in the row. Our attention does, by those in their documents."""
    tuned = [m for m in model.modules() if vars(m).get(_TUNED) and not vars(m).get("use_rope", True)]
    return [(vars(module), key, x) for module in tuned for key, x in ((_TUNED, False), (_TUNED_BY_US, True))]


def temperature(attention: Any) -> Callable[[Tensor], Tensor] | None:
    if not getattr(attention, _TUNED_BY_US, False):
        return None
    return lambda places: 1 + attention.attn_scale * ((places + 1) / attention.floor_scale).floor().log1p()


def _is_llama4_moe(module: Any) -> bool:
    return type(module).__name__ == "Llama4TextMoe" and module.top_k == 1


def _is_rwkv(module: nn.Module) -> bool:
    return "layers_are_rescaled" in vars(module)


def _rescales(rwkv: Any) -> bool:
    return 0 < rwkv.config.rescale_every < len(rwkv.blocks)


def _top_expert_only(moe: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """Llama 4 gives every token to every expert, times a score that is zero for all but one."""
    x = hidden_states.flatten(0, -2)
    scores, logits = moe.router(x)
    chosen = logits.topk(1).indices
    score = scores.gather(1, chosen)
    return moe.shared_expert(x) + moe.experts(x * score, chosen, torch.ones_like(score)), logits


def _all_tokens(*arguments: Any, **_: Any) -> tuple[Any, ...]:
    """All logits are wanted, and even a slice of everything would be work between blocks."""
    return arguments[:4]


def _without_rescaling(module: Any) -> None:
    """RWKV divides its first `rescale_every` blocks' weights by 1, and a stage may not hold them."""
    module.layers_are_rescaled = not module.training


def _without_cached_table(module: Any, forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamic RoPE keeps the table of the longest sequence so far: one for each kind of layer, by prefix."""
    for key in [key for key in vars(module) if key.endswith(_CACHED)]:
        prefix = key.removesuffix(_CACHED)
        if vars(module)[key] is not module.original_max_seq_len:
            vars(module)[key] = module.original_max_seq_len
            compat.buffers(module)[f"{prefix}inv_freq"] = getattr(module, f"{prefix}original_inv_freq")
    return forward(*args, **kwargs)
