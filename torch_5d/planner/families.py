"""Reads a `ModelShape` from a config.json's values, without the seconds that transformers takes to load."""

from collections.abc import Mapping
from typing import Any

from torch_5d.config.limits import MTP_DEPTHS
from torch_5d.core.errors import PlanError
from torch_5d.core.tile_sizes import ADDING_FAMILIES
from torch_5d.planner.shape import Block, ExpertShape, Latent, ModelShape

MAX_BLOCKS = 1024
MAX_EXPERTS = 4096
MAX_SIZE = 2**24

_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_KV, _CHOSEN, _EXPERTS = "num_key_value_heads", "num_experts_per_tok", "num_local_experts"

# For each family: its defaults for `_SIZES` and for other keys, and what its blocks always have.
_FAMILIES: dict[str, tuple[tuple[int | None, ...], dict[str, Any], dict[str, Any]]] = {
    "llama": ((32, 4096, 32, 11008, 32000), {}, {}),
    "granite": ((32, 4096, 32, 11008, 32000), {}, {}),
    "granitemoe": ((32, 4096, 32, 11008, 32000), {_EXPERTS: 8, _CHOSEN: 2}, {}),
    "mistral": ((32, 4096, 32, 14336, 32000), {_KV: 8, "sliding_window": 4096}, {}),
    "mixtral": ((32, 4096, 32, 14336, 32000), {_KV: 8, _EXPERTS: 8, _CHOSEN: 2}, {}),
    "olmo": ((32, 4096, 32, 11008, 50304), {}, {"norm": "layer-fp32"}),
    "phi3": ((32, 3072, 32, 8192, 32064), {}, {"fused": True}),
    "nemotron": ((32, 6144, 48, 24576, 256000), {"hidden_act": "relu2"}, {"norm": "layer", "gated": False}),
    "qwen2": ((32, 4096, 32, 22016, 151936), {_KV: 32}, {"biases": ("qkv",)}),
    "qwen3": ((32, 4096, 32, 22016, 151936), {_KV: 32, "head_dim": 128}, {"head_norms": True}),
    "qwen3_moe": (
        (24, 2048, 32, 6144, 151936),
        {_KV: 4, _EXPERTS: 128, _CHOSEN: 8, "moe_intermediate_size": 768},
        {"head_norms": True},
    ),
    "gemma2": (
        (26, 2304, 8, 9216, 256000),
        {_KV: 4, "head_dim": 256, "sliding_window": 4096, "tie_word_embeddings": True}
        | {"hidden_act": "gelu_pytorch_tanh", "attn_logit_softcapping": 50, "final_logit_softcapping": 30},
        {"norm": "rms-fp32", "norms": 4},
    ),
    "gpt2": (
        (12, 768, 12, None, 50257),
        {"max_position_embeddings": 1024, "tie_word_embeddings": True, "hidden_act": "gelu_new"}
        | {"attention_dropout": 0.1, "resid_pdrop": 0.1},
        {"norm": "layer", "gated": False, "fused": True, "biases": ("qkv", "out", "mlp")},
    ),
    "deepseek_v3": (
        (61, 7168, 128, 18432, 129280),
        {_EXPERTS: 256, _CHOSEN: 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
        | {"n_group": 8, "topk_group": 4, "first_k_dense_replace": 3, "q_lora_rank": 1536}
        | {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
        {},
    ),
}
_ALIASES = {"num_experts": _EXPERTS, "n_routed_experts": _EXPERTS, "hidden_activation": "hidden_act"}
_GPT2 = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "attn_pdrop": "attention_dropout",
}
_IGNORED_BY = {"gpt2": ("intermediate_size", _KV, "head_dim"), "deepseek_v3": (_KV, "head_dim")}
FAMILIES = tuple(_FAMILIES)
KEYS = sorted({*_SIZES, *_ALIASES, *_GPT2, *(key for _, keys, _ in _FAMILIES.values() for key in keys)})


class _Config:
    def __init__(self, values: Mapping[str, Any], family: str) -> None:
        aliases = _GPT2 if family == "gpt2" else _ALIASES
        given = {key: value for key, value in values.items() if key not in _IGNORED_BY.get(family, ())}
        sizes, defaults, self.traits = _FAMILIES.get(family, ((None,) * len(_SIZES), {}, {}))
        self.family, self.spelling = family, {aliases[key]: key for key in given if key in aliases}
        self.values = dict(zip(_SIZES, sizes, strict=True)) | defaults
        self.values |= {aliases.get(key, key): value for key, value in given.items()}
        self.get = self.values.get

    def size(self, key: str, otherwise: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        if (value := self.get(key)) is None and otherwise is not None:
            return otherwise
        if type(value) is not int or not least <= value <= most:
            raise PlanError(
                f"The config has {self.spelling.get(key, key)}={value!r:.60}. "
                f"Use a whole number from {least} to {most:,}."
            )
        return value

    def listed(self, key: str) -> list[Any]:
        if not isinstance(value := self.get(key) or [], list):
            raise PlanError(f"The config has {key}={value!r:.60}. Use a list.")
        return value


def shape_of(values: Mapping[str, Any], name: str, **traits: Any) -> ModelShape:
    """A family that is not among `FAMILIES` is read like Llama, but for its `traits`."""
    config = _Config(values, str(values.get("model_type")))
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if heads % (kv_heads := config.size(_KV, heads)):
        raise PlanError(f"The config's {kv_heads} KV heads do not divide its {heads} heads.")
    if hidden < heads or (hidden % heads and config.family in ("llama", "gemma2", "gpt2")):
        raise PlanError(f"The config's {heads} heads do not divide its hidden size, {hidden}.")
    size, experts = config.size("head_dim", hidden // heads), _experts(config)
    biases = ("qkv", "out") * bool(config.get("attention_bias")) + ("mlp",) * bool(config.get("mlp_bias"))
    layers = config.size("num_hidden_layers", most=MAX_BLOCKS)
    fields: dict[str, Any] = {
        "blocks": tuple(
            Block(bool(experts) and _sparse(config, i), _window(config, i)) for i in range(layers)
        ),
        "key_size": size,
        "value_size": size,
        "ffn": config.size("intermediate_size", 4 * hidden),
        "vocabulary": config.size("vocab_size"),
        "tied": bool(config.get("tie_word_embeddings")),
        "positions": config.size("max_position_embeddings") if config.family == "gpt2" else 0,
        "biases": biases,
        "fused_kernels": config.family in _FAMILIES and config.family not in ("olmo", "nemotron"),
        "adds_mlp": config.family in ADDING_FAMILIES,
        "activation": str(config.get("hidden_act") or "silu"),
        "dropout": bool(config.get("resid_pdrop")),
        "dropped_scores": bool(config.get("attention_dropout")),
        "capped_scores": bool(config.get("attn_logit_softcapping")),
        "capped_logits": bool(config.get("final_logit_softcapping")),
    }
    fields["experts"] = experts if any(block.sparse for block in fields["blocks"]) else None
    fields |= _latent(config) | config.traits | traits
    return ModelShape(name=name, hidden=hidden, heads=heads, kv_heads=kv_heads, **fields)


def predictions(values: Mapping[str, Any]) -> int:
    """The layers that multi-token prediction would add."""
    config = _Config(values, "")
    return next(filter(None, (config.size(key, 0, least=0, most=MAX_BLOCKS) for key in MTP_DEPTHS)), 1)


def _latent(config: _Config) -> dict[str, Any]:
    if not config.get("kv_lora_rank"):
        return {}
    rotary = config.size("qk_rope_head_dim", least=0)
    return {
        "latent": Latent(config.size("q_lora_rank", 0, least=0), config.size("kv_lora_rank"), rotary),
        "key_size": config.size("qk_nope_head_dim") + rotary,
        "value_size": config.size("v_head_dim"),
    }


def _experts(config: _Config) -> ExpertShape | None:
    if config.family in _FAMILIES and _EXPERTS not in _FAMILIES[config.family][1]:
        return None
    if not (total := config.size(_EXPERTS, 0, least=0, most=MAX_EXPERTS)):
        return None
    width = config.size(
        "moe_intermediate_size" if config.get("moe_intermediate_size") else "intermediate_size"
    )
    shared = width * config.size("n_shared_experts", 0, least=0)
    nodes = config.size("n_group", 1, most=total)
    experts = ExpertShape(
        total,
        config.size(_CHOSEN, most=total),
        width,
        config.size("shared_expert_intermediate_size", shared, least=0),
        nodes,
        config.size("topk_group", nodes, most=nodes),
        wide_router=config.family == "deepseek_v3",
    )
    return routed(experts, nodes, experts.max_nodes)


def routed(experts: ExpertShape, nodes: int, max_nodes: int) -> ExpertShape:
    """The experts in `nodes` groups, of which a token may reach `max_nodes`."""
    if experts.total % nodes or max_nodes > nodes or max_nodes * experts.total // nodes < experts.chosen:
        raise PlanError(
            f"A token cannot take {experts.chosen} of {experts.total} experts from {max_nodes} of {nodes} "
            "equal groups. Use groups that divide the experts, and let a token reach enough of them."
        )
    return experts._replace(nodes=nodes, max_nodes=max_nodes)


def _sparse(config: _Config, layer: int) -> bool:
    dense = layer < config.size("first_k_dense_replace", 0, least=0) or layer in config.listed(
        "mlp_only_layers"
    )
    return not dense and (layer + 1) % config.size("decoder_sparse_step", 1) == 0


def _window(config: _Config, layer: int) -> int | None:
    qwen = config.family.startswith("qwen")
    if qwen and not config.get("use_sliding_window"):
        return None
    if types := config.listed("layer_types"):
        slides = types[layer % len(types)] == "sliding_attention"
    elif config.family in ("qwen2", "qwen3"):
        slides = layer >= config.size("max_window_layers", 28, least=0)
    else:
        slides = config.family != "gemma2" or layer % 2 == 0
    return (config.size("sliding_window", 4096 * qwen, least=0) or None) if slides else None
