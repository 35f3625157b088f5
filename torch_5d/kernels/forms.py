"""Operators that have a plain form in torch, and a CUDA form that is one Triton kernel.

A compiled block needs neither: Inductor fuses the model's own code. They serve what runs outside a graph.
None has a second derivative, which no stage asks for.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_5d.core import operators
from torch_5d.core.capability import is_ampere_or_later

KERNELS: dict[str, Any] = {}  # each `OpOverload`, by the name of its function in `kernels.cuda`


@functools.cache
def _cuda_forms() -> Any:
    """None if Triton cannot start, as in a container with no C compiler."""
    try:
        forms = importlib.import_module("torch_5d.kernels.cuda")
        forms.start()
    except Exception as error:
        warnings.warn(
            f"Triton cannot start ({type(error).__name__}: {error}), so the loss and the element-wise work "
            "run unfused, which is slower. Install triton, a C compiler and Python's headers.",
            stacklevel=1,
        )
        return None
    return forms


def is_fused(x: Tensor) -> bool:
    """Whether `x` gets the CUDA forms. They compute in fp32. The meta device stands for a GPU."""
    if x.is_cpu or x.dtype == torch.float64:
        return False
    return x.is_meta or (is_ampere_or_later(x.device) and _cuda_forms() is not None)


def define(name: str, schema: str, plain: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Defines `torch_5d::{name}`, whose first argument picks the form. It has no autograd formula."""

    def run(x: Tensor, *others: Any) -> Any:
        if not is_fused(x):
            return plain(x, *others)
        with torch.cuda.device_of(x):
            return getattr(_cuda_forms(), name)(x, *others)

    def call(x: Tensor, *others: Any) -> Any:
        # The plain form skips the dispatcher: that saves host time, and meters see its temporaries.
        return (operator if is_fused(x) else plain)(x, *others)

    KERNELS[name] = operator = operators.define(name, schema, run, fake)
    return call
