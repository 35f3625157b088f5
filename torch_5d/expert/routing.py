"""Which experts a token takes, as DeepSeek-V3 chooses them: by score plus bias, within a few nodes."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_5d.core.errors import PlanError, divisors, nearest, suggest

BIAS = "e_score_correction_bias"  # transformers' name for the buffer


@dataclass(frozen=True)
class Routing:
    """How tokens choose experts, and how the load is kept even.

    Attributes:
        nodes: Groups of neighbouring experts. They are logical, so the result does not depend on the mesh.
            `None` keeps the model's own groups and its limit.
        max_nodes: How many of them a token may reach. `None` is all.
        balance_loss: The weight of the per-sequence balance loss.
        bias_rate: The step of the balancing bias, taken once for each `forward_backward`.
        capacity_factor: Drops a rank's tokens for an expert beyond this multiple of an even share.
    """

    nodes: int | None = None
    max_nodes: int | None = None
    balance_loss: float = 0.0
    bias_rate: float = 0.0
    capacity_factor: float | None = None

    def __post_init__(self) -> None:
        if not all(type(n) is int for n in (self.groups, self.reach)) or not 1 <= self.reach <= self.groups:
            raise PlanError(
                f"Routing cannot take nodes={self.groups!r} with max_nodes={self.max_nodes!r}. "
                "Use whole numbers with 1 <= max_nodes <= nodes."
            )
        for name in ("balance_loss", "bias_rate"):
            if not (isinstance(value := getattr(self, name), int | float) and 0 <= value < math.inf):
                raise PlanError(f"Routing cannot take {name}={value!r}. Use a number from 0.")
        factor = self.capacity_factor
        if factor is not None and not (isinstance(factor, int | float) and 0 < factor < math.inf):
            raise PlanError(f"Routing cannot take capacity_factor={factor!r}. Use a number above 0, or None.")

    @property
    def groups(self) -> int:
        return 1 if self.nodes is None else self.nodes

    @property
    def reach(self) -> int:
        return self.groups if self.max_nodes is None else self.max_nodes


@dataclass(frozen=True)
class Rule:
    """What a model's router does with its logits."""

    experts: int
    top_k: int
    score: str = "softmax"
    normalise: bool = True  # whether a token's weights are made to sum to 1
    scale: float = 1.0

    def check(self, routing: Routing) -> None:
        if self.score not in (known := ("softmax", "sigmoid")):
            raise PlanError(f"There is no score {self.score!r}. {suggest(str(self.score), known)}")
        if not 1 <= self.top_k <= self.experts:
            raise PlanError(f"top_k={self.top_k} must be from 1 to the {self.experts} experts.")
        if self.experts % routing.groups:
            working = nearest("nodes", routing.groups, divisors(self.experts))
            raise PlanError(
                f"nodes={routing.groups} does not divide the {self.experts} experts. Use {working}."
            )
        if routing.reach * (size := self.experts // routing.groups) < self.top_k:
            raise PlanError(
                f"max_nodes={routing.reach} of nodes={routing.groups} reaches {routing.reach * size} "
                f"experts, but a token takes {self.top_k}. Use max_nodes={-(-self.top_k // size)} or more."
            )

    def scores(self, logits: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return logits.sigmoid() if self.score == "sigmoid" else logits.softmax(-1)

    def route(self, x: Tensor, weight: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, ...]:
        """[..., h] -> logits [..., experts], and the weights and numbers of the chosen [..., top_k]"""
        dtype = torch.promote_types(x.dtype, torch.float32)
        logits = F.linear(x.to(dtype), weight.to(dtype))
        scores = self.scores(logits)
        merit = scores.detach() if bias is None else scores.detach() + bias
        if routing.reach < routing.groups:
            nodes = merit.unflatten(-1, (routing.groups, -1))
            # A node is scored by as many of its best experts as a token would take from it.
            best = nodes.topk(-(-self.top_k // routing.reach)).values.sum(-1).topk(routing.reach).indices
            closed = torch.ones_like(nodes[..., 0], dtype=torch.bool).scatter_(-1, best, False)
            merit = nodes.masked_fill(closed[..., None], -math.inf).flatten(-2)
        index = merit.topk(self.top_k).indices
        weights = scores.gather(-1, index)
        if self.normalise:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return logits, weights * self.scale, index

    def choices(self, index: Tensor, real: Tensor) -> Tensor:
        """[rows, length, top_k] -> how often each row's `real` tokens chose each expert"""
        ones = real[..., None].expand_as(index).flatten(1).long()
        return index.new_zeros(len(index), self.experts).scatter_add_(1, index.flatten(1), ones)

    def balance(self, logits: Tensor, real: Tensor, choices: Tensor, lengths: Tensor) -> Tensor:
        """These tokens' part of each row's sum over experts of f x P, which is 1 for an even load.

        f is the expert's share of the whole row's choices, times the number of experts, and P its mean
        share of a token's scores.
        """
        shares = (self.shares(logits) * real[..., None]).sum(1)
        return (shares * self.slopes(choices.to(shares.dtype), lengths)).sum(1)

    def shares(self, logits: Tensor) -> Tensor:
        scores = self.scores(logits)
        return scores / (scores.sum(-1, keepdim=True) + 1e-20)

    def slopes(self, choices: Tensor, lengths: Tensor) -> Tensor:
        """[rows, experts]: the derivative of `balance` by one real token's share."""
        return choices * (self.experts / self.top_k) / lengths.clamp(min=1).square()[:, None]


def step_bias(bias: Tensor, load: Tensor, rate: float) -> None:
    """Down for an expert above the mean load, and up for one below. The comparison is in integers."""
    bias.add_((load.sum() - len(load) * load).sign().to(bias.dtype), alpha=rate)


class Router(nn.Module):
    """A router for a model of one's own: `logits, weights, index = router(x)`.

    Under `parallelize` its balance loss and bias look after themselves. In a loop without it, add
    `balance_loss` to the loss, and call `update_bias` once a step.
    """

    e_score_correction_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        experts: int,
        top_k: int,
        routing: Routing | None = None,
        *,
        score: str = "softmax",
        normalise: bool = True,
        scale: float = 1.0,
    ) -> None:
        super().__init__()
        self.rule, self.routing = Rule(experts, top_k, score, normalise, scale), routing or Routing()
        self.rule.check(self.routing)
        self.weight = nn.Parameter(torch.empty(experts, hidden_size))
        self.register_buffer(BIAS, torch.empty(experts, dtype=torch.float32))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
        self.e_score_correction_bias.zero_()

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.rule.route(x, self.weight, self.e_score_correction_bias, self.routing)

    def balance_loss(self, logits: Tensor, index: Tensor) -> Tensor:
        """The weighted mean over sequences, from results shaped [rows, length, ...]."""
        real = torch.ones_like(index[..., 0], dtype=torch.bool)
        each = self.rule.balance(logits, real, self.rule.choices(index, real), real.sum(1))
        return self.routing.balance_loss * each.mean()

    def update_bias(self, load: Tensor) -> None:
        """`load` is each expert's count of tokens in the step, summed over all ranks."""
        # Casting the model to 16 bits casts the bias too, whose small steps would then be lost.
        self.e_score_correction_bias = self.e_score_correction_bias.float()
        step_bias(self.e_score_correction_bias, load, self.routing.bias_rate)
