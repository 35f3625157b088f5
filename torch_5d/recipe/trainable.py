"""Which weights a recipe trains: its LoRA adapter, and all that it does not freeze."""

import fnmatch
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torch_5d.core.errors import PlanError
from torch_5d.models.hf import lora as wrappers
from torch_5d.models.hf import peft_files
from torch_5d.models.hf.precision import kept_in_fp32
from torch_5d.recipe import architecture, lora
from torch_5d.recipe.described import weights_name
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Recipe
from torch_5d.weights import carried
from torch_5d.weights.add_mtp import add_mtp


def empty_model(recipe: Recipe, config: Any, stored: Mapping[str, Any] | None = None) -> Any:
    """The model that the recipe trains, on the meta device, with frozen matrices in bf16 if they are so.

    `stored` has the dtype and shape of each of the starting weights. Without it, the config is believed.
    """
    model = applied(architecture.empty_model(config, recipe.training.dtype), recipe)
    main = config.dtype or (None if weights_name(recipe) else torch.bfloat16)
    main = carried.main_dtype({"tensors": stored}) if stored else main
    # Blocks would round these to bf16 anyway. Weights that are stored wider must reach the export whole.
    if main == torch.bfloat16 and recipe.training.mixed_precision_param == "bfloat16":
        wide = {key for key, (dtype, _) in (stored or {}).items() if dtype != "BF16"}
        kept = {id(getattr(*slot)) for slot in kept_in_fp32(model, torch.bfloat16)}
        for name, weight in model.named_parameters():
            stays = weight.requires_grad or id(weight) in kept or peft_files.base_name(model, name) in wide
            if is_matrix(name, weight) and not stays:
                weight.data = weight.data.to(torch.bfloat16)
    return model


def applied(model: Any, recipe: Recipe, shrunk: bool = False) -> Any:
    """`model` with the recipe's multi-token prediction, adapter and `requires_grad`.

    A `shrunk` copy of the recipe's model may lack the layers that it names.
    """
    keys = recipe.torch_5d
    shrunk |= isinstance(keys.config, architecture.WholeConfig)
    if keys.mtp_weight and keys.lora is not None:
        raise InputError("An adapter has no place for multi-token prediction. Remove torch_5d.mtp_weight.")
    if keys.mtp_weight:
        try:
            add_mtp(model, keys.mtp_weight)
        except PlanError as error:
            raise InputError(f"torch_5d.mtp_weight: {error}") from None
    if keys.lora is not None:
        model = lora.with_adapter(model, keys.lora, shrunk)
    elif keys.merge_lora:
        raise InputError("torch_5d.merge_lora needs a [torch_5d.lora] table.")
    for name in picked(model, "torch_5d.freeze", keys.freeze, strict=not shrunk):
        model.get_parameter(name).requires_grad_(False)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("The recipe leaves no weight to train. Freeze less in torch_5d.freeze.")
    return model


def is_matrix(name: str, weight: torch.Tensor) -> bool:
    """Or a stack of experts' matrices. Not a convolution, a table of biases or a recurrent layer's decays."""
    if weight.ndim == 3:
        return "experts" in name
    return weight.ndim == 2 and name.endswith("weight")


def picked(model: nn.Module, key: str, patterns: Sequence[str], strict: bool = True) -> frozenset[str]:
    """The names of the weights that the patterns of `key` match, and of those tied to them.

    A pattern matches a weight or a module around it, by its name without PEFT's prefix.
    """
    weights, prefix = dict(model.named_parameters(remove_duplicate=False)), wrappers.core(model)[0]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    kinds = {
        "biases": lambda name: name.endswith("bias"),
        "norms": lambda name: "norm" in type(model.get_submodule(name.rpartition(".")[0])).__name__.lower(),
        "embeddings": lambda name: id(weights[name]) in tables,
    }
    plain = {name.removeprefix(prefix): name for name in weights}
    found: set[int] = set()
    for pattern in patterns:
        if is_kind := kinds.get(pattern.strip().lower()):
            names = list(filter(is_kind, weights))
        else:
            names = [plain[name] for x in (pattern, f"{pattern}.*") for name in fnmatch.filter(plain, x)]
            if strict and not names:
                raise InputError(
                    f"{key}: {pattern!r} matches no weight. Use 'norms', 'biases', 'embeddings', or a "
                    f"pattern such as '*.{next(iter(plain)).partition('.')[2]}'."
                )
        found |= {id(weights[name]) for name in names}
    return frozenset(name for name, weight in weights.items() if id(weight) in found)
