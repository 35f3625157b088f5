"""One class for each schedule that upstream lacks, or runs otherwise."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.pipeline.costs import Costs
from torch_5d.pipeline.schedules import auto, registry
from torch_5d.pipeline.trace import Trace
from torch_5d.pipeline.upstream.base import ScheduleTable, Stages, as_list


class _Named(ScheduleTable):
    _name: ClassVar[str]

    def __init__(
        self,
        stages: Stages,
        n_microbatches: int,
        loss_fn: Callable[..., Tensor] | None = None,
        scale_grads: bool = True,
        *,
        costs: Costs | None = None,
        **specs: Any,
    ) -> None:
        held = as_list(stages)
        table = registry.build(self._name, held[0].group_size, n_microbatches, len(held), costs=costs)
        super().__init__(held, n_microbatches, loss_fn, scale_grads, table=table, **specs)


class ScheduleZBH1(_Named):
    """1F1B's memory, with W filling its bubbles. Rank r passes stage r."""

    _name = "zb-h1"


class ScheduleZBH2(_Named):
    """Twice 1F1B's memory, and no bubble between steps when F = I = W. Rank r passes stage r."""

    _name = "zb-h2"


class ScheduleZBV(_Named):
    """1F1B's memory, and almost no bubble. Rank r of p passes stages r and 2p-1-r."""

    _name = "zb-v"


class ScheduleVHalf(_Named):
    """About half of 1F1B's memory. Rank r of p passes stages r and 2p-1-r."""

    _name = "v-half"


class ScheduleVMin(_Named):
    """About a third of 1F1B's memory. Rank r of p passes stages r and 2p-1-r."""

    _name = "v-min"


class ScheduleDualPipeV(_Named):
    """Pairs a forward with a backward pass. Rank r of p passes stages r and 2p-1-r."""

    _name = "dualpipe-v"


class ScheduleDualPipe(_Named):
    """Fed from both ends. Rank r of p passes stages r and p-1-r, of p in all.

    The first and last rank both pass the whole batch and target, and both get all losses and outputs. The
    first call copies each stage from the rank of its number to its mirror, and every step leaves the summed
    gradient on both, so equal optimizers keep them bit-identical.
    """

    _name = "dualpipe"


class ScheduleAuto(ScheduleTable):
    """The order that idles least, for stages placed in any way. All ranks construct it together.

    Args:
        costs: Each stage's. Without them it times its second step, and reorders once.
        memory: The most activations on a rank, in units of 1/ranks of the model. By default 1F1B's.
    """

    def __init__(
        self,
        stages: Stages,
        n_microbatches: int,
        loss_fn: Callable[..., Tensor] | None = None,
        scale_grads: bool = True,
        *,
        costs: Costs | None = None,
        memory: float | None = None,
        **specs: Any,
    ) -> None:
        held = as_list(stages)
        ranks: list[list[int]] = [[] for _ in range(held[0].group_size)]
        dist.all_gather_object(ranks, [stage.stage_index for stage in held], group=held[0].group)
        owners = sorted((stage, rank) for rank, indices in enumerate(ranks) for stage in indices)
        if [stage for stage, _ in owners] != list(range(held[0].num_stages)):
            raise PlanError(
                f"The ranks hold stages {ranks}. Give each of the {held[0].num_stages} to one rank."
            )
        table = auto.search(tuple((rank,) for _, rank in owners), n_microbatches, costs or Costs(), memory)
        super().__init__(held, n_microbatches, loss_fn, scale_grads, table=table, **specs)
        self._memory, self._steps_to_reorder = memory, 0 if costs or loss_fn is None else 2

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._steps_to_reorder -= 1
        if self._steps_to_reorder != 0:
            return super().step(*args, **kwargs)
        users, timing = self.trace, Trace()
        self.trace = timing
        try:
            outputs = super().step(*args, **kwargs)
        finally:
            self.trace = users
        if users is not None:
            users.events += timing.events
        table = self.table
        self._adopt(auto.search(table.placement, table.microbatches, timing.costs(self._group), self._memory))
        return outputs
