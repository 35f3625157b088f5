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
from torch_5d.pipeline.upstream import mirror
from torch_5d.pipeline.upstream.base import ScheduleTable


class Pipeline(ScheduleTable):
    """`parts` are this rank's stages, by number. The trainer is given only those that it `owns`.

    A shadow is hidden from torchtitan's optimizer and norm. It gets its owner's weights before a step, and
    gives up its gradients after, so that each weight is stepped and counted once.
    """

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
        self.ties = mirror.Mirrors(group)
        for _, shadow in self.mirrors.shadows:
            shadow.to_empty(device=device.type)
        # NCCL needs every rank in a group's first call, and copies travel between pairs.
        dist.all_reduce(torch.zeros(1, device=device), group=group)

    def refresh_shadows(self) -> None:
        self.ties.copy_to_shadows()
        self.mirrors.copy_to_shadows(mirror.persistent_state if self._seen else mirror.state)
        for _, shadow in self.mirrors.shadows:
            shadow.train(self.owns[0].training)

    def sum_shadows(self, counters: mirror.Select) -> None:
        self.mirrors.sum_on_owners(counters)
        self.ties.sum_on_owners(counters)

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
