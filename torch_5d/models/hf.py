"""Models from transformers: their specs, and the seam in their attention."""

import contextlib
import copy
import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change
from torch_5d.expert.routing import Rule
from torch_5d.models.adapter import Adapter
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
_IMPLEMENTATION = "torch_5d"

# By layer name, because the names of the styles that transformers declares change between releases.
_ATTENTION = {
    **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), "q"),
    **dict.fromkeys(("k_proj", "v_proj"), "k"),
    **dict.fromkeys(("qkv_proj", "c_attn"), "qkv"),
}
_MLP = {"gate_proj": 1, "up_proj": 1, "c_fc": 1, "gate_up_proj": 2}
_ROWS = ("o_proj", "down_proj", "c_proj")


def is_transformers(model: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)


def is_known(model: Any) -> bool:
    """Whether it is a causal language model of one of `FAMILIES`, with the library's own forward."""
    name = type(model).forward.__qualname__.partition(".")[0]
    own = type(model).forward.__module__.startswith("transformers.models.")
    return own and model.config.model_type in FAMILIES and name.endswith(("ForCausalLM", "LMHeadModel"))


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
        head="lm_head",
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


def router(block: Any) -> tuple[nn.Module, Rule]:
    """The router in a known family's block of experts, and what it does with its logits."""
    module = block.router if hasattr(block, "router") else block.gate
    return module, Rule(
        experts=module.num_experts,
        top_k=module.top_k,
        score="sigmoid" if hasattr(module, "routed_scaling_factor") else "softmax",
        normalise=bool(getattr(module, "norm_topk_prob", True)),
        scale=getattr(module, "routed_scaling_factor", 1.0),
    )


def limits_nodes(config: Any) -> bool:
    return (getattr(config, "topk_group", None) or 1) < (getattr(config, "n_group", None) or 1)


@dataclass(frozen=True)
class Mask:
    """What the model hands its blocks in place of a mask: the rule, and later the attention to run."""

    causal: bool
    window: int | None
    attention: Callable[..., Tensor] | None = None


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **options: Any) -> Mask:
    """Reads the rule off the model's own predicate, and refuses one that says more than that."""
    edge = local_size or 1
    places = torch.tensor([0, 1, edge - 1, edge, edge + 1, 2 * edge, 2 * edge + 1], device="cpu")
    zero, q, k = places[0], places[:, None], places[None]
    sees = None if options.get("use_vmap") else mask_function(zero, zero, q, k)
    for causal in (True, False) if sees is not None and sees.is_cpu else ():
        rule = ((k <= q) | (not causal)) & (((q - k).abs() < edge) | (local_size is None))
        if sees is not None and bool((rule == sees).all()):
            return Mask(causal, local_size)
    raise PlanError("The model's attention mask is neither causal, nor a sliding window, nor bidirectional.")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    unknown = [name for name, x in others.items() if isinstance(x, Tensor) and name != "position_ids"]
    if unknown or not isinstance(mask := attention_mask, Mask):
        raise PlanError(
            f"{type(module).__name__} attends with {unknown or 'a mask of its own'}, which we cannot."
        )
    if mask.attention is None:  # A trial run, in which only shapes matter.
        out = F.scaled_dot_product_attention(query, key, value, is_causal=mask.causal, enable_gqa=True)
    else:
        options = {"causal": mask.causal, "window": mask.window, "scale": scaling, "softcap": softcap}
        out = mask.attention(query, key, value, dropout=dropout, sinks=s_aux, **options)
    return out.transpose(1, 2).contiguous(), None


class TransformersAdapter(Adapter):
    """For a model that uses transformers' attention interface."""

    def __init__(self, model: Any, verified: bool) -> None:
        super().__init__(model)
        config = model.config
        self.verified = self.by_token = verified
        rope = str((getattr(config, "rope_parameters", None) or {}).get("rope_type"))
        self.recomputes = any(vars(module).get("gradient_checkpointing") for module in model.modules())
        self.reads_longest = "dynamic" in rope or rope == "longrope"
        self.experts_per_token = getattr(config, "num_experts_per_tok", self.experts_per_token)

    def changes(self) -> list[Change]:
        from transformers import AttentionInterface, AttentionMaskInterface

        AttentionInterface.register(_IMPLEMENTATION, _attention)
        AttentionMaskInterface.register(_IMPLEMENTATION, _mask)
        # On copies, because other models may have been built from the same config.
        copies: dict[int, Any] = {}
        changes: list[Change] = []
        for module in self.model.modules():
            if vars(module).get("gradient_checkpointing"):
                changes.append((vars(module), "gradient_checkpointing", False))
            if hasattr(config := vars(module).get("config"), "_attn_implementation"):
                if id(config) not in copies:
                    copies[id(config)] = copy.deepcopy(config)
                    copies[id(config)]._attn_implementation = _IMPLEMENTATION
                    if getattr(config, "output_router_logits", False):
                        copies[id(config)].output_router_logits = False
                changes.append((vars(module), "config", copies[id(config)]))
        return changes

    def run(self, ids: Tensor, positions: Tensor, padding: Tensor | None) -> Any:
        # Without a mask of ones, transformers would take zig-zag positions for packed documents.
        mask = torch.ones_like(ids)
        return self.model(ids, position_ids=positions, attention_mask=mask, use_cache=False, return_dict=True)

    def bind(self, argument: Any, attention: Callable[..., Tensor]) -> Any:
        return dataclasses.replace(argument, attention=attention) if isinstance(argument, Mask) else argument

    def around_block(self, attention: Callable[..., Tensor] | None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def output(self, example: Any, loss: Tensor | None, logits: Tensor | None) -> Any:
        return type(example)(loss=loss, logits=logits)
