"""What a recipe's `freeze` and LoRA leave to train, read from its model on the meta device."""

import dataclasses
from collections.abc import Iterable

from torch import Tensor, nn

from torch_5d.models.hf import lora
from torch_5d.models.vision.cost import tower_cost
from torch_5d.planner.shape import Block, ModelShape, Tuning


def tuned(shape: ModelShape, model: nn.Module) -> ModelShape:
    """`model` has its adapters, and its frozen weights are in the dtype that they are stored in."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    if not frozen:
        return shape
    lists = [x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x) == len(shape.blocks)]
    blocks = max(lists, key=lambda x: _size(x.parameters()))
    kinds = [
        x._replace(tuning=_tuning(shape, x, block)) for x, block in zip(shape.blocks, blocks, strict=True)
    ]
    ends = model.get_input_embeddings(), model.get_output_embeddings()  # type: ignore[operator]
    table = shape.vocabulary * shape.hidden
    entry, head = (_size(w for w in x.parameters() if w.requires_grad) < table for x in ends)
    trains = bool(shape.tower.parameters) and tower_cost(lora.core(model)[1]).trains
    return dataclasses.replace(
        shape,
        blocks=tuple(kinds),
        tower=shape.tower._replace(trains=trains),
        frozen_entry=entry,
        frozen_head=head,
        frozen_bytes=max(frozen, key=Tensor.numel).itemsize,
    )


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _tuning(shape: ModelShape, kind: Block, block: nn.Module) -> Tuning:
    own = [(name, weight) for name, weight in block.named_parameters() if "lora_" not in name]
    stacks = [weight for name, weight in own if weight.ndim == 3 and "expert" in name]
    dense = [weight for name, weight in own if weight.ndim != 3 or "expert" not in name]
    # Layers of one size are told apart by their order, which is the same here and in transformers.
    places = [(x.inputs, x.outputs) for x in shape.mixer(kind, 1) + shape.mlp(kind, 1)]
    ranks, dropout, placed = [0] * len(places), False, 0
    for name, layer in block.named_modules():
        if "lora_" in name or name.endswith("base_layer") or not hasattr(layer, "in_features"):
            continue
        if (size := (layer.in_features, layer.out_features)) in places:
            index, rank = places.index(size), sum(getattr(layer, "r", {}).values())
            places[index], ranks[index], placed = (0, 0), rank, placed + rank * sum(size)
            dropout |= any(isinstance(x, nn.Dropout) and x.p > 0 for x in layer.modules())
    added = _size(block.parameters()) - _size(weight for _, weight in own)
    return Tuning(
        frozen=_frozen_share(dense),
        frozen_experts=_frozen_share(stacks),
        ranks=tuple(ranks) if any(ranks) else (),
        dropout=dropout,
        other=added - placed,
    )


def _frozen_share(weights: list[nn.Parameter]) -> float:
    return _size(weight for weight in weights if not weight.requires_grad) / max(_size(weights), 1)
