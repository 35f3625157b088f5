"""Every causal language model type in transformers, tiny and with every weight random."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from torch_5d.models.hf.shrink import shrink

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_INDEXER = {
    "indexer_n_heads": 24,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
# What a class's default config leaves unset, or sets so that the model cannot run or has no experts.
_SETTINGS = {
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [22, 22, 20]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 8, "num_experts_per_tok": 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": _INDEXER},
    "qwen4_exp_text": _INDEXER,
    "rwkv": {"rescale_every": 2},  # so that 3 blocks are rescaled, as the stock 32 are
    "xmod": {"default_language": "en_XX"},
}


def config(model_type, **settings):
    stock = AutoConfig.for_model(model_type, **_SETTINGS.get(model_type, {}) | settings)
    small = shrink(stock, blocks=4 if model_type == "zamba" else 3, tp=2, ep=2)
    if hasattr(small, "is_decoder"):  # BERT and its kin attend both ways unless told.
        small.is_decoder = True
    return small


def build(model_type, **settings):
    """In eval mode, which turns dropout off. transformers' eager attention is the one that can do all."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        config(model_type, **settings),
        attn_implementation="eager",
        experts_implementation="eager",
        dtype=torch.float32,
    )
    with torch.no_grad():
        for name, weight in model.named_parameters():
            scale = 0.25 if weight.ndim < 2 else max(weight.size(-1), 16) ** -0.5
            weight.copy_(torch.randn_like(weight) * scale + (weight.ndim < 2 and "bias" not in name))
    return model.eval()
