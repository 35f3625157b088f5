import itertools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from torch_5d.weights.boxes import extent
from torch_5d.weights.sources import open_source

# Eleven experts, so that their numbers sort differently as text.
FAMILIES = {
    "llama": {"pad_token_id": 3, "tie_word_embeddings": True},
    "qwen3": {"head_dim": 16, "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
    "gpt2": {},
    "gemma2": {"head_dim": 16},
    "mixtral": {"num_local_experts": 11},
    "granitemoe": {"num_local_experts": 11},
    "qwen3_moe": {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 24},
    "deepseek_v3": {
        "n_routed_experts": 11,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 24,
        "q_lora_rank": 16,
        "kv_lora_rank": 16,
        "num_key_value_heads": 4,
    },
}


def build(family, device="meta", **changes):
    sizes = {"vocab_size": 101, "hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, **sizes | FAMILIES.get(family, {}) | changes)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config)


def tensors(model):
    return dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )


def read(model, weights=None, seed=0, parts=1):
    """Every tensor of the model, assembled from `parts` boxes along each dimension."""
    source = open_source(model, weights, seed)
    values = {}
    for name, tensor in tensors(model).items():
        values[name] = torch.full(tensor.shape, 77, dtype=tensor.dtype)
        cuts = [[slice(n * i // parts, n * (i + 1) // parts) for i in range(parts)] for n in tensor.shape]
        for box in itertools.product(*cuts):
            source.fill(name, box, values[name][box])
    return values


def read_box(model, name, box):
    out = torch.empty(extent(box))
    open_source(model, None, 0).fill(name, box, out)
    return out


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
