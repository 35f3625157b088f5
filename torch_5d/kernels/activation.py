"""Gated activations, `activation(gate) * up`: SwiGLU and GeGLU. They keep two tensors, and autograd three."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import hf_compat
from torch_5d.core.operators import applying
from torch_5d.core.patch import home
from torch_5d.kernels import forms

_aten = torch.ops.aten
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
_DERIVATIVES: dict[str, Callable[..., Tensor]] = {  # each is times its first argument
    "silu": _aten.silu_backward,
    "gelu": _aten.gelu_backward,
    "gelu_tanh": partial(_aten.gelu_backward, approximate="tanh"),
}
_MODULES = {("torch.nn.modules.activation", "SiLU"): "silu", **hf_compat.ACTIVATIONS}


def activation_name(module: object) -> str | None:
    """What `gated` calls this module's function. None if it has no kernel for it, or it was replaced."""
    if torch.compiler.is_compiling():  # The compiler fuses the module's own code.
        return None
    return _MODULES.get((home(getattr(module, "forward", None)), type(module).__name__))


def _plain(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return _FUNCTIONS[activation](gate).mul_(up).contiguous()


def _plain_backward(
    dy: Tensor, gate: Tensor, up: Tensor, activation: str, dgate: Tensor, dup: Tensor
) -> None:
    _DERIVATIVES[activation](torch.mul(dy, up, out=dgate), gate, grad_input=dgate)
    torch.mul(_FUNCTIONS[activation](gate), dy, out=dup)


_forward = forms.define(
    "gated_activation",
    "(Tensor gate, Tensor up, str activation) -> Tensor",
    _plain,
    lambda gate, *_: gate.new_empty(gate.shape),
)
_backward = forms.define(
    "gated_activation_backward",
    "(Tensor dy, Tensor gate, Tensor up, str activation, Tensor(a!) dgate, Tensor(b!) dup) -> ()",
    _plain_backward,
    lambda *_: None,
)


class _Gated(torch.autograd.Function):
    """Of gate and up, or of one tensor whose halves they are."""

    @staticmethod
    def forward(ctx: Any, activation: str, *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.activation = activation
        return _forward(*_both(inputs), activation)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grads = tuple(x.new_empty(x.shape) for x in inputs)
        _backward(dy, *_both(inputs), ctx.activation, *_both(grads))
        return None, *grads


def _both(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tensors if len(tensors) == 2 else tensors[0].chunk(2, -1)


class _KeepingDerivatives(torch.autograd.Function):
    """Unfused, it is quicker to keep both derivatives, and to turn them into the gradients in place."""

    @staticmethod
    def forward(ctx: Any, activation: str, gate: Tensor, up: Tensor) -> Tensor:
        by_up = _FUNCTIONS[activation](gate)
        ctx.save_for_backward(_DERIVATIVES[activation](up, gate), by_up)
        return by_up * up

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor, Tensor]:
        by_gate, by_up = ctx.saved_tensors
        return None, by_gate.mul_(dy), by_up.mul_(dy)


_gated, _keeping_derivatives = applying(_Gated), applying(_KeepingDerivatives)


def gated(gate: Tensor, up: Tensor, activation: str = "silu") -> Tensor:
    """`activation(gate) * up`, for a graph that is walked once."""
    if torch.compiler.is_compiling():
        return _FUNCTIONS[activation](gate) * up
    if not torch.is_grad_enabled():
        return _forward(gate, up, activation)
    return (_gated if forms.is_fused(gate) else _keeping_derivatives)(activation, gate, up)


def gated_halves(x: Tensor, activation: str = "silu") -> Tensor:
    """`gated(*x.chunk(2, -1))`, with the gradient made in one piece. Its graph may be walked again."""
    if torch.compiler.is_compiling():
        gate, up = x.chunk(2, -1)
        return gated(gate, up, activation)
    return _gated(activation, x)
