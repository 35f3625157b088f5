"""What the router beside a module of experts from transformers does with its logits."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.expert.routing import Routing, Rule
from torch_5d.models.trace.stubs import close, on_random_weights


def find(block: Any, trusted: bool) -> tuple[nn.Module, Rule] | None:
    """None for a router that does more than a `Rule` says. One that is not `trusted` gets a trial."""
    module = getattr(block, "router", None) or getattr(block, "gate", None)
    if module is not None and hasattr(module, "parameter_name"):  # LoRA adds to its weight while it runs.
        module = module.get_base_layer()
    if module is None or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    scale = getattr(module, "routed_scaling_factor", None)
    rule = Rule(
        experts=len(module.weight),
        top_k=getattr(module, "top_k", 0),
        score="softmax" if scale is None else "sigmoid",
        normalise=bool(getattr(module, "norm_topk_prob", True)),
        scale=scale or 1.0,
    )
    if trusted:
        return module, rule
    guesses = itertools.product(("softmax", "sigmoid"), (rule.normalise, not rule.normalise))
    rules = (dataclasses.replace(rule, score=score, normalise=normalise) for score, normalise in guesses)
    return next(((module, rule) for rule in rules if _follows(module, rule)), None)


def _follows(module: Any, rule: Rule) -> bool:
    """Whether it gives the experts that it chose the weights that the rule would."""
    with on_random_weights(module):
        x = torch.randn(16, module.weight.size(1), device="cpu")
        try:
            logits, weights, index = module(x)
        except (TypeError, ValueError, RuntimeError):
            return False
        tensors = all(isinstance(y, Tensor) for y in (logits, weights, index))
        if not tensors or index.shape != (len(x), rule.top_k):
            return False
        own = rule.route(x, module.weight, None, Routing())[0]
    chosen = rule.scores(own).gather(1, index.long())
    chosen = chosen / chosen.sum(1, keepdim=True) if rule.normalise else chosen
    return close(logits, own) and close(weights, chosen * rule.scale)
