"""Our routing and dispatch in the place of the `forward` of torchtitan's `MoE`.

Under tensor parallelism each rank routes its own share of the sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.overrides import TorchFunctionMode

from torch_5d.core.comm import collectives
from torch_5d.expert.routing import Routing, Rule, step_bias
from torch_5d.expert.token_copies import count
from torch_5d.titan import release
from torch_5d.titan.experts import Project, TitanExperts
from torch_5d.titan.settings import Settings
from torch_5d.titan.v0_2.families import family_of, settings_of

_WIDTH = {"w1": 1, "w2": 2, "w3": 1}  # where each weight has an expert's width


def routing_of(args: Any, settings: Settings) -> tuple[Rule, Routing] | None:
    """None if the model's own router chooses."""
    if not (settings.routing_nodes or settings.routing_max_nodes or settings.balance_loss):
        return None
    own = args.moe_args
    nodes, reach = settings.routing_nodes, settings.routing_max_nodes
    if nodes is None:
        nodes, reach = own.num_expert_groups or 1, reach or own.num_limited_groups
    rule = Rule(own.num_experts, own.top_k, own.score_func, own.route_norm, own.route_scale)
    rule.check(routing := Routing(nodes, reach, settings.balance_loss or 0.0))
    return rule, routing


class _Gated(TitanExperts):
    module: Any
    weighs_inputs: bool
    __call__ = TitanExperts.run

    def expert(self, rows: Tensor, weights: Tensor, project: Project) -> Tensor:
        rows = rows * weights if self.weighs_inputs else rows
        hidden = F.silu(project(rows, self.module.w1)) * project(rows, self.module.w3)
        return project(hidden if self.weighs_inputs else hidden * weights, self.module.w2)


class _WithLoss(torch.autograd.Function):
    """Passes `x` on, and starts a backward pass through `loss` when one reaches `x`, on whatever stage."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Callable[[], float | Tensor]) -> Tensor:
        ctx.one, ctx.scale = torch.ones_like(loss), scale
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, ctx.one * ctx.scale(), None


class CountsOnCpu(TorchFunctionMode):
    """torchtitan's router counts with `histc` on integers, which has no CPU kernel."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.histc and args[0].is_cpu:
            return count(args[0], kwargs["bins"])
        return func(*args, **kwargs or {})


