"""A model's routers under `parallelize`: node limits, the balance loss and the balancing bias."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import operators
from torch_5d.core.activation_checkpointing import save_or_reuse
from torch_5d.core.comm import collectives
from torch_5d.core.mesh import Axis
from torch_5d.core.operators import Operator, Options
from torch_5d.expert import moe_context
from torch_5d.expert.routing import BIAS, Router, Routing, Rule, step_bias


@dataclass
class Routed:
    """A router module, which has a `weight` [experts, h] and returns `(logits, weights, index)`."""

    module: nn.Module
    layer: int
    rule: Rule
    routing: Routing
    own_choice: bool  # whether the module's own forward still chooses

    def add_bias(self) -> None:
        """In fp32 even if the model was cast to 16 bits, which would round its small steps away."""
        if self.routing.bias_rate:
            bias = getattr(self.module, BIAS, torch.zeros(self.rule.experts, device="cpu"))
            self.module.register_buffer(BIAS, bias.to(torch.promote_types(bias.dtype, torch.float32)))

    def update_bias(self, load: Tensor) -> None:
        """`load` [layers, experts] is the same on all ranks, so all copies of the bias stay equal."""
        if self.routing.bias_rate and (bias := getattr(self.module, BIAS)) is not None:
            step_bias(bias, load[self.layer, : self.rule.experts], self.routing.bias_rate)


class BalancedRouter:
    """Its `forward` takes the place of a router's.

    The ranks of `sequence` share each row's tokens, and `repeats` ranks hold each of them.
    """

    def __init__(self, routed: Routed, sequence: Axis, repeats: int) -> None:
        self.routed, self.inner = routed, routed.module.forward
        self.sequence, self.repeats = sequence, repeats
        self.handle = operators.handle(self)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        routed = self.routed
        module: Any = routed.module
        if routed.own_choice:
            logits, weights, index = self.inner(x)
        else:
            x = x if isinstance(module, Router) else x.flatten(0, -2)  # as transformers' routers do
            logits, weights, index = routed.rule.route(
                x, module.weight, getattr(module, BIAS, None), routed.routing
            )
        if routed.routing.balance_loss:
            (weights,) = _BalanceLoss.run(self, (), weights, routed.rule.shares(logits), index)
        return logits, weights, index


class _BalanceLoss(Operator):
    """Passes a router's weights on. A backward pass that reaches them starts one through the balance loss.

    That loss is linear in each token's `shares` of its scores.
    """

    label = "balance_loss"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> Sequence[Tensor]:
        return tensors[:1]

    @staticmethod
    def forward(
        ctx: Any, owner: BalancedRouter, _: Options, weights: Tensor, shares: Tensor, index: Tensor
    ) -> tuple[Tensor]:
        here, routed = moe_context.current(), owner.routed
        ctx.here, ctx.shape = here, shares.shape
        if here is not None:
            rule, given, group = routed.rule, here.given, owner.sequence.group
            choices = save_or_reuse(
                lambda: collectives.all_reduce(given.choices(index.flatten(0, -2), rule.experts), group)
            )
            # A row counts as much as its tokens do in the loss, so that `tokens=` scales both alike.
            weight = given.counted.to(shares.dtype) * (routed.routing.balance_loss / owner.repeats)
            ctx.slopes = rule.slopes(choices.to(shares.dtype), given.lengths) * weight[:, None]
            if here.first:
                here.tally.balance += (shares.flatten(0, -2) * given.by_token(ctx.slopes)).sum()
        return (weights.clone(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        here, by_share = ctx.here, None
        if here is not None:
            by_share = here.given.by_token(ctx.slopes * here.scale()).view(ctx.shape)
        return None, None, grad, by_share, None
