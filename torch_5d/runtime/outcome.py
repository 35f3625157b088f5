"""What a call adds up over all ranks: the loss, the routers' statistics, and whether any rank failed."""

import torch
from torch import Tensor

from torch_5d.core import host, mesh
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending
from torch_5d.core.comm.rank_errors import raise_on_all_ranks
from torch_5d.core.mesh import Axes
from torch_5d.expert.moe_context import RouterStatistics
from torch_5d.health.straggler import StageTimes
from torch_5d.runtime.agreement import Agreed

_TIMES = len(StageTimes._fields)


class Outcome:
    def __init__(self, agreed: Agreed, experts: tuple[int, ...], axes: Axes, auxiliary: int = 0) -> None:
        self.agreed, self.axes = agreed, axes
        self.loss = torch.zeros((), dtype=torch.float64, device=axes.device)
        self.auxiliary = self.loss.new_zeros(auxiliary)  # each `AuxiliaryLoss`'s sum
        self.routers = RouterStatistics(experts[0], experts[1], axes.device)
        self.fault = agreed.fault
        self.reached: set[Tensor] = set()  # the weights that this rank's images went through
        self.times = [agreed.times]  # of every pipeline rank, after `finish`
        self._sum: tuple[Tensor, Pending] | None = None

    def fail(self, fault: Exception) -> None:
        """Every rank hears of the first fault with the loss."""
        self.fault = self.fault or fault

    def start(self) -> None:
        """Called once this rank has no more to add, and has sent the other stages all they need."""
        if self._sum is None:
            failed = self.loss.new_full((1,), self.fault is not None)
            times, pp = [0.0] * self._timed, self.axes.pp
            if times and self.axes.stage.rank == 0:
                times[_TIMES * pp.rank : _TIMES * (pp.rank + 1)] = self.agreed.times
            timed = host.send(torch.tensor(times, dtype=torch.float64, device="cpu"), self.axes.device)
            flat = torch.cat([failed, timed, self.loss[None], self.auxiliary, self.routers.flatten()])
            self._sum = flat, collectives.start_sum([flat], mesh.world())

    @property
    def _timed(self) -> int:
        return _TIMES * self.axes.pp.size if self.axes.pp.size > 1 else 0

    def finish(self, may_fail: bool) -> None:
        """Raises if any rank failed. Looking costs a wait for the device, so it is done only if one may."""
        self.start()
        assert self._sum is not None
        flat, summing = self._sum
        for pending in (*self.agreed.sent, summing):
            pending.wait()
        head = 1 + self._timed
        if may_fail or self.axes.pp.size > 1:
            failed, *times = flat[:head].tolist()
            if failed:
                raise_on_all_ranks(self.fault)
            if times:
                self.times = [StageTimes(*times[i : i + _TIMES]) for i in range(0, len(times), _TIMES)]
        end = head + 1 + len(self.auxiliary)
        self.loss, self.auxiliary = flat[head], flat[head + 1 : end]
        self.routers.take(flat[end:])