@dataclass
class TitanMoE:
    module: Any
    ours: tuple[Rule, Routing] | None
    sequence: list[ProcessGroup]  # whose ranks share a row's tokens
    rows: int  # in a step, on all ranks
    bias_rate: float

    @torch.compiler.disable
    def __call__(self, x: Tensor) -> Tensor:
        moe, shared = self.module, []
        x = x.to_local() if isinstance(x, DTensor) else x
        weights, index = self._route(x)
        if self.bias_rate and weights.requires_grad:
            # Counted in the backward pass, which neither recomputation nor validation repeats.
            weights.register_hook(lambda _: self._count(index))

        def meanwhile() -> None:
            if moe.shared_experts is not None:
                shared.append(moe.shared_experts(x))

        routed = moe.experts(x.flatten(0, 1), index, weights, meanwhile).view_as(x)
        return routed + shared[0] if shared else routed

    def _count(self, index: Tensor) -> None:
        load = self.module.tokens_per_expert
        load += count(index, len(load))

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        moe = self.module
        if self.ours is None:
            with CountsOnCpu():
                weights, index, _ = moe.router(x.flatten(0, 1), moe.expert_bias)
            return weights, index
        (rule, routing), gate = self.ours, moe.router.gate.weight
        gate = gate.to_local(grad_placements=[Partial()]) if isinstance(gate, DTensor) else gate
        logits, weights, index = rule.route(x, gate, moe.expert_bias, routing)
        if routing.balance_loss and weights.requires_grad:
            real = torch.ones_like(index[..., 0], dtype=torch.bool)
            choices = rule.choices(index, real)
            for group in self.sequence:
                choices = collectives.all_reduce(choices, group)
            loss = rule.balance(logits, real, choices, choices.sum(1) // rule.top_k).sum()
            weights = _WithLoss.apply(weights, loss, lambda: routing.balance_loss / self.rows)
        return weights.flatten(0, 1), index.flatten(0, 1)


def _placement(dims: Any) -> tuple[DeviceMesh | None, ProcessGroup | None, int]:
    """torchtitan's mesh for experts, all of its ranks as a group, and how many share an expert."""
    if dims.ep_enabled and dims.etp_enabled:
        # Those two are the innermost dimensions.
        return dims.get_mesh(["ep", "etp"]), dist.new_subgroups(dims.ep * dims.etp)[0], dims.etp
    line = dims.get_optional_mesh("ep" if dims.ep_enabled else "tp")
    return line, line and line.get_group(), 1 if dims.ep_enabled else dims.tp


def apply(models: list[Any], dims: Any, job: Any, rows: int) -> None:
    """Every rank calls it once, with all of its stages."""
    args, settings = models[0].model_args, settings_of(job)
    where, group, width = _placement(dims)
    sequence = [line.get_group() for line in map(dims.get_optional_mesh, ("cp", "tp")) if line is not None]
    own_rate = args.moe_args.load_balance_coeff if family_of(job).balances else None
    rate = (own_rate if settings.bias_rate is None else settings.bias_rate) or 0.0
    node, device = settings.node, torch.device(release.device_type())
    for moe in (block.moe for model in models for block in model.layers.values() if block.moe_enabled):
        if where is not None:
            _cut_experts(moe.experts, where)
        if dims.tp_enabled:
            _cut_the_rest(moe, dims.get_mesh("tp"))
        experts = _Gated(moe.experts.num_experts, group, width, node, device)
        experts.module, experts.weighs_inputs = moe.experts, moe.score_before_experts
        moe.experts.forward = experts
        moe.forward = TitanMoE(moe, routing_of(args, settings), sequence, rows, rate)


def _cut_experts(experts: nn.Module, where: DeviceMesh) -> None:
    for name, width in _WIDTH.items():
        placements = [Shard(0 if dim == "ep" else width) for dim in where.mesh_dim_names or ()]
        setattr(experts, name, nn.Parameter(distribute_tensor(getattr(experts, name), where, placements)))


def _cut_the_rest(moe: Any, tp: DeviceMesh) -> None:
    parallelize_module(moe.router.gate, tp, SequenceParallel(sequence_dim=0, use_local_output=True))
    if moe.shared_experts is not None:
        plan = {
            "shared_experts": PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "shared_experts.w[13]": ColwiseParallel(),
            "shared_experts.w2": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(moe, tp, plan)


def _balanced(model: nn.Module) -> list[TitanMoE]:
    return [m.forward for m in model.modules() if isinstance(m.forward, TitanMoE) and m.forward.bias_rate]


def loads(model: nn.Module) -> list[Tensor]:
    return [mixture.module.tokens_per_expert for mixture in _balanced(model)]


@torch.no_grad()
def update_biases(parts: list[nn.Module], dims: Any) -> None:
    if not (mixtures := [mixture for part in parts for mixture in _balanced(part)]):
        return
    totals = torch.stack([mixture.module.tokens_per_expert for mixture in mixtures]).long()
    for line in map(dims.get_optional_mesh, ("loss", "tp")):
        totals = totals if line is None else collectives.all_reduce(totals, line.get_group())
    for mixture, load in zip(mixtures, totals, strict=True):
        step = torch.zeros_like(mixture.module.expert_bias)
        step_bias(step, load, mixture.bias_rate)
        mixture.module.expert_bias += step - step.mean()  # torchtitan keeps the mean where it was.
        mixture.module.tokens_per_expert.zero_()
