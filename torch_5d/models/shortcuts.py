"""Runs the norms, MLPs and rotary embeddings of the families that we know on fused functions.

A module gets a shortcut only if its forward is transformers' own, and reads just the names that we expect.
"""

import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import compat, fusions
from torch_5d.core.patch import Change
from torch_5d.models.parts import Parts

_NORM = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}
_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_ROTARY = "apply_rotary_pos_emb"


def changes(parts: Parts) -> list[Change]:
    modules = parts.model.modules() if parts.known else ()
    return [(vars(module), "forward", forward) for module in modules if (forward := _shortcut(module))]


def _shortcut(module: nn.Module) -> Callable[..., Any] | None:
    forward = inspect.unwrap(type(module).forward)
    if "forward" in vars(module) or not _is_stock(forward):
        return None
    names = set(forward.__code__.co_names)
    if names == _NORM:
        return partial(_norm, module)
    if names == _MLP and fusions.is_silu(module.act_fn):
        return partial(_mlp, module)
    if _ROTARY in names and _is_stock(theirs := forward.__globals__[_ROTARY]):
        # The same code over a copy of its globals, since other models share the real ones.
        scope = forward.__globals__ | {_ROTARY: partial(_rotary, theirs)}
        copy = types.FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        return types.MethodType(copy, module)
    return None


def _is_stock(function: Any) -> bool:
    """Libraries of kernels replace these functions, and then theirs should run."""
    return str(getattr(function, "__module__", "")).startswith("transformers.")


def _norm(module: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != module.weight.dtype or hidden_states.dtype == torch.float64:
        return type(module).forward(module, hidden_states)
    return fusions.rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _mlp(module: Any, x: Tensor) -> Tensor:
    if compat.has_hooks(module.act_fn):
        return type(module).forward(module, x)
    return module.down_proj(fusions.swiglu(module.gate_proj(x), module.up_proj(x)))


def _rotary(
    theirs: Callable[..., Any], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any
) -> Any:
    whole = q.size(-1) == cos.size(-1) and q.dtype == k.dtype == cos.dtype
    if args or kwargs or not whole or cos.requires_grad:
        return theirs(q, k, cos, sin, *args, **kwargs)
    return tuple(fusions.rotary(x, cos[:, None], sin[:, None]) for x in (q, k))
