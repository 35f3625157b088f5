"""Runs the norms, MLPs and rotary embeddings of the families that we know on fused kernels.

A module gets a shortcut only if its forward is such a family's own, and reads just the names that we expect.
Other families compute other things with the same names, and what a user or a library replaced stays theirs.
A stock module that reads other names, as after a new release of transformers, gets a warning.
"""

import inspect
import types
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat, hf_compat
from torch_5d.core.patch import Change, home, is_from
from torch_5d.kernels.activation import activation_name, gated, gated_halves
from torch_5d.kernels.norm import rms_norm
from torch_5d.kernels.rotary import rotary
from torch_5d.models.hf.families import FAMILIES
from torch_5d.models.parts import ModelParts

_HOMES = {hf_compat.modeling_module(family) for family in FAMILIES}
_DECORATORS = ("transformers.", "kernels.")  # Theirs change no result.
_NORM = {"dtype", "to", "torch", "float32", "pow", "mean", "rsqrt", "variance_epsilon", "weight"}
_GEMMA_NORM = {hf_compat.GEMMA_NORM, "float", "weight", "type_as"}
_MLP = {"gate_proj", "up_proj", "down_proj", "act_fn"}
_JOINED_MLP = {"gate_up_proj", "chunk", "activation_fn", "down_proj"}
_ROTARIES = {"apply_rotary_pos_emb": False, "apply_rotary_pos_emb_interleave": True}  # whether it interleaves


def changes(parts: ModelParts, compiled: bool = False) -> list[Change]:
    """Blocks that will be `compiled` are left as they are, since the compiler fuses more."""
    modules = parts.model.modules() if parts.known else ()
    left = {module for block in parts.blocks.values() for module in block.modules()} if compiled else set()
    found = [(module, _fused_forward(module)) for module in modules if module not in left]
    missed = [module for module, forward in found if not forward and _is_unrecognised(module)]
    warn_of_unrecognised(missed, "it runs without fused kernels")
    return [(vars(module), "forward", forward) for module, forward in found if forward]


def warn_of_unrecognised(modules: list[Any], consequence: str) -> None:
    """Once for each class, however many layers have it."""
    for name in sorted({type(module).__name__ for module in modules}):
        warnings.warn(
            f"torch-5d does not recognise the code of {name} in this release of transformers, so "
            f"{consequence}. Training is correct, but slower. Upgrade torch-5d or downgrade transformers.",
            stacklevel=1,
        )


def is_unchanged(module: Any, *methods: str) -> bool:
    """Whether it is of a known family's class, and nobody has replaced any of these methods."""
    kind = type(module)
    own = (_is_shipped(getattr(kind, name)) for name in methods if hasattr(kind, name))
    return kind.__module__ in _HOMES and not vars(module).keys() & set(methods) and all(own)


def _is_shipped(function: Any) -> bool:
    """Whether a release may have put it in a known family. Another family's was put there by the user."""
    inner = inspect.unwrap(function)
    return is_from(function, _DECORATORS) and (
        _is_stock(inner) or not home(inner).startswith(hf_compat.MODELS)
    )


def _is_unrecognised(module: Any) -> bool:
    """Whether a module without a shortcut is a stock norm, MLP or attention that should have had one."""
    name = type(module).__name__
    # GPT-2 has neither a gate nor a rotary embedding.
    if name.startswith("GPT2") or not name.endswith(("RMSNorm", "MLP", "Attention")):
        return False
    if not is_unchanged(module, "forward", hf_compat.GEMMA_NORM):
        return False
    forward = inspect.unwrap(type(module).forward)
    if not _is_stock(forward):
        return True
    if name.endswith("Attention"):
        scope = forward.__globals__
        return all(_is_shipped(scope[key]) for key in (*_ROTARIES, "rotate_half") if key in scope)
    # An MLP that we do recognise may have an activation for which there is no kernel.
    return set(forward.__code__.co_names) not in (_MLP, _JOINED_MLP)


def _fused_forward(module: Any) -> Callable[..., Any] | None:
    if type(module).__name__ == "NewGELUActivation" and activation_name(module):
        return partial(F.gelu, approximate="tanh")  # GPT-2's, spelt out in eight operators
    forward = inspect.unwrap(type(module).forward, stop=lambda f: not home(f).startswith(_DECORATORS))
    if "forward" in vars(module) or not _is_stock(forward):
        return None
    names = set(forward.__code__.co_names)
    if names == _NORM:
        return partial(_norm, module, "variance_epsilon", 0.0)
    if names == _GEMMA_NORM and _is_stock(getattr(module, hf_compat.GEMMA_NORM)):
        return partial(_norm, module, "eps", 1.0)
    if names == _MLP and (activation := activation_name(module.act_fn)):
        return partial(_mlp, module, activation)
    if names == _JOINED_MLP and (activation := activation_name(module.activation_fn)):
        return partial(_joined_mlp, module, activation)
    ours = {
        name: partial(_rotary, theirs, interleaved)
        for name, interleaved in _ROTARIES.items()
        if name in names and _is_stock(theirs := forward.__globals__[name])
    }
    if ours and _is_stock(forward.__globals__.get("rotate_half")):
        # The same code over a copy of its globals, since other models share the real ones.
        scope = forward.__globals__ | ours
        copy = types.FunctionType(forward.__code__, scope, None, forward.__defaults__, forward.__closure__)
        return types.MethodType(copy, module)
    return None


def _is_stock(function: Any) -> bool:
    return home(function) in _HOMES


def _norm(module: Any, eps: str, offset: float, hidden_states: Tensor) -> Tensor:
    weight, dtype = module.weight, hidden_states.dtype
    if dtype != weight.dtype or dtype == torch.float64 or torch.compiler.is_compiling():
        return type(module).forward(module, hidden_states)
    return rms_norm(hidden_states, weight, getattr(module, eps), offset)


def _mlp(module: Any, activation: str, x: Tensor) -> Tensor:
    if compat.has_hooks(module.act_fn):
        return type(module).forward(module, x)
    return module.down_proj(gated(module.gate_proj(x), module.up_proj(x), activation))


def _joined_mlp(module: Any, activation: str, hidden_states: Tensor) -> Tensor:
    if compat.has_hooks(module.activation_fn):
        return type(module).forward(module, hidden_states)
    return module.down_proj(gated_halves(module.gate_up_proj(hidden_states), activation))


def _rotary(
    theirs: Callable[..., Any],
    interleaved: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    usual = not (args or kwargs or cos.requires_grad) and q.dtype == k.dtype == cos.dtype
    if not usual or cos.size(-1) > q.size(-1) or torch.compiler.is_compiling():
        return theirs(q, k, cos, sin, *args, **kwargs)
    return rotary(q, k, cos, sin, interleaved)
