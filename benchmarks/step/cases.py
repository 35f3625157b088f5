"""What is measured: models, layouts, and the cases that `make bench` runs."""

from typing import NamedTuple

import torch
from transformers import AutoConfig, LlamaForCausalLM, Qwen3MoeForCausalLM


def sizes(layers, hidden, ffn, heads, kv_heads, vocabulary, model_type="llama", **others):
    config = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn}
    config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 64}
    config |= {"vocab_size": vocabulary, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5}
    return config | {"model_type": model_type, "use_cache": False} | others


_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "norm_topk_prob": True}
MODELS = {
    "smollm2": sizes(30, 576, 1536, 9, 3, 49152, tie_word_embeddings=True),
    "wide": sizes(4, 1024, 2816, 16, 4, 2048),
    "moe": sizes(4, 512, 1024, 8, 2, 8192, "qwen3_moe", **_EXPERTS),
    "long": sizes(4, 256, 768, 4, 2, 8192),
}
DTYPES, LINKS = {"fp32": torch.float32, "bf16": torch.bfloat16}, ("loopback", "limited")
RANKS, LENGTH = 2, 512


class Case(NamedTuple):
    model: str
    layout: str
    tokens: int  # a step
    precision: str
    links: tuple[str, ...] = ("loopback",)
    compiled: bool = False

    @property
    def possible(self):
        """One long row cannot be shared out as data or microbatches."""
        if self.model == "long":
            return self.layout in ("tp", "cp")
        return self.layout != "ep" or self.model == "moe"

    @property
    def dtype(self):
        return DTYPES[self.precision]

    @property
    def config(self):
        return AutoConfig.for_model(**MODELS[self.model])

    @property
    def zero(self):
        """cp and ep shard their weights too."""
        return {"zero1": 1, "zero2": 2, "tp": 0, "pp": 0}.get(self.layout, 3)

    @property
    def data_ranks(self):
        return 1 if self.layout in ("tp", "cp", "pp") else RANKS

    @property
    def length(self):
        return self.tokens if self.model == "long" else LENGTH

    @property
    def microbatches(self):
        """ZeRO-1 and 2 differ only from two on. SmolLM2's 30 layers leave room for 2,048 tokens at once."""
        if self.layout == "pp":
            return 4 if self.tokens <= 2048 else 8
        return max(self.tokens // 2048 if self.model == "smollm2" else 1, 2 if self.zero in (1, 2) else 1)

    def build(self):
        torch.manual_seed(0)
        return (Qwen3MoeForCausalLM if self.model == "moe" else LlamaForCausalLM)(self.config)

    def ids(self):
        seeded, shape = torch.Generator().manual_seed(1), (self.tokens // self.length, self.length)
        return torch.randint(MODELS[self.model]["vocab_size"], shape, generator=seeded)

    def rows(self, rank):
        """What a rank reads."""
        return self.ids().chunk(self.data_ranks)[rank % self.data_ranks]


# Each model meets both batch sizes, precisions and links. So does each layout, but that ZeRO's stages share.
SUITE = [
    Case("smollm2", "zero3", 2048, "bf16", LINKS),
    Case("smollm2", "zero1", 2048, "fp32"),
    Case("smollm2", "pp", 2048, "bf16"),
    Case("smollm2", "cp", 8192, "bf16"),
    Case("wide", "zero1", 2048, "bf16", LINKS),
    Case("wide", "zero2", 2048, "fp32"),
    Case("wide", "zero3", 8192, "bf16"),
    Case("wide", "tp", 2048, "bf16", LINKS),
    Case("wide", "tp", 8192, "bf16"),
    Case("wide", "pp", 2048, "fp32", LINKS),
    Case("wide", "pp", 2048, "bf16"),
    Case("moe", "ep", 2048, "fp32", LINKS),
    Case("moe", "ep", 8192, "bf16"),
    Case("moe", "zero2", 8192, "bf16", LINKS),
    Case("moe", "pp", 8192, "bf16"),
    Case("long", "cp", 2048, "bf16", LINKS),
    Case("long", "cp", 8192, "fp32"),
    Case("long", "tp", 8192, "fp32", LINKS),
]
# Compiling every contender takes longer than timing it. So each layout has one small case, for any CPU.
COMPILED_SUITE = [
    Case("wide", "zero2", 2048, "fp32", LINKS),
    Case("wide", "tp", 2048, "fp32", LINKS),
    Case("wide", "pp", 2048, "fp32", LINKS),
    Case("moe", "ep", 2048, "fp32", LINKS),
    Case("long", "cp", 2048, "fp32", LINKS),
]
