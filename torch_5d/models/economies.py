"""Which layers multiply in fp8, and which make their weights' gradients without waiting for a W."""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

import torch

from torch_5d.core import float8
from torch_5d.core.errors import PlanError
from torch_5d.core.names import UP_PROJECTIONS
from torch_5d.expert import expert_formats
from torch_5d.models.parts import ModelParts
from torch_5d.plan import Plan
from torch_5d.zero.weight import Weight


def in_fp8(parts: ModelParts, plan: Plan, tp: int, device: torch.device) -> list[str]:
    """The experts and the tensor plan's layers, if every rank's part suits the kernel. Not adapters."""
    cuts, fitting, odd = parts.tensor.cuts(tp), list[str](), list[str]()
    sizes: dict[str, Sequence[int]] = {}
    for name in (name for name in parts.tensor.linears if ".lora_" not in name):
        module: Any = parts.model.get_submodule(name)
        sizes[name] = (*module.weight.shape, *(cut.sizes if (cut := cuts.get((module, "weight"))) else ()))
    for name, module in parts.experts.items():
        _, within = expert_formats.cuts(module, 1, plan.expert_tp)[module, "down_proj"]
        sizes[name] = (*module.down_proj.shape[1:], *(within.sizes if within else ()))
    if parts.experts and not float8.has_grouped_kernel(device):
        warnings.warn(
            "Only compute capability 9 has grouped fp8 matmuls, so the experts stay in bf16.", stacklevel=3
        )
        sizes = {name: x for name, x in sizes.items() if name not in parts.experts}
    for name, each in sizes.items():
        (odd if any(size % float8.MULTIPLE for size in each) else fitting).append(name)
    needed = f"a rank's inputs and outputs in multiples of {float8.MULTIPLE}"
    if not fitting:
        raise PlanError(f"fp8=True finds no layer in the tensor plan that has {needed}. Use fp8=False.")
    if odd:
        warnings.warn(
            f"fp8 needs {needed}, so {len(odd)} layers stay in bf16, such as {odd[0]}.", stacklevel=3
        )
    return fitting


def is_low_rank(name: str) -> bool:
    """Such a weight would keep a wide tensor for a W that has next to nothing to compute."""
    layer = name.rpartition(".")[0]
    return layer.endswith((*UP_PROJECTIONS, ".q_a_proj", ".kv_a_proj_with_mqa")) or ".lora_" in layer


def mark(weights: Sequence[Weight], narrowed: Collection[str]) -> None:
    for weight in weights:
        weight.accumulator.in_fp8 = weight.name.rpartition(".")[0] in narrowed
        weight.accumulator.at_once = is_low_rank(weight.name)
