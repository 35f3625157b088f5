"""Products in fp8, with a scale for each row of the left factor and each column of the right one.

A linear layer's result and input gradient are torchao's. Weights' gradients and the experts' products are
torch's scaled matmuls, since torchao cannot put a weight's gradient off. Only CUDA has the kernels.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat
from torch_5d.core.errors import PlanError
from torch_5d.core.gradients import Accumulator

MULTIPLE = 16  # of a layer's inputs and outputs, for the kernel
E4M3 = torch.float8_e4m3fn
_LARGEST = torch.finfo(E4M3).max


def has_torchao() -> bool:
    return importlib.util.find_spec("torchao") is not None


def require(device: torch.device, param_dtype: torch.dtype | None) -> None:
    if not has_torchao():
        raise PlanError("fp8=True needs torchao. Install torch-5d with its extra, [fp8].")
    if param_dtype != torch.bfloat16:
        raise PlanError(f"fp8=True needs param_dtype=torch.bfloat16, not {param_dtype}.")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 9):
        raise PlanError(
            f"fp8=True needs compute capability 8.9, and this GPU has {found[0]}.{found[1]}. Use fp8=False."
        )


def product(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """`x @ matrix` and its gradient for `x`."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args
    from torchao.float8.float8_training_tensor import LinearMMConfig, ScaledMMConfig

    recipe = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    gemms = recipe.gemm_config_output, recipe.gemm_config_grad_input, recipe.gemm_config_grad_weight
    kernels = LinearMMConfig(*(ScaledMMConfig(device.type != "cuda", gemm.use_fast_accum) for gemm in gemms))
    return lambda x, matrix: matmul_with_hp_or_float8_args.apply(x, matrix, kernels, recipe)


def has_grouped_kernel(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] == 9


def quantised(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The values, and the scale that each line along `dim` shares: a power of two, so dividing is exact."""
    largest = torch.linalg.vector_norm(x.detach(), float("inf"), dim, keepdim=True).float()
    scale = (largest / _LARGEST).clamp_(min=2.0**-100).log2_().ceil_().exp2_()
    return (x.detach() / scale.to(x.dtype)).to(E4M3), scale.squeeze(dim)


def by_feature(x: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, features] -> [features, tokens] in fp8, padded for the kernel, and each feature's scale.

    Layers that have one input share the result, which lives as long as that input or their Ws.
    """
    state, key = vars(x.untyped_storage()), (x.storage_offset(), x.shape, x.stride(), compat.version(x))
    if state.get("in_fp8", (None,))[0] != key:
        values, scale = quantised(x, 0)
        padded = F.pad(values.view(torch.uint8).T, (0, -len(x) % MULTIPLE))
        state["in_fp8"] = key, padded.contiguous().view(E4M3), scale
    return state["in_fp8"][1:]


def _widened(values: Tensor, scale: Tensor) -> Tensor:
    """What a CPU multiplies in the kernels' place. bf16 holds it exactly."""
    return values.bfloat16() * scale.bfloat16().unsqueeze(-1)


def add_weight_gradient(total: Accumulator, a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> None:
    """Adds `a @ b.T`, of two results of `by_feature`."""
    if a.is_cpu:
        total.add(_widened(a, a_scale) @ _widened(b, b_scale).T)
    else:
        total.add(compat.scaled_mm(a, b.T, a_scale[:, None], b_scale[None], out_dtype=torch.bfloat16))


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """[n, a] x [experts, a, b] -> [n, b]"""
    (a, a_scale), (b, b_scale) = quantised(x, 1), quantised(matrices.mT, 2)
    b = b.contiguous()
    if x.is_cpu:
        return F.grouped_mm(_widened(a, a_scale), _widened(b, b_scale).mT, offs=ends)
    return compat.scaled_grouped_mm(a, b.mT, a_scale, b_scale.contiguous(), ends, out_dtype=torch.bfloat16)


def add_grouped_weight_gradient(
    total: Accumulator, ends: Tensor, left: tuple[Any, ...], right: tuple[Any, ...]
) -> None:
    """Adds each expert's `left.T @ right`. A factor is (values, each column's scale, each row's source).

    The kernel takes experts whose rows are multiples of 16, so zeros fill each up. The host does not wait.
    """
    rows, experts = len(left[0] if left[2] is None else left[2]), len(ends)
    counts = ends.diff(prepend=ends.new_zeros(1))
    filling = -counts % MULTIPLE
    places = torch.arange(rows, device=ends.device)
    places += (filling.cumsum(0) - filling)[torch.searchsorted(ends.long(), places, right=True)]
    factors = []
    for values, _, source in (left, right):
        values = values.view(torch.uint8)
        filled = values.new_zeros((rows // MULTIPLE + experts) * MULTIPLE, values.size(1))
        filled.index_copy_(0, places, values if source is None else values.index_select(0, source))
        factors.append(filled.T.contiguous().view(E4M3))
    (a, b), ends = factors, ends + filling.cumsum(0, dtype=ends.dtype)
    if a.is_cpu:
        total.add(F.grouped_mm(_widened(a, left[1]), _widened(b, right[1]).T, offs=ends))
    else:
        scales = left[1].repeat(experts), right[1].repeat(experts)
        total.add(compat.scaled_grouped_mm(a, b.T, *scales, ends, out_dtype=torch.bfloat16))
