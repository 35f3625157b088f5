"""Tiny models with every weight random, and batches for them."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_COMMON = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_FAMILIES = {
    "llama": {},
    "qwen3": {"head_dim": 8, "tie_word_embeddings": True},
    "gpt2": {"n_inner": 24, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "first_k_dense_replace": 1,
        "n_routed_experts": 8,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 8,
        "q_lora_rank": 12,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 4,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
    },
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 4,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 2.0,
    },
    "granite": {"logits_scaling": 4.0, "embedding_multiplier": 3.0, "attention_multiplier": 0.3},
    "granitemoe": {"num_local_experts": 4, "num_experts_per_tok": 2, "logits_scaling": 2.0},
    "mistral": {"sliding_window": 5},
    "phi3": {},
    "qwen2": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
MOE = ("mixtral", "deepseek_v3")
MAIN = ("llama", "qwen3", "gpt2", *MOE)


def config(family, **overrides):
    settings = _COMMON | _FAMILIES[family] | overrides
    if family == "gpt2":
        del settings["num_key_value_heads"], settings["intermediate_size"]
    return AutoConfig.for_model(family, **settings)


def randomise(model):
    """Norms of ones and biases of zeros would hide a swap or a missing sum."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.copy_(noise * 0.25 + (tensor.ndim < 2 and "bias" not in name))
    return model


def tiny(family, **overrides):
    # transformers' sdpa cannot cap scores, and its grouped experts take no odd width.
    attention = "eager" if family == "gemma2" else "sdpa"
    model = AutoModelForCausalLM.from_config(
        config(family, **overrides), attn_implementation=attention, experts_implementation="eager"
    )
    return randomise(model)


def batch(seed=0, rows=8, length=11, vocabulary=37):
    """Rows count very different numbers of labels, and the second none."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(vocabulary, (rows, length), generator=generator)
    counted = torch.rand(rows, length, generator=generator) < torch.linspace(1, 0.2, rows)[:, None]
    counted[1:2] = False
    return {"input_ids": ids, "labels": ids.masked_fill(~counted, -100)}


def packed(seed=0, rows=4, length=13):
    """Row i has documents of i + 3 tokens, which end inside and between the ranks' shares."""
    positions = torch.stack([torch.arange(length) % (row + 3) for row in range(rows)])
    return {"input_ids": batch(seed, rows, length)["input_ids"], "position_ids": positions}


def padded(seed=0, rows=4, length=13):
    """Padding on the right, on the left, on both sides and nowhere."""
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[0, -4:] = mask[1, :5] = mask[2, :2] = mask[2, -1:] = 0
    return {"input_ids": batch(seed, rows, length)["input_ids"], "attention_mask": mask}
