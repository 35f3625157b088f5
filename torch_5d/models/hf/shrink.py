"""A tiny config with the features of a large one, for any model in transformers.

Settings are known by their names, which families share. What has no rule here is left as it is.
"""

import copy
import math
import re
from collections.abc import Sequence
from typing import Any

from torch_5d.core.errors import PlanError, one_line
from torch_5d.models.vision import shrink as towers

HEAD, POSITIONS, WINDOW = 8, 256, 5

_LAYERS = r"(num_hidden|num|n|decoder|num_decoder)_layers?|num_blocks|layers"
_HEADS = r"(swa_)?(num_|decoder_|encoder_|num_(de|en)coder_)?attention_heads|n_heads?|num_heads"
_KV_HEADS = r"(swa_)?num_(global_)?(key_value|kv)_heads|kv_n_heads|num_query_groups"
_HIDDEN = (
    r"(backbone_|attention_)?hidden_size|n_embd|d_model|emb_dim|embedding_dim|word_embed_proj_dim|lru_width"
    r"|(input_|output_)?embedding_size|ple_embed_dim|dim|adapter_in_dim|adapter_input_size"
)
_EXPERTS = r"(num|n_routed|num_local|moe_num)_experts"
_TOP_K = r"num_experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts"
_KINDS = r"(^|_)layer|indexer_types"  # lists that say what each layer is
_LAYER_NUMBERS = r"(moe|mlp_only|cross_attention|index)_layers|full_attn_idxs|\w+_layer_ids"
# The most that a setting may be, by the first pattern that matches.
_LIMITS = {
    r"qk_rope_head_dim|rotary_dim|d_rel": HEAD // 2,
    r"qk_head_dim": HEAD + HEAD // 2,
    r"\w*head_dim|d_head|dim_head|kv_channels|\w*head_size|d_kv|query_pre_attn_scalar": HEAD,
    r"\w*(moe|expert)\w*_(intermediate|hidden)_size|shared_intermediate_size": 16,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|n_inner|d_inner|dff|dim_ff|d_ff|feed_forward_size": 48,
    r"\w+_(lora_|gate_|norm_)?rank|hc_lowrank|\w+_embed_dim|router_hidden_size|prompt_mid_dim": 12,
    r"\w*state_size|mamba_d_state|hidden_size_per_layer_input|\w*multiple_of|zero_expert_num": 4,
    r"sliding_window(_size)?|(attention_|keep_)?window_size|attention_chunk_size": WINDOW,
    r"local_attention": 2 * WINDOW,
    r"(mamba_)?chunk_size": 8,
    r"linear_num_(value_)?heads": 4,
    r"index(er)?_n(um)?_heads": 24,  # With a few, scores of zero would tie.
    r"index_topk|indexer_budget|floor_scale": 4,
    r"linear_num_key_heads|n_groups|o_groups|\w*window_pattern|\w+_(period|interval|every_n_layers)": 2,
    r"layer_group_size|(num_)?encoder_layers|num_layers_per_stack|split_ngram_parts|index_kpool": 2,
    r"first_k_dense_replace|num_dense_layers|\w+_layer_offset|max_window_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|loop_layer_index_start|n_layers_per_attn_res_block": 1,
    r"nemo_conv_channels|ext_pw_out_channel|depthwise_separable_out_channel": 32,
    r"\w+_vocab(_size)?(_base)?|num_centroids": 96,
}
_PLACES = r"max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions|context_length"
_VOCABULARY = r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?"


def _first(values: dict[str, Any], pattern: str) -> int | None:
    return next((x for key, x in values.items() if type(x) is int and re.fullmatch(pattern, str(key))), None)


