"""The `ModelShape` of a family that has no formulas, from its model on the meta device."""

import dataclasses
import re
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from torch_5d._parallelize import validate
from torch_5d.core.errors import PlanError
from torch_5d.models.analysis import repeated
from torch_5d.models.hf.shrink import shrink
from torch_5d.models.vision.cost import tower_cost
from torch_5d.plan import Plan
from torch_5d.planner import families
from torch_5d.planner.shape import ExpertShape, ModelShape, Recurrent, TowerShape
from torch_5d.recipe import architecture

_GATES = re.compile(r"gate_proj|gate_up_proj|\.w3\.|input_linear")
_CHOSEN = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts", "num_selected_experts", "moe_top_k")
_ATTENDS, _FEEDS = "Attention$|MLA$", "MLP|Mlp|Mo[eE]|FeedForward"  # in the names of classes
_STATE = ("head_k_dim", "ssm_state_size", "head_dim")
_VIT_SAVES = 17  # tensors of its width, in a block
_READ = ("num_attention_heads", "num_key_value_heads", "head_dim", "sliding_window")
_LATENT = ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")


def shape_of(values: Mapping[str, Any], name: str) -> ModelShape:
    config = architecture.config_from(values, {})
    model = architecture.empty_model(config, "float32")
    decoder = model if config.get_text_config() is config else model.get_decoder()  # Text meets no tower.
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise PlanError(f"This {config.model_type} has no list of blocks, so it cannot be cut into stages.")
    blocks, text = max(lists, key=_size), config.get_text_config()
    shape = _outline(model, decoder, text, blocks, name)
    shape = _filled(_with_mixers(shape, blocks), text, blocks)
    shape = dataclasses.replace(shape, tower=_tower(model))
    other = max(_size(model) - shape.parameters, 0) // len(blocks)
    return dataclasses.replace(shape, other=other, refused=_refused(config, bool(shape.experts)))


def _size(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


def _outline(model: Any, decoder: Any, config: Any, blocks: nn.ModuleList, name: str) -> ModelShape:
    """All but the MLPs."""
    embedding = model.get_input_embeddings()
    values: dict[str, Any] = {
        key: found for key in _READ + _LATENT if type(found := getattr(config, key, None)) is int
    }
    values.setdefault("num_attention_heads", 1)
    if getattr(config, "multi_query", False) and not getattr(config, "new_decoder_architecture", False):
        values["num_key_value_heads"] = 1
    if values["num_attention_heads"] % values.get("num_key_value_heads", 1):
        del values["num_key_value_heads"]
    values |= {
        "layer_types": list(getattr(config, "layer_types", None) or ()),
        "num_hidden_layers": len(blocks),
        "hidden_size": embedding.embedding_dim,
        "vocab_size": embedding.num_embeddings,
        "tie_word_embeddings": getattr(model.get_output_embeddings(), "weight", None) is embedding.weight,
        "hidden_act": getattr(config, "hidden_act", None) or getattr(config, "activation_function", None),
    }
    norms = {key: module for key, module in blocks[-1].named_modules() if "Norm" in type(module).__name__}
    tables = [
        m for m in decoder.modules() if isinstance(m, nn.Embedding) and m.weight is not embedding.weight
    ]
    return families.shape_of(
        values,
        name,
        norm="rms" if any("RMS" in type(norm).__name__ for norm in norms.values()) else "layer",
        norms=max(sum("." not in key for key in norms), 1),
        head_norms=any(key.endswith("q_norm") for key in norms),
        gated=any(_GATES.search(key) for key, _ in blocks.named_parameters()),
        positions=sum(table.weight.numel() for table in tables) // embedding.embedding_dim,
    )


def _tower(model: Any) -> TowerShape:
    if (config := getattr(model.config, "vision_config", None)) is None:
        return TowerShape()
    cost = tower_cost(model)
    depth = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 0)
    saved = cost.patches * depth * getattr(config, "hidden_size", 0) * _VIT_SAVES
    return TowerShape(cost.parameters, cost.multiplications, saved, cost.trains)


