"""Modules that two pipeline ranks hold: DualPipe's mirrored stages, and a head tied to the embedding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from torch_5d.core import compat, shadows
from torch_5d.core.comm.collectives import Message, exchange

Modules = Sequence[tuple[int, nn.Module]]  # each with the rank of its other copy, in one order on all ranks
Select = Callable[[nn.Module], list[Tensor]]


def state(module: nn.Module) -> list[Tensor]:
    """With the buffers that are in no checkpoint, such as rotary tables."""
    return [torch.view_as_real(x) if x.is_complex() else x for x in (*module.parameters(), *module.buffers())]


def persistent_state(module: nn.Module) -> list[Tensor]:
    return list(module.state_dict().values())


def gradient(weight: Tensor) -> Tensor:
    """Laid out as the weight is: under tensor parallelism alone, a norm's is still a sum owed."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    elif isinstance(weight, DTensor) and isinstance(weight.grad, DTensor):
        weight.grad = weight.grad.redistribute(placements=weight.placements)
    return weight.grad


def _trained(module: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _each(modules: Modules, select: Select) -> list[Message]:
    return [(peer, compat.local(x).detach()) for peer, module in modules for x in select(module)]


@dataclass
class Mirrors:
    group: ProcessGroup
    owners: Modules = ()
    shadows: Modules = ()

    def copy_to_shadows(self, select: Select = persistent_state) -> None:
        shadows.copy(_each(self.owners, select), _each(self.shadows, select), self.group)

    def copy_to_owners(self) -> None:
        shadows.copy(_each(self.shadows, persistent_state), _each(self.owners, persistent_state), self.group)

    def sum_on_owners(self, counters: Select) -> None:
        """Adds the shadows' gradients and `counters` to their owners', and clears them."""

        def sums(module: nn.Module) -> list[Tensor]:
            return [*map(gradient, _trained(module)), *counters(module)]

        shadows.add(_each(self.shadows, sums), _each(self.owners, sums), self.group)
        for _, module in self.shadows:
            module.zero_grad()
            for counter in counters(module):
                counter.zero_()


def sum_on_both(module: nn.Module, peer: int, group: ProcessGroup) -> None:
    """Both copies get the same bits, as a + b is b + a. A weight that neither used keeps no gradient."""
    if weights := _trained(module):
        used = torch.tensor([w.grad is not None for w in weights], dtype=torch.uint8).to(weights[0].device)
        grads = _each([(peer, module)], lambda _: [*map(gradient, weights), used])
        shadows.add(grads, grads, group)
        for weight, count in zip(weights, used.tolist(), strict=True):
            weight.grad = weight.grad if count else None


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