def _head_counts(heads: int, kv: int, tp: int) -> tuple[int, int]:
    """Fewer heads that tp divides, or fails to divide, as it does the model's own."""
    if heads <= 4 or (heads <= 16 and (heads % tp or (kv > tp and kv % tp))):
        return heads, kv
    if kv == heads:
        return (math.lcm(4, tp),) * 2
    kv = kv if kv < tp else max(2, tp) if kv > 1 else 1
    return kv * max(2, -(-max(4, tp) // kv)), kv


def _kept_layers(values: dict[str, Any], layers: int, blocks: int) -> list[int]:
    """The first and last layer, one of each other kind, and then the lowest."""
    columns = [x for key, x in values.items() if _is_by_layer(key, x, layers) and re.search(_KINDS, key)]
    columns = [x for x in columns if len(set(map(repr, x))) <= 4]
    columns += [[i in x for i in range(layers)] for key, x in values.items() if _names_layers(key, x)]
    kinds = [repr([column[i] for column in columns]) for i in range(layers)]
    kept = {kinds.index(kind) for kind in kinds} | {layers - 1}
    least = max(blocks, 2 * len(kept) if values.get("num_kv_shared_layers") else 0)
    others = [i % layers for i in range(layers + least) if i not in kept]
    return sorted([*kept, *others[: max(0, least - len(kept))]])


def _names_layers(key: str, value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(re.fullmatch(_LAYER_NUMBERS, key))


def _is_by_layer(key: str, value: Any, layers: int) -> bool:
    return isinstance(value, list | tuple) and len(value) == layers and not _names_layers(key, value)


class _Sizes:
    def __init__(self, values: dict[str, Any], blocks: int, tp: int, ep: int, vocabulary: int) -> None:
        self.layers = _first(values, _LAYERS) or len(values.get("layers_block_type") or ())
        self.kept = _kept_layers(values, self.layers, blocks) if self.layers else []
        self.own_heads = _first(values, _HEADS) or 4
        self.heads, self.kv = _head_counts(self.own_heads, _first(values, _KV_HEADS) or self.own_heads, tp)
        self.hidden, self.vocabulary, self.tp, self.ep = self.heads * HEAD, vocabulary, tp, ep
        self.groups = min(4, _first(values, r"n_group|num_expert_group") or 1)

    def number(self, key: str, value: int) -> int:
        if key.endswith(("token_id", "token_index")):
            return value if value < self.vocabulary else self.vocabulary - 1 - value % 7
        rules = {
            _LAYERS: len(self.kept),
            _HEADS: self.heads,
            _KV_HEADS: min(value, self.kv) if value < self.own_heads else self.heads,
            _HIDDEN: self.hidden,
            _VOCABULARY: self.vocabulary,
            _PLACES: POSITIONS,
            _EXPERTS: min(value, math.lcm(8, self.ep)),
            _TOP_K: min(value, 2),
            r"n_group|num_expert_group": self.groups,
            r"topk_group": min(value, 2),
            r"original_max_position_embeddings": min(value, POSITIONS // 4),
            r"moe_layer_end_index|loop_layer_index_end": min(value, len(self.kept) - 1),
        }
        rules |= {pattern: min(value, limit) for pattern, limit in _LIMITS.items()}
        return next((size for pattern, size in rules.items() if re.fullmatch(pattern, key)), value)

    def of(self, values: dict[str, Any]) -> dict[str, Any]:
        return {key: self._one(str(key), value) for key, value in values.items()}

    def _one(self, key: str, value: Any) -> Any:
        if type(value) is int:
            return self.number(key, value) if value > 0 else value
        if key == "per_layer_config" and value:
            own = {int(layer): self.of(settings) for layer, settings in value.items()}
            return {new: own[old] for new, old in enumerate(self.kept) if old in own}
        if isinstance(value, dict):
            return self.of(value)
        if _names_layers(key, value):
            return [new for new, old in enumerate(self.kept) if old in value]
        if _is_by_layer(key, value, self.layers):
            value = [value[i] for i in self.kept]
        if isinstance(value, list | tuple) and all(type(x) is int for x in value):
            return [self._one(key.removesuffix("_per_layer"), x) for x in value]
        return value


def _rotary(rope: Any, head: int) -> None:
    """Lists with an entry for each pair of rotated features follow the head's size."""
    for part in [rope, *rope.values()] if isinstance(rope, dict) else ():
        if not isinstance(part, dict):
            continue
        pairs = max(1, int(head * part.get("partial_rotary_factor", 1)) // 2)
        if 0 < part.get("partial_rotary_factor", 1) < 1:
            part["partial_rotary_factor"], pairs = 0.5, head // 4
        for key in {"short_factor", "long_factor"} & part.keys():
            part[key] = part[key][:pairs]
        if "mrope_section" in part:
            sections, third = part["mrope_section"], pairs // 3
            step = -1 if third and sections[0] == sections[1] else 1  # ERNIE needs its first two equal.
            part["mrope_section"] = [pairs - 2 * third, third, third][::step]


def _follow(values: dict[str, Any], kept: Sequence[int]) -> None:
    """Settings that must agree with others."""
    _rotary(values.get("rope_parameters"), values.get("qk_rope_head_dim") or HEAD)
    for key in {"partial_rotary_factor", "rotary_pct"} & values.keys():
        values[key] = 0.5 if 0 < (values[key] or 1) < 1 else values[key]
    hidden = values.get("hidden_size", 0)
    inner = int(hidden * (values.get("mamba_expand") or values.get("expand") or 2))
    if "time_step_limit" in values or "mamba_headdim" in values:
        states = {"mamba_d_head": HEAD, "mamba_head_dim": HEAD, "mamba_headdim": inner // 2}
        states |= dict.fromkeys(("mamba_n_heads", "mamba_num_heads", "num_heads"), inner // HEAD)
        states |= {"mamba_d_ssm": inner, "n_mamba_heads": 2}
        values |= {key: size for key, size in states.items() if key in values}
    if "qk_rope_head_dim" in values and "head_dim" in values and "kv_lora_rank" in values:
        whole = "shared_experts_intermediate_size" in values
        values["head_dim"] = values["qk_rope_head_dim"] + HEAD * whole
    if "attention_head_dim" in values:  # Zamba attends to a block's input and the embeddings, side by side.
        values |= {"attention_hidden_size": 2 * hidden, "attention_head_dim": 2 * HEAD}
    if "axial_pos_shape" in values:
        values |= {"axial_pos_shape": [16, 16], "axial_pos_embds_dim": [hidden // 2] * 2}
    if "attention_types" in values:
        values["attention_types"] = [[values["attention_layers"], 1]]
    if "kv_source_layers" in values:
        values["kv_source_layers"] = [
            max(j for j, i in enumerate(kept) if i <= source) for source in values["kv_source_layers"]
        ]


def _shrunk(values: dict[str, Any], *limits: int) -> dict[str, Any]:
    """A part with layers of its own, as a vision tower, is sized by itself."""
    parts = {key: x for key, x in values.items() if isinstance(x, dict) and _first(x, _LAYERS)}
    sizes = _Sizes(parts.get("text_config", {}) | values, *limits)
    small = sizes.of({key: x for key, x in values.items() if key not in parts})
    _follow(small, sizes.kept)
    return small | {key: _shrunk(x, *limits) for key, x in parts.items()}


def shrink(config: Any, *, blocks: int = 2, tp: int = 1, ep: int = 1, vocabulary: int = 96) -> Any:
    """At least `blocks` blocks, with one of each kind; heads for `tp` ranks, and experts for `ep`."""
    values = _shrunk(copy.deepcopy(config.to_dict()), blocks, tp, ep, vocabulary)
    towers.fit(values, config.to_dict())
    try:
        return type(config).from_dict(values)
    except Exception as error:  # Each config class validates in its own way.
        raise PlanError(
            f"Cannot shrink this {config.model_type}: {one_line(error)} "
            "Write a small config of it, and use that."
        ) from error
