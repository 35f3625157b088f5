"""Sequence parallelism under upstream's `parallelize_module`: a style for each block.

The first block keeps its rank's tokens, and the last gathers them again, so the model's own forward makes
positions and masks for the whole sequence. In between, each collective's backward is its adjoint, and every
weight that the tensor ranks share has its gradient summed.
"""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core import compat
from torch_5d.core.comm import collectives
from torch_5d.core.comm.autograd_collectives import SEQUENCE, AutogradCollective
from torch_5d.core.dtensor_parameters import cutting_ranks
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import only_group
from torch_5d.core.patch import parameter_slots
from torch_5d.tensor.region import RegionForward
from torch_5d.tensor.upstream import BY_SEQUENCE

_SUMMED = "summed_over_tp"


@dataclass(kw_only=True)
class SequenceParallelBlock(ParallelStyle):
    first: bool
    last: bool

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        group = only_group(device_mesh)
        for inside in module.modules():
            vars(inside)[BY_SEQUENCE] = True
            # FSDP2 may hold any of these, and puts other parameters in place just before each runs.
            if inside is module or compat.parameters(inside):
                inside.register_forward_pre_hook(lambda running, _: _sum_shared_gradients(running, group))
        split = _split(group)
        inner = RegionForward(module.forward, split) if self.first else module.forward

        def gathering(*args: Any, **kwargs: Any) -> Any:
            (hidden, *others), structure = compat.flatten(inner(*args, **kwargs))
            return compat.unflatten([split.adjoint(hidden), *others], structure)

        vars(module)["forward"] = gathering if self.last else inner
        return module


def _split(group: ProcessGroup) -> AutogradCollective:
    """[b, s, h] -> [b, s/tp, h], for a tensor whose gradient is whole on every rank."""

    def own(x: Tensor) -> Tensor:
        if x.size(SEQUENCE) % group.size():
            raise ValueError(
                f"Sequence parallelism over {group.size()} ranks cannot split {x.size(SEQUENCE)} tokens. "
                f"Pad the rows to a multiple of {group.size()}."
            )
        return x.chunk(group.size(), SEQUENCE)[group.rank()].clone()

    return AutogradCollective(own, lambda grad: collectives.all_gather(grad, SEQUENCE, group))


def _sum_shared_gradients(module: nn.Module, group: ProcessGroup) -> None:
    def summed(grad: Tensor) -> Tensor:
        total = collectives.all_reduce(compat.local(grad), group)
        if not isinstance(grad, DTensor):
            return total
        return DTensor.from_local(
            total, grad.device_mesh, grad.placements, shape=grad.shape, stride=grad.stride()
        )

    for name, (owner, key), weight in parameter_slots(module):
        if _SUMMED in vars(weight) or not (weight.requires_grad and weight.is_leaf):
            continue
        apart = len(cutting_ranks(owner, key) & set(dist.get_process_group_ranks(group)))
        if 1 < apart < group.size():
            raise PlanError(
                f"{name} is spread over {apart} of the {group.size()} tensor ranks. Give ExpertParallel a "
                "mesh with all of them, or with none."
            )
        vars(weight)[_SUMMED] = apart <= 1 and weight.register_hook(summed)
