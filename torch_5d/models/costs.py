"""What a model's segments and tokens cost, for cutting it into stages and for balancing batches."""

from typing import Any

from torch_5d.context.costs import TokenCosts
from torch_5d.core.segments import ENTRY
from torch_5d.expert.expert_formats import Form
from torch_5d.models.parts import ModelParts
from torch_5d.models.vision.cost import tower_cost
from torch_5d.pipeline.expert_cost import expert_overhead, rates_of
from torch_5d.plan import Plan

_NO_PAIRS = ("linear", "mamba", "conv", "mlp", "moe")  # In the kinds of layers whose cost has no square.


def segment_costs(parts: ModelParts, top_k: int, plan: Plan, tp: int, on_cpu: bool) -> dict[int, float]:
    """A token's multiplications in the forward pass, with what experts cost besides."""
    costs = parts.costs(top_k)
    for (name, module), count in zip(parts.experts.items(), parts.expert_counts, strict=True):
        rates = rates_of(on_cpu, (plan.param_dtype or next(module.parameters()).dtype).itemsize)
        (hidden, width), held = Form.of(module).sizes(module), count * tp / (plan.ep * plan.expert_tp)
        costs[parts.segment(name)] += expert_overhead(rates, hidden, width, min(top_k, count), held)
    if (vision := parts.vision) and vision.tokens:
        costs[ENTRY] += tower_cost(parts.model, vision.tower).of_token(plan.image_share)
    return costs


def token_costs(parts: ModelParts, config: Any, top_k: int) -> TokenCosts:
    """Before any weight is cut. Where the config says nothing of attention, it is taken to be Llama's."""
    config = config.get_text_config() if hasattr(config, "get_text_config") else config

    def setting(*names: str) -> int:
        values = (getattr(config, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    heads, size = setting("num_attention_heads"), setting("qk_head_dim", "head_dim")
    pair = heads * (size + (setting("v_head_dim") or size)) if size else 0
    pair = pair or 2 * (setting("hidden_size") or parts.head.weight.size(-1))
    sliding, chunk = setting("sliding_window") or None, setting("attention_chunk_size")
    # A token sees half of its chunk, on average.
    known = {"sliding_attention": sliding, "chunked_attention": chunk // 2 or None}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(parts.blocks)
    windows = [known.get(kind) for kind in kinds if not any(word in str(kind) for word in _NO_PAIRS)]
    blocks = sum(cost for segment, cost in parts.costs(top_k).items() if 0 < segment < parts.exit)
    token = max(round(blocks / pair / max(len(windows), 1)), 1)
    return TokenCosts(token, tuple(windows) or (1,), (heads, setting("num_key_value_heads") or heads))
