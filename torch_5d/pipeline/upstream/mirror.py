"""Keeps the two copies of a stage equal. Both ranks call each function, for their stages in order."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from torch_5d.core import compat
from torch_5d.core.collectives import exchange


@torch.no_grad()
def copy_from_owner(module: nn.Module, owner: bool, peer: int, group: ProcessGroup) -> None:
    state = [compat.local(x) for x in (*module.parameters(), *module.buffers())]
    if owner:
        exchange([(peer, x.contiguous()) for x in state], (), group).wait()
        return
    received = [x.new_empty(x.shape) for x in state]
    exchange((), [(peer, x) for x in received], group).wait()
    for mine, theirs in zip(state, received, strict=True):
        mine.copy_(theirs)


@torch.no_grad()
def sum_gradients(module: nn.Module, peer: int, group: ProcessGroup) -> None:
    """Both get the same bits, as a + b is b + a. A weight that neither copy used keeps no gradient."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    if not weights:
        return
    grads = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    used = torch.tensor([weight.grad is not None for weight in weights], dtype=torch.uint8)
    mine = [*map(compat.local, grads), used.to(weights[0].device)]
    theirs = [x.new_empty(x.shape) for x in mine]
    exchange([(peer, x.contiguous()) for x in mine], [(peer, x) for x in theirs], group).wait()
    for a, b in zip(mine, theirs, strict=True):
        a += b
    for weight, grad, count in zip(weights, grads, mine[-1].tolist(), strict=True):
        weight.grad = grad if count else None


def swap(results: Any, peer: int, group: ProcessGroup, device: torch.device) -> Any:
    """The peer's `results`, which are nested containers of tensors."""
    leaves, structure = compat.flatten(results)
    outline = [torch.empty_like(x, device="meta") if isinstance(x, Tensor) else x for x in leaves]
    other: list[Any] = [None]
    for sends in (True, False) if group.rank() < peer else (False, True):
        if sends:
            message = [compat.unflatten(outline, structure)]
            dist.send_object_list(message, group=group, group_dst=peer, device=device, use_batch=True)
        else:
            dist.recv_object_list(other, group=group, group_src=peer, device=device, use_batch=True)
    outline, structure = compat.flatten(other[0])
    theirs = [x.new_empty(x.shape, device=device) if isinstance(x, Tensor) else x for x in outline]
    exchange(
        [(peer, x.contiguous()) for x in leaves if isinstance(x, Tensor)],
        [(peer, x) for x in theirs if isinstance(x, Tensor)],
        group,
    ).wait()
    return compat.unflatten(theirs, structure)