def _with_mixers(shape: ModelShape, blocks: nn.ModuleList) -> ModelShape:
    """Says of each block of a hybrid whether it attends, and what its recurrent layer is."""
    queries = [x.out_features for name, x in blocks.named_modules() if name.endswith(".q_proj")]
    shape = dataclasses.replace(shape, output_gate=2 * shape.heads * shape.key_size in queries)
    if not any(isinstance(module, nn.Conv1d) for module in blocks.modules()):
        return shape
    kinds = []
    for kind, block in zip(shape.blocks, blocks, strict=True):
        holders = (x for x in block.modules() if any(isinstance(y, nn.Conv1d) for y in x.children()))
        layer = next(holders, None)
        others = [type(x).__name__ for x in block.modules() if x is not layer]
        attends, feeds = (any(re.search(pattern, name) for name in others) for pattern in (_ATTENDS, _FEEDS))
        recurrent = None if layer is None else _recurrent(layer, shape)
        kinds.append(kind._replace(attends=attends, feeds=feeds, recurrent=recurrent))
    return dataclasses.replace(shape, blocks=tuple(kinds))


def _recurrent(layer: nn.Module, shape: ModelShape) -> Recurrent:
    results = [x for x in layer.modules() if isinstance(x, nn.Linear) and x.out_features == shape.hidden]
    width = results[-1].in_features if results else shape.hidden
    convolved = sum(x.out_channels for x in layer.modules() if isinstance(x, nn.Conv1d))
    state = next((n for key in _STATE if type(n := getattr(layer, key, None)) is int), 0)
    return Recurrent(max(_size(layer) // shape.hidden - width, 1), convolved, width, state)


def _filled(shape: ModelShape, config: Any, blocks: nn.ModuleList) -> ModelShape:
    """With MLPs and experts as wide as the blocks' parameters allow."""
    stacks = [
        [w for key, w in block.named_parameters() if w.ndim == 3 and "expert" in key] for block in blocks
    ]
    kinds = tuple(kind._replace(sparse=bool(stack)) for stack, kind in zip(stacks, shape.blocks, strict=True))
    routed = [sum(weight.numel() for weight in stack) for stack in stacks]
    total = max((len(stack[0]) for stack in stacks if stack), default=0)

    def width(sparse: bool) -> int:
        sizes = [
            _size(block) - n - sum(x.parameters for x in shape.mixer(kind, 1)) - shape.small_parameters(kind)
            for block, n, kind in zip(blocks, routed, kinds, strict=True)
            if kind.sparse == sparse and kind.feeds
        ]
        left = sum(sizes) // max(len(sizes), 1) - total * shape.hidden * sparse
        return max(left // ((2 + shape.gated) * shape.hidden), 0)

    experts = None
    if total:
        chosen = next((n for key in _CHOSEN if type(n := getattr(config, key, None)) is int), 1)
        shared = width(True) if width(True) >= 16 else 0  # Less than that is biases.
        experts = ExpertShape(
            total, min(chosen, total), max(max(routed) // (3 * total * shape.hidden), 1), shared
        )
    return dataclasses.replace(shape, blocks=kinds, ffn=width(False), experts=experts)


def _refused(config: Any, experts: bool) -> tuple[tuple[str, str], ...]:
    """Asks `parallelize`'s own checks about each dimension, on a small copy of the model."""
    try:
        small = shrink(config, tp=2, ep=2)
    except PlanError:
        small = config
    found = []
    for dimension in ("dp", "pp", "cp", "tp", "ep")[: 4 + experts]:
        sizes, plan = ({"dp": 2}, Plan(ep=2)) if dimension == "ep" else ({dimension: 2}, Plan())
        try:
            with warnings.catch_warnings(action="ignore"):
                parts = validate(architecture.empty_model(small, "float32"), sizes, plan).parts
        except PlanError as error:
            if dimension == "dp":
                return (("dp", f"parallelize refuses this model: {error}"),)
            found.append((dimension, f"parallelize refuses {dimension} for this model: {error}"))
            continue
        if names := repeated(parts, {"cp": 1, "tp": 1} | sizes).get(dimension):
            reason = (
                f"{dimension} cannot divide the work of {', '.join(names)}, though the figures assume it."
            )
            found.append((dimension, reason))
    return tuple(found)
