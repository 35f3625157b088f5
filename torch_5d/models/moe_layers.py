"""Finds the router and the shared experts beside each module of experts, and what the plan wants of them."""

import dataclasses
import warnings
from typing import Any

from torch import nn

from torch_5d.core.errors import PlanError
from torch_5d.expert.apply import MoELayer
from torch_5d.expert.balance import Routed
from torch_5d.expert.routing import BIAS, Router, Routing
from torch_5d.models import tiled_mlps
from torch_5d.models.hf import families, lora, routers
from torch_5d.models.parts import ModelParts


def find_moe_layers(parts: ModelParts, routing: Routing | None, stock: bool = False) -> list[MoELayer]:
    """`stock` says that the blocks are a known family's own."""
    config: Any = getattr(parts.core, "config", None)
    config = config.get_text_config() if parts.derived else config
    own_loss = (
        getattr(config, "router_aux_loss_coef", 0) if getattr(config, "output_router_logits", False) else 0
    )
    if routing is not None and not parts.experts:
        raise PlanError("The plan has a Routing, but the model has no experts. Leave routing=None.")
    if own_loss and not (routing and routing.balance_loss):
        warnings.warn(
            "The config has output_router_logits=True. That balance loss would depend on the layout, so the "
            "model gets the per-sequence one at the same strength, in model.metrics['balance_loss'].",
            stacklevel=4,
        )
    found = []
    for layer, (name, experts) in enumerate(parts.experts.items()):
        name, wrappers = lora.around(parts.model, name)
        parent = parts.model.get_submodule(name.rpartition(".")[0])
        routed = _routed(parent, name, layer, routing, own_loss, parts, config)
        shared = getattr(parent, "shared_experts", None) if parts.known else None
        factors = lora.expert_factors(wrappers)[1] if wrappers else None
        found.append(MoELayer(experts, shared, routed, factors, tiled_mlps.is_added(parts, name, stock)))
    served = {mixture.routed.module for mixture in found if mixture.routed}
    for name, module in parts.model.named_modules():
        if isinstance(module, Router) and module not in served:
            raise PlanError(f"{name} is a Router with no experts beside it. Name them in the spec's experts.")
    return found


def _routed(
    parent: nn.Module,
    name: str,
    layer: int,
    routing: Routing | None,
    own_loss: float,
    parts: ModelParts,
    config: Any,
) -> Routed | None:
    ours = [child for child in parent.children() if isinstance(child, Router)]
    if ours:
        own = ours[0].routing
        if routing is not None and routing.nodes is None:
            routing = dataclasses.replace(routing, nodes=own.nodes, max_nodes=own.max_nodes)
        routed = Routed(ours[0], layer, ours[0].rule, routing or own, own_choice=False)
    elif routing is None and not own_loss:
        return None
    elif (parts.known or parts.derived) and (found := routers.find(parent, trusted=parts.known)):
        module, rule = found
        own_choice = routing is None
        if routing is not None and routing.nodes is None and families.limits_nodes(config):
            # Only its own forward scores the groups as it was trained to, and that reads no bias of ours.
            own_choice = hasattr(module, BIAS) or not routing.bias_rate
            if not own_choice:
                routing = dataclasses.replace(routing, nodes=config.n_group, max_nodes=config.topk_group)
        routed = Routed(module, layer, rule, routing or Routing(), own_choice)
    else:
        raise PlanError(
            f"A Routing or a balance loss needs a softmax or sigmoid top-k router, and none is beside "
            f"{name}. Use torch_5d.Router there, or leave routing=None and output_router_logits=False."
        )
    if own_loss and not routed.routing.balance_loss:
        # transformers' term is a mean over layers, and top_k for an even load. Ours is a sum of ones.
        weight = own_loss * routed.rule.top_k / len(parts.experts)
        routed.routing = dataclasses.replace(routed.routing, balance_loss=weight)
    routed.rule.check(routed.routing)
    return routed
