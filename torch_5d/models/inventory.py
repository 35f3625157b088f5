"""Lists a model's parameters and buffers, with where each one goes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_5d.core import compat, precision
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import Axes
from torch_5d.core.names import inside
from torch_5d.core.patch import Slot, parameter_slots
from torch_5d.core.segments import ENTRY
from torch_5d.core.shard_spec import ShardLayout, ShardSpec
from torch_5d.expert import expert_formats
from torch_5d.models.hf import lora, structure
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan
from torch_5d.zero.weight import Weight

Holders = Mapping[int, tuple[int, ...]]  # the pipeline ranks of each segment


@dataclass
class TensorEntry:
    """A tensor of the untouched model, with all its names."""

    tensor: Tensor
    names: list[str]
    slots: list[Slot]
    cuts: tuple[ShardSpec | None, ...]  # over tp, or for experts over ep and expert_tp
    stored: torch.dtype
    kept_in_fp32: bool = False


@dataclass
class Buffer:
    names: list[str]
    slots: list[Slot]
    like: Tensor  # on the meta device
    holders: tuple[int, ...]
    persistent: bool


def parameters(parts: ModelParts, tensor_cuts: Mapping[Slot, ShardSpec], plan: Plan) -> list[TensorEntry]:
    cuts: dict[Slot, tuple[ShardSpec | None, ...]] = {slot: (cut,) for slot, cut in tensor_cuts.items()}
    if plan.ep * plan.expert_tp > 1 and not parts.experts:
        named = any("expert" in name for name, _ in parts.container.named_modules())
        stacked = " whose weights are stacked in transformers' standard form" if named else ""
        raise PlanError(
            f"ep={plan.ep}, expert_tp={plan.expert_tp}: the model has no experts{stacked}. Leave both at 1."
        )
    for name, module in parts.experts.items():
        if plan.expert_tp > 1 and lora.around(parts.model, name)[1]:
            raise PlanError(
                f"expert_tp={plan.expert_tp} cannot cut experts that have adapters. Use ep alone."
            )
        cuts |= expert_formats.cuts(module, plan.ep, plan.expert_tp)
    entries: dict[int, TensorEntry] = {}
    for name, slot, tensor in parameter_slots(parts.model):
        if not tensor.is_floating_point():
            raise PlanError(f"{name} has the dtype {tensor.dtype}. Load the model without quantisation.")
        own = cuts.get(slot, (None,))
        entry = entries.setdefault(id(tensor), TensorEntry(tensor, [], [], own, tensor.dtype))
        if parts.unused.issuperset(entry.names):  # Where nothing reads it, it may have any shape.
            entry.cuts = own
        elif entry.cuts != own and name not in parts.unused:
            raise PlanError(
                f"{entry.names[0]} and {name} are one weight, but are cut differently. Cut them alike."
            )
        entry.names.append(name)
        entry.slots.append(slot)
    for entry in entries.values():
        entry.kept_in_fp32 = not parts.kept_in_fp32(plan.param_dtype).isdisjoint(entry.slots)
        if entry.tensor.requires_grad:
            kept = not parts.kept_in_fp32(plan.master_dtype).isdisjoint(entry.slots)
            entry.stored = precision.master_dtype(entry.tensor.dtype, plan.master_dtype, kept)
    return list(entries.values())


def weights(
    entries: list[TensorEntry], parts: ModelParts, holders: Holders, lookups: set[str], axes: Axes
) -> list[Weight]:
    found, indexers = [], structure.indexers(parts.model)
    for entry in entries:
        domain = axes.expert if len(entry.cuts) == 2 else axes.dense
        used = [name for name in entry.names if name not in parts.unused]
        segments = sorted({segment for name in used or entry.names for segment in parts.segments(name)})
        cuts = tuple((cut, axis.size, axis.rank) for cut, axis in zip(entry.cuts, domain.cuts, strict=True))
        # FSDP2 cannot shard a scalar.
        shards = (domain.shards.size, domain.shards.rank) if entry.tensor.ndim else (1, 0)
        weight = Weight(
            names=entry.names,
            slots=entry.slots,
            segments=tuple(segment for segment in segments if axes.pp.rank in holders[segment]),
            holders=tuple(dict.fromkeys(rank for segment in segments for rank in holders[segment])),
            domain=domain,
            layout=ShardLayout(tuple(entry.tensor.shape), cuts, *shards),
            dtype=entry.stored,
            model_dtype=entry.tensor.dtype,
            kept_in_fp32=entry.kept_in_fp32,
            trainable=entry.tensor.requires_grad,
            lookup=not lookups.isdisjoint(entry.names),
            used=any(not inside(name, indexers) for name in used),
        )
        found.append(weight)
    return found


def buffers(parts: ModelParts, holders: Holders, pipeline_ranks: int) -> list[Buffer]:
    """Every rank runs what precedes the blocks, so every rank holds its buffers."""
    holders = {**holders, ENTRY: tuple(range(pipeline_ranks))}
    stored, found = parts.model.state_dict().keys(), dict[int, Buffer]()
    for name, tensor in parts.model.named_buffers(remove_duplicate=False):
        path, _, key = name.rpartition(".")
        like = torch.empty_like(tensor, device="meta")
        buffer = found.setdefault(id(tensor), Buffer([], [], like, (), name in stored))
        buffer.names.append(name)
        buffer.slots.append((parts.model.get_submodule(path), key))
        buffer.holders = tuple(dict.fromkeys(buffer.holders + holders[parts.segment(name)]))
    return list(found.values())


def value(buffer: Buffer) -> Tensor:
    module, key = buffer.slots[0]
    return compat.buffers(module)[key]
