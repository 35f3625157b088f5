"""One of our tables, as the pipeline of torchtitan's trainer."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import DTensor

from torch_5d.pipeline.table import Table
from torch_5d.pipeline.upstream.base import ScheduleTable
from torch_5d.titan.mirrored_weights import Twins


class Pipeline(ScheduleTable):
    """`parts` are this rank's stages, by number. The trainer is given only those that it `owns`."""

    def __init__(
        self,
        table: Table,
        parts: dict[int, nn.Module],
        loss_fn: Callable[..., Any],
        group: ProcessGroup,
        device: torch.device,
    ) -> None:
        stages = [PipelineStage(part, s, table.stages, device, group=group) for s, part in parts.items()]
        super().__init__(stages, table.microbatches, loss_fn, scale_grads=False, table=table)
        self.owns = [part for s, part in parts.items() if table.placement[s][0] == self.rank]
        twins = [(peer, parts[s]) for s, peer in self._mirrors.items()]
        owners, shadows = ([t for t in twins if (t[1] in self.owns) == mine] for mine in (True, False))
        self.mirrors, self.ties = Twins(group, owners, shadows), Twins(group)
        self.lent = False
        for _, shadow in shadows:
            shadow.to_empty(device=device.type)
        # NCCL needs every rank in a group's first call, and copies travel between pairs.
        dist.all_reduce(torch.zeros(1, device=device), group=group)

    def lend(self) -> None:
        """Brings the shadows up to date."""
        if not self.lent:
            self.mirrors.lend_buffers()
        self.lent = True
        self.ties.lend()
        self.mirrors.lend()
        for _, shadow in self.mirrors.shadows:
            shadow.train(self.owns[0].training)

    def collect(self, tallies: Callable[[nn.Module], list[Tensor]]) -> None:
        self.mirrors.collect(tallies)
        self.ties.collect(tallies)

    def losses(
        self,
        trains: bool,
        args: list[Any],
        kwargs: list[Any],
        loss: Callable[[Any, int], Tensor],
        scale: float = 1.0,
    ) -> list[Tensor]:
        """Runs the microbatches, and returns their losses on every rank."""

        def plain(output: Any, microbatch: int) -> Tensor:
            value = loss(output, microbatch)
            return value.full_tensor() if isinstance(value, DTensor) else value

        table = self.table if trains else self.table.forward_only()
        call = self._execute(table, args, kwargs, plain, scale, keeps_outputs=False)
        found = torch.zeros(table.microbatches, device=self._device)
        for microbatch, value in call.losses.items():
            found[microbatch] = value
        dist.all_reduce(found, group=self._group)
        return list(found)
