"""A model's routers under `parallelize`: node limits, the balance loss and the balancing bias."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import collectives
from torch_5d.core.mesh import Axis
from torch_5d.expert import visit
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


class WithLoss(torch.autograd.Function):
    """Passes `x` on, and starts a backward pass through `loss` when one reaches `x`, on whatever stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Callable[[], float | Tensor]) -> Tensor:
        ctx.one, ctx.scale = torch.ones_like(loss), scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.one * ctx.scale(), None


class Forward:
    """Takes the place of a router's `forward`.

    The ranks of `sequence` share each row's tokens, and `repeats` ranks hold each of them.
    """

    def __init__(self, routed: Routed, sequence: Axis, repeats: int) -> None:
        self.routed, self.inner, self.sequence, self.repeats = (
            routed,
            routed.module.forward,
            sequence,
            repeats,
        )

    @torch.compiler.disable
    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        routed, here = self.routed, visit.current()
        module: Any = routed.module
        if routed.own_choice:
            logits, weights, index = self.inner(x)
        else:
            x = x if isinstance(module, Router) else x.flatten(0, -2)  # as transformers' routers do
            logits, weights, index = routed.rule.route(
                x, module.weight, getattr(module, BIAS, None), routed.routing
            )
        if routed.routing.balance_loss and here is not None:
            rule, shape = routed.rule, (*here.real.shape, -1)
            choices = collectives.all_reduce(rule.choices(index.view(shape), here.real), self.sequence.group)
            each = rule.balance(logits.view(shape), here.real, choices, here.lengths)
            # A row counts as much as its tokens do in the loss, so that `tokens=` scales both alike.
            loss = (each * here.counted).sum() * (routed.routing.balance_loss / self.repeats)
            if here.first:
                here.tally.balance += loss.detach()
            weights = WithLoss.apply(weights, loss, here.scale)
        return logits, weights, index
