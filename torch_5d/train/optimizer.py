"""The recipe's optimizer, over the weights that train."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from torch_5d.model import program_of
from torch_5d.optim.muon import Muon
from torch_5d.optim.offloaded import BF16AdamW, OffloadedAdamW
from torch_5d.recipe.keys import Recipe
from torch_5d.recipe.trainable import is_matrix


class Optimizers(list[torch.optim.Optimizer]):
    """Several that step as one. It is a list, which is how a checkpoint takes them."""

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self for group in optimizer.param_groups]

    @property
    def state(self) -> Mapping[Any, Any]:
        return ChainMap(*(dict(optimizer.state) for optimizer in self))

    def step(self) -> None:
        for optimizer in self:
            optimizer.step()

    def zero_grad(self) -> None:
        for optimizer in self:
            optimizer.zero_grad()


def build(model: nn.Module, recipe: Recipe, undecayed: Collection[str] = ()) -> Any:
    """With `undecayed` names, each optimizer has two groups, though this rank may own none of them."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}

    def groups(names: Collection[str]) -> list[dict[str, Any]]:
        kinds = (False, True) if undecayed else (False,)
        return [{"params": [weights[x] for x in names if (x in undecayed) == kind]} for kind in kinds]

    optimizers, name = Optimizers(), recipe.optimizer.name
    matrices = _in_blocks(model, weights) if name == "Muon" else {}
    others = groups([x for x in weights if x not in matrices])
    optimizers.append(_adam(others, recipe))
    if name == "Muon":
        optimizers.append(Muon(groups(matrices)))
    configure(optimizers, recipe)
    return optimizers


def _adam(groups: list[dict[str, Any]], recipe: Recipe) -> torch.optim.Optimizer:
    keys = recipe.torch_5d
    if keys.moments_dtype:
        return BF16AdamW(groups, offload=keys.offload_optimizer)
    if keys.offload_optimizer:
        return OffloadedAdamW(groups)
    stock = torch.optim.Adam if recipe.optimizer.name == "Adam" else torch.optim.AdamW
    return stock(groups, **_adam_options(recipe))


def _in_blocks(model: nn.Module, weights: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """The blocks' matrices."""
    parts = program_of(model).parts
    blocks = tuple(f"{name}." for name in (*parts.blocks, *parts.twins))
    return {name: x for name, x in weights.items() if name.startswith(blocks) and is_matrix(name, x)}


def configure(optimizers: Optimizers, recipe: Recipe) -> None:
    """Sets the recipe's values, which win over a checkpoint's."""
    adam = _adam_options(recipe) | {"decoupled_weight_decay": recipe.optimizer.name != "Adam"}
    # Scaled to the size of AdamW's updates, Muon's take the same rate and decay.
    muon = {name: adam[name] for name in ("lr", "weight_decay")}
    muon |= {"momentum": recipe.torch_5d.muon_momentum, "adjust_lr_fn": "match_rms_adamw"}
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.param_groups):
            group.update(muon if isinstance(optimizer, Muon) else adam)
            if index:
                group["weight_decay"] = 0.0


def _adam_options(recipe: Recipe) -> dict[str, Any]:
    settings = recipe.optimizer
    return {
        "lr": settings.lr,
        "betas": (settings.beta1, settings.beta2),
        "eps": settings.eps,
        "weight_decay": settings.weight_decay,
        "fused": settings.implementation == "fused",
        "foreach": settings.implementation == "foreach",
    }
