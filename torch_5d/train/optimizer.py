"""The optimizer, and the weights that it does not decay."""

import fnmatch
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import nn

from torch_5d.optim.offloaded import OffloadedAdamW
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.keys import Optimizer


def undecayed(model: nn.Module, patterns: Sequence[str]) -> frozenset[str]:
    """The names, in the whole model, that `torch_5d.no_weight_decay` picks."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    tables = [module.weight for module in model.modules() if isinstance(module, nn.Embedding)]
    kinds = {
        "biases": {name for name in weights if name.endswith("bias")},
        "norms": {name for name in weights if _is_norm(model, name)},
        "embeddings": {name for name, weight in weights.items() if any(weight is table for table in tables)},
    }
    picked: set[int] = set()
    for pattern in patterns:
        names = kinds.get(pattern.strip().lower())
        if names is None and not (names := {name for name in weights if fnmatch.fnmatchcase(name, pattern)}):
            raise InputError(
                f"torch_5d.no_weight_decay: {pattern!r} matches no weight. Use 'norms', 'biases', "
                f"'embeddings', or a pattern such as '*.{next(iter(weights)).partition('.')[2]}'."
            )
        picked |= {id(weights[name]) for name in names}
    return frozenset(name for name, weight in weights.items() if id(weight) in picked)


def _is_norm(model: nn.Module, name: str) -> bool:
    module = model.get_submodule(name.rpartition(".")[0])
    return "norm" in type(module).__name__.lower()


def build(
    model: nn.Module, settings: Optimizer, exempt: Collection[str], offload: bool = False
) -> torch.optim.Optimizer:
    """With `exempt` names, every rank has two groups, though it may own none of them."""
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if exempt:
        apart = {id(weight): weight for name, weight in model.named_parameters() if name in exempt}
        groups = [
            {"params": [weight for weight in model.parameters() if id(weight) not in apart]},
            {"params": list(apart.values())},
        ]
    stock = getattr(torch.optim, settings.name)
    optimizer = OffloadedAdamW(groups) if offload else stock(groups, **_options(settings))
    configure(optimizer, settings)
    return optimizer


def configure(optimizer: torch.optim.Optimizer, settings: Optimizer) -> None:
    """Sets the recipe's values, which win over a checkpoint's."""
    for index, group in enumerate(optimizer.param_groups):
        group.update(_options(settings), decoupled_weight_decay=settings.name == "AdamW")
        if index:
            group["weight_decay"] = 0.0


def _options(settings: Optimizer) -> dict[str, Any]:
    return {
        "lr": settings.lr,
        "betas": (settings.beta1, settings.beta2),
        "eps": settings.eps,
        "weight_decay": settings.weight_decay,
        "fused": settings.implementation == "fused",
        "foreach": settings.implementation == "foreach",
    }
