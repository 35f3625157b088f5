"""Initial weights on CPU ranks, where DTensor's generator would give every shard the same numbers."""

from collections.abc import Callable

import torch
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor

from torch_5d.core import compat


def plain_name(name: str) -> str:
    """Without what recomputation and compilation add."""
    return ".".join(word for word in name.split(".") if word not in compat.WRAPPED_MODULES)


@torch.no_grad()
def initialise_as_one_process(part: nn.Module, build: Callable[[], nn.Module], seed: int | None) -> None:
    """Every rank makes the whole model with `build`, and keeps its shards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(torch.initial_seed() if seed is None else seed)
        model = build()
    whole = dict(
        [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    )
    for name, mine in (*part.named_parameters(), *part.named_buffers()):
        value = whole[plain_name(name)].detach()
        if isinstance(mine, DTensor):
            value = distribute_tensor(value, mine.device_mesh, mine.placements, src_data_rank=None)
            mine, value = mine.to_local(), value.to_local()
        mine.copy_(value)
