"""What torchtitan's sharded weights need on CPU ranks."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from torch_5d.core import compat
from torch_5d.core.names import named_tensors


def plain_name(name: str) -> str:
    """Without what recomputation and compilation add."""
    return ".".join(word for word in name.split(".") if word not in compat.WRAPPED_MODULES)


def sum_gradients(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no other way to leave a sum undivided.


@torch.no_grad()
def initialise_as_one_process(part: nn.Module, build: Callable[[], nn.Module], seed: int | None) -> None:
    """Every rank builds the whole model, since DTensor's generator would draw all shards alike."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.initial_seed() if seed is None else seed)
        whole = named_tensors(build())
    for name, mine in (*part.named_parameters(), *part.named_buffers()):
        value = whole[plain_name(name)].detach()
        if isinstance(mine, DTensor):
            value = distribute_tensor(value, mine.device_mesh, mine.placements, src_data_rank=None)
            mine, value = mine.to_local(), value.to_local()
        mine.copy_(value)
