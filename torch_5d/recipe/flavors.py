"""torchtitan 0.2's `model.name` and `model.flavor`, as the values of the equal transformers config."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch_5d.core.errors import suggest
from torch_5d.recipe.errors import InputError

Values = dict[str, Any]
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
# The defaults of a config class may lie outside a debug model's vocabulary.
_NO_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
# They differ from the flavor before them in torchtitan's attention kernel and its mask between documents.
_KERNELS = ("_flex_attn", "_varlen_attn", "_flex", "_varlen")


def _sized(model_type: str, sizes: tuple[int, ...], **others: Any) -> Values:
    return {"model_type": model_type, **dict(zip(_SIZES, sizes, strict=True)), **_NO_TOKENS, **others}


def _rope(theta: float, rope_type: str = "default", **others: Any) -> Values:
    return {"rope_type": rope_type, "rope_theta": theta, **others}


def _stretched(factor: float, high: float) -> Values:
    bands = {"low_freq_factor": 1.0, "high_freq_factor": high}
    return _rope(5e5, "llama3", factor=factor, original_max_position_embeddings=8192, **bands)


def _llama3(sizes: tuple[int, ...], width: int, length: int) -> Values:
    return _sized(
        "llama",
        sizes,
        intermediate_size=width,
        rms_norm_eps=1e-5,
        max_position_embeddings=max(length, 131072),
        rope_parameters=_stretched(8.0, 4.0),
    )


def _qwen3(sizes: tuple[int, ...], width: int, length: int, tied: bool = False, theta: float = 1e6) -> Values:
    return _sized(
        "qwen3",
        sizes,
        intermediate_size=width,
        head_dim=128,
        tie_word_embeddings=tied,
        max_position_embeddings=max(length, 4096),
        rope_parameters=_rope(theta),
    )


def _qwen3_moe(
    sizes: tuple[int, ...], width: int, experts: int, expert_width: int, length: int, theta: float = 1e6
) -> Values:
    return _qwen3(sizes, width, length, theta=theta) | {
        "model_type": "qwen3_moe",
        "num_experts": experts,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": expert_width,
        "norm_topk_prob": True,
    }


def _deepseek(
    sizes: tuple[int, ...],
    widths: tuple[int, int],
    experts: tuple[int, int],
    length: int,
    mscale: float = 1.0,
    **others: Any,
) -> Values:
    """In transformers a softmax router belongs to deepseek_v2, and a sigmoid one to deepseek_v3."""
    yarn = {"factor": 40.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
    stretched = length > 4096  # torchtitan turns YaRN on by the run's length.
    values = _sized(
        "deepseek_v2",
        sizes,
        intermediate_size=widths[0],
        moe_intermediate_size=widths[1],
        n_routed_experts=experts[0],
        num_experts_per_tok=experts[1],
        n_shared_experts=2,
        first_k_dense_replace=1,
        q_lora_rank=None,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rms_norm_eps=1e-5,
        max_position_embeddings=40 * 4096 if stretched else 4096,
        rope_parameters=_rope(1e4, "yarn", mscale=mscale, mscale_all_dim=mscale, **yarn)
        if stretched
        else _rope(1e4),
    )
    return values | others


def _llama4(
    sizes: tuple[int, ...], widths: tuple[int, int], experts: int, every: int, length: int, **others: Any
) -> Values:
    values = _sized(
        "llama4_text",
        sizes,
        head_dim=sizes[1] // sizes[2],
        intermediate_size_mlp=widths[0],
        intermediate_size=widths[1],
        num_local_experts=experts,
        num_experts_per_tok=1,
        interleave_moe_layer_step=every,
        use_qk_norm=False,
        attn_temperature_tuning=False,
        no_rope_layer_interval=2**31,
        attention_chunk_size=None,
        max_position_embeddings=max(length, 2**20),
        rope_parameters=_stretched(16.0, 1 + 1e-6),  # transformers wants a band between the factors.
    )
    return values | others


def _gpt_oss(blocks: int, hidden: int, experts: int, length: int) -> Values:
    return _sized(
        "gpt_oss",
        (blocks, hidden, 64, 8, 201088),
        head_dim=64,
        intermediate_size=2880,
        num_local_experts=experts,
        num_experts_per_tok=4,
        sliding_window=128,
    )


_LLAMA4 = {
    "debugmodel": partial(_llama4, (6, 256, 16, 16, 2048), (768, 512), 8, 2),
    "17bx16e": partial(_llama4, (48, 5120, 40, 8, 202048), (16384, 8192), 16, 1),
    "17bx128e": partial(
        _llama4, (48, 5120, 40, 8, 202048), (16384, 8192), 128, 2, rope_parameters=_rope(5e5)
    ),
}
_V2: Values = {"q_lora_rank": 1536, "n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy"}
_V3: Values = {
    "model_type": "deepseek_v3",
    "q_lora_rank": 1536,
    "n_shared_experts": 1,
    "first_k_dense_replace": 3,
}
_V3 |= {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": True}

# Each takes the run's `length`.
FLAVORS: dict[str, dict[str, Callable[..., Values]]] = {
    "llama3": {
        "debugmodel": partial(_llama3, (6, 256, 16, 16, 2048), 768),
        "8B": partial(_llama3, (32, 4096, 32, 8, 128256), 14336),
        "70B": partial(_llama3, (80, 8192, 64, 8, 128256), 28672),
        "405B": partial(_llama3, (126, 16384, 128, 8, 128256), 53248),
    },
    "qwen3": {
        "debugmodel": partial(_qwen3, (8, 256, 16, 8, 2048), 3072, tied=True),
        "0.6B": partial(_qwen3, (28, 1024, 16, 8, 151936), 3072, tied=True),
        "1.7B": partial(_qwen3, (28, 2048, 16, 8, 151936), 6144, tied=True),
        "4B": partial(_qwen3, (36, 2560, 32, 8, 151936), 9728, tied=True),
        "8B": partial(_qwen3, (36, 4096, 32, 8, 151936), 12288),
        "14B": partial(_qwen3, (40, 5120, 40, 8, 151936), 17408),
        "32B": partial(_qwen3, (64, 5120, 64, 8, 151936), 25600),
        "debugmodel_moe": partial(_qwen3_moe, (8, 256, 16, 8, 2048), 3072, 64, 768),
        "30B-A3B": partial(_qwen3_moe, (48, 2048, 32, 4, 151936), 6144, 128, 768),
        "235B-A22B": partial(_qwen3_moe, (94, 4096, 64, 4, 151936), 12288, 128, 1536, theta=5e6),
    },
    "deepseek_v3": {
        "debugmodel": partial(_deepseek, (6, 256, 16, 16, 2048), (1024, 256), (8, 3), mscale=0.7),
        "16B": partial(_deepseek, (27, 2048, 16, 16, 102400), (10944, 1408), (64, 6), mscale=0.7),
        "236B": partial(
            _deepseek,
            (60, 5120, 128, 128, 102400),
            (12288, 1536),
            (160, 6),
            routed_scaling_factor=16.0,
            **_V2,
        ),
        "671B": partial(_deepseek, (61, 7168, 128, 128, 129280), (18432, 2048), (256, 8), **_V3),
    },
    "llama4": _LLAMA4
    | {
        f"{name}_irope": partial(
            plain, no_rope_layer_interval=4, attention_chunk_size=256 if name == "debugmodel" else 8192
        )
        for name, plain in _LLAMA4.items()
    },
    "gpt_oss": {
        "debugmodel": partial(_gpt_oss, 4, 256, 8),
        "20b": partial(_gpt_oss, 24, 2880, 32),
        "120b": partial(_gpt_oss, 36, 2880, 128),
    },
}

# The config.json of each hub model that a shipped recipe names, for the commands that download nothing.
HUB_CONFIGS = {
    f"HuggingFaceTB/SmolLM2-135M{variant}": _sized(
        "llama",
        (30, 576, 9, 3, 49152),
        intermediate_size=1536,
        tie_word_embeddings=True,
        rms_norm_eps=1e-5,
        max_position_embeddings=8192,
        rope_parameters=_rope(1e5),
        dtype="bfloat16",
    )
    for variant in ("", "-Instruct")
}


def flavor_values(name: str, flavor: str, length: int) -> Values:
    """As in torchtitan, the name defaults to llama3 and the flavor to debugmodel."""
    family = name.strip().lower().removesuffix("_ft") or "llama3"
    if family not in FLAVORS:
        raise InputError(
            f"model.name = {name!r}: transformers has no such model under a name of torchtitan's. "
            f"{suggest(family, FLAVORS)} Or give model.hf_assets_path or [torch_5d.config]."
        )
    wanted = flavor.strip().lower() or "debugmodel"
    for suffix in _KERNELS:
        wanted = wanted.removesuffix(suffix)
    for known, values in FLAVORS[family].items():
        if known.lower() == wanted:
            return values(length=length)
    raise InputError(f"{family} has no model.flavor {flavor!r}. Use one of: {', '.join(FLAVORS[family])}.")
