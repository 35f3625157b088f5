"""Models with PEFT's LoRA layers: each is described as the model without them, and then mapped."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from torch_5d.core import compat, hf_compat
from torch_5d.core.errors import PlanError
from torch_5d.core.patch import Change
from torch_5d.models.hf import peft_files
from torch_5d.tensor import Column, Row

Factors = Callable[[str], list[tuple[Tensor, Tensor, float]]]


def core(model: nn.Module) -> tuple[str, Any]:
    """The model inside a PeftModel, and what precedes its names there."""
    if not peft_files.is_peft(model):
        return "", model
    wrapper: Any = model
    for config in wrapper.peft_config.values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise PlanError(f"PEFT's {type(config).__name__} changes the model's inputs. Use plain LoRA.")
    inner = wrapper.get_base_model()
    return next(f"{name}." for name, module in model.named_modules() if module is inner), inner


def _inward(module: Any) -> str | None:
    """The name of the layer that a wrapper of PEFT's runs in place of the model's own."""
    if hf_compat.is_a(module, "BaseTunerLayer"):
        return "base_layer"
    if hf_compat.is_a(module, "TrainableTokensWrapper"):
        return "token_adapter"
    if hf_compat.is_a(module, "ModulesToSaveWrapper"):
        saved = [name for name in module.active_adapters if name in module.modules_to_save]
        return f"modules_to_save.{saved[0]}" if saved else "original_module"
    return None


def trains_tokens(module: nn.Module) -> bool:
    return hf_compat.is_a(module, "TrainableTokensLayer")


def inner_name(model: nn.Module, name: str) -> str:
    """What a module of the model without wrappers is called in the model with them."""
    found, module = [], model
    for key in name.split("."):
        step: str | None = key
        while step:
            found.append(step)
            module = module.get_submodule(step)
            step = _inward(module)
    return ".".join(found)


def unwrapped(model: nn.Module) -> list[Change]:
    """Puts each wrapped layer in its wrapper's place."""
    return [
        (compat.children(module), key, module.get_submodule(inner_name(module, key)))
        for module in model.modules()
        for key, child in compat.children(module).items()
        if _inward(child) and not _inward(module)
    ]


def replaced(model: nn.Module) -> set[str]:
    """The weights of modules that PEFT trains a copy of."""
    copied = (
        item for item in model.named_modules() if (_inward(item[1]) or "").startswith("modules_to_save")
    )
    return {
        f"{name}.{key}"
        for name, x in copied
        for key, _ in x.named_parameters()
        if key.startswith("original_")
    }


def skipping_absent(model: nn.Module) -> list[Change]:
    """PEFT walks its tables of tensors to switch adapters, and another pipeline stage's are None here."""
    tables = [
        x for x in model.modules() if isinstance(x, nn.ParameterDict) or type(x).__name__ == "BufferDict"
    ]
    walks = {"items": _items, "values": _values}
    return [(vars(table), name, partial(walk, table)) for table in tables for name, walk in walks.items()]


def _items(table: Any) -> list[tuple[str, Tensor]]:
    return [(key, x) for key, x in type(table).items(table) if x is not None]


def _values(table: Any) -> list[Tensor]:
    return [x for _, x in _items(table)]


def is_plain(model: nn.Module) -> bool:
    """Whether its wrappers, if any, only add B(A(x)) to linear layers. Others need a trial run."""
    tuners = [module for module in model.modules() if _inward(module) == "base_layer"]
    tuners = [module for module in tuners if not trains_tokens(module)]
    return all(hf_compat.is_a(m, "LoraLinear") and not m.lora_variant for m in tuners)


def styles(model: nn.Module, name: str, style: Column | Row) -> dict[str, Column | Row]:
    """A Column's B is cut as it is, and a Row's A. The other factor is small, and every rank has it."""
    inner = inner_name(model, name)
    found = {inner: style}
    if inner.endswith(".base_layer"):
        table = f"{inner.removesuffix('.base_layer')}.{'lora_B' if isinstance(style, Column) else 'lora_A'}"
        layer = model.get_submodule(inner.removesuffix(".base_layer"))
        keys = compat.children(model.get_submodule(table)) if hasattr(layer, "lora_A") else ()
        found |= {f"{table}.{key}": dataclasses.replace(style, transposed=False) for key in keys}
    return found


def around(model: nn.Module, name: str) -> tuple[str, list[Any]]:
    """The outermost name of a wrapped module, and its wrappers."""
    wrappers = []
    while name.endswith(".base_layer"):
        wrappers.append(model.get_submodule(name := name.removesuffix(".base_layer")))
    return name, wrappers


def expert_factors(wrappers: list[Any]) -> tuple[list[Change], Factors]:
    """PEFT would add a whole update to stacked experts. They apply its two factors themselves instead."""
    if not all(hasattr(wrapper, "get_delta_factors") for wrapper in wrappers):
        raise PlanError("Adapters on stacked experts must be LoRA's, from peft 0.22 or later.")

    def factors(parameter: str) -> list[tuple[Tensor, Tensor, float]]:
        own = (w for w in wrappers if w.parameter_name == parameter and not (w.disable_adapters or w.merged))
        return [w.get_delta_factors(key) for w in own for key in w.active_adapters if key in w.lora_A]

    return [(vars(wrapper), "forward", wrapper.base_layer) for wrapper in wrappers], factors
