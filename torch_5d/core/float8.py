"""Linear layers' products in fp8, by torchao. Weights' gradients are still made in 16 bits."""

import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from torch_5d.core.errors import PlanError

MULTIPLE = 16  # of a layer's inputs and outputs, for the kernel


def require(device: torch.device, param_dtype: torch.dtype | None) -> None:
    if importlib.util.find_spec("torchao") is None:
        raise PlanError("fp8=True needs torchao. Install torch-5d with its extra, [fp8].")
    if param_dtype != torch.bfloat16:
        raise PlanError(f"fp8=True needs param_dtype=torch.bfloat16, not {param_dtype}.")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 9):
        raise PlanError(
            f"fp8=True needs compute capability 8.9, and this GPU has {found[0]}.{found[1]}. Use fp8=False."
        )


def product(device: torch.device) -> Callable[[Tensor, Tensor], Tensor]:
    """`x @ matrix` and its gradient for `x`, with a scale for each row. Only CUDA has the kernel."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import matmul_with_hp_or_float8_args
    from torchao.float8.float8_training_tensor import LinearMMConfig, ScaledMMConfig

    recipe = Float8LinearConfig.from_recipe_name("rowwise_with_gw_hp")
    gemms = recipe.gemm_config_output, recipe.gemm_config_grad_input, recipe.gemm_config_grad_weight
    kernels = LinearMMConfig(*(ScaledMMConfig(device.type != "cuda", gemm.use_fast_accum) for gemm in gemms))
    return lambda x, matrix: matmul_with_hp_or_float8_args.apply(x, matrix, kernels, recipe)
