"""The families in transformers that our tests vouch for, whose specs need no trial run."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core import hf_compat
from torch_5d.core.patch import is_from
from torch_5d.models.spec import ModelSpec
from torch_5d.tensor import Column, Region, Row

FAMILIES = (
    "deepseek_v3",
    "gemma2",
    "gpt2",
    "granite",
    "granitemoe",
    "llama",
    "mistral",
    "mixtral",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
)

# By layer name, because the names of the styles that transformers declares change between releases.
_ATTENTION = {
    **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), "q"),
    **dict.fromkeys(("k_proj", "v_proj"), "k"),
    **dict.fromkeys(("qkv_proj", "c_attn"), "qkv"),
}
_MLP = {"gate_proj": 1, "up_proj": 1, "c_fc": 1, "gate_up_proj": 2}
_HEADS = ("ForCausalLM", "LMHeadModel", "ForSequenceClassification")
_ROWS = ("o_proj", "down_proj", "c_proj")


def is_transformers(model: nn.Module) -> bool:
    return hf_compat.is_a(model, "PreTrainedModel")


def is_known(model: Any) -> bool:
    """Whether it is a language or reward model of one of `FAMILIES`, with the library's own forward."""
    name = type(model).forward.__qualname__.partition(".")[0]
    own = is_from(type(model).forward, ("transformers.", "torch."))
    return own and model.config.model_type in FAMILIES and name.endswith(_HEADS)


def spec(model: Any) -> ModelSpec:
    gpt2 = model.config.model_type == "gpt2"
    embedding, blocks, norm = ("wte", "h", "ln_f") if gpt2 else ("embed_tokens", "layers", "norm")
    base = model.base_model_prefix
    inside = dict(model.get_submodule(f"{base}.{blocks}").named_modules(prefix=f"{base}.{blocks}"))
    plan: dict[str, ParallelStyle] = {}
    for name, module in inside.items():
        plan |= {f"{name}.{key}".rstrip("."): style for key, style in _styles(module, model.config).items()}
    return ModelSpec(
        embedding=f"{base}.{embedding}",
        blocks=f"{base}.{blocks}",
        norm=f"{base}.{norm}",
        head="score" if model.get_output_embeddings() is None else "lm_head",
        tensor_plan=plan,
        experts=f"{base}.{blocks}.*.*.experts" if any(name.endswith(".experts") for name in inside) else None,
    )


def _styles(module: Any, config: Any) -> dict[str, ParallelStyle]:
    """The styles of an attention or MLP module, and of its layers."""
    layers = dict(module.named_children())
    row = next((name for name in _ROWS if name in layers), None)
    if row is None or not layers[row].weight.numel():  # DeepSeek-V3 may have no shared experts.
        return {}
    transposed = type(layers[row]).__name__ == "Conv1D"
    if not _ATTENTION.keys() & layers.keys():
        columns = {name: Column(n, transposed=transposed) for name, n in _MLP.items() if name in layers}
        return {**columns, row: Row(transposed=transposed)}

    def attributes(heads: int, kv_heads: int) -> dict[str, Any]:
        values: dict[str, Any] = {
            "num_key_value_groups": heads // kv_heads,
            "num_key_value_heads": kv_heads,
            "split_size": heads * getattr(module, "head_dim", 0),
        }
        if "qkv_proj" in layers:  # Phi-3 splits its fused projection by the config's count.
            values["config"] = copy.copy(module.config)
            values["config"].num_attention_heads = heads
        return {name: value for name, value in values.items() if hasattr(module, name)}

    heads: dict[str, Any] = {"heads": config.num_attention_heads}
    if "kv_b_proj" not in layers:
        heads["kv_heads"] = getattr(config, "num_key_value_heads", None)
    columns = {n: Column(p, transposed=transposed, **heads) for n, p in _ATTENTION.items() if n in layers}
    return {**columns, row: Row(transposed=transposed, **heads), "": Region(attributes=attributes, **heads)}


def input_columns(model: nn.Module, regions: Iterable[str]) -> dict[str, tuple[list[str], bool]]:
    """Each region's Columns, and whether it is an MLP. Latent attention's do not take its input."""
    found = {}
    for region in regions:
        layers = dict(model.get_submodule(region).named_children())
        if "kv_b_proj" not in layers:
            columns = [f"{region}.{name}" for name in layers if name in _ATTENTION | _MLP]
            found[region] = columns, not _ATTENTION.keys() & layers.keys()
    return found


def limits_nodes(config: Any) -> bool:
    return (getattr(config, "topk_group", None) or 1) < (getattr(config, "n_group", None) or 1)
