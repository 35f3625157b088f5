"""All of a model's checks, and what ties its parameters to the optimizers that step them."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_5d.core import compat, mesh
from torch_5d.core.comm.rank_errors import has_peers
from torch_5d.health import replica_check
from torch_5d.health.nan_guard import NaNGuard
from torch_5d.health.optimizer_check import refuse_if_wrong
from torch_5d.health.straggler import StragglerDetector
from torch_5d.health.watchdog import Watchdog, watchdog_of_world
from torch_5d.runtime.program import Program
from torch_5d.zero.weight import Weight

# An optimizer is given only parameters. They can carry nothing, since they are pickled and swapped.
_MONITORS: "weakref.WeakSet[Monitor]" = weakref.WeakSet()


class Monitor:
    def __init__(self, program: Program) -> None:
        self.program, self.axes, plan = program, program.axes, program.plan
        self.metrics: dict[str, Any] = {}
        self.watchdog = watchdog_of_world(program.axes.device)
        self.timeout = _timeout(program, self.watchdog)
        self.stage_costs = _costs(program)
        self.stragglers = StragglerDetector(self.watchdog.waits, self.stage_costs) if self.watchdog else None
        # A fake group leaves whatever was in memory where its messages should have come.
        guarded = plan.skip_nonfinite and dist.get_backend() != "fake"
        self.nan_guard = (
            NaNGuard(program.zero.weights, program.state.routers, program.axes.device) if guarded else None
        )
        self.weights = {id(w.parameter): w for w in program.zero.weights if w.parameter is not None}
        self._compared = 0
        _MONITORS.add(self)
        _hook_optimizers()

    def during(self, call: str) -> contextlib.AbstractContextManager[None]:
        """Around anything that waits for other ranks."""
        return self.watchdog.during(call, self.timeout) if self.watchdog else contextlib.nullcontext()

    def compare_if_due(self) -> None:
        every, calls = self.program.plan.compare_every, self.program.state.calls
        if every and calls % every == 0 and calls != self._compared and has_peers():
            self.compare_replicas()
            self._compared = calls

    def compare_replicas(self) -> None:
        state = self.program.state
        replica_check.compare(state.weights, state.buffers, state.axes, state.calls)

    def clipped(self, norm: Tensor) -> None:
        if self.nan_guard:
            self.nan_guard.settle(not math.isfinite(float(norm)), self.program.state.calls, self.metrics)

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        """It starts no collective, since ranks may have different optimizers."""
        own = [
            w for group in optimizer.param_groups for p in group["params"] if (w := self.weights.get(id(p)))
        ]
        refuse_if_wrong(optimizer, own)
        stand_in = not self.weights and not any(
            p.numel() for g in optimizer.param_groups for p in g["params"]
        )
        if self.nan_guard and self.nan_guard.open and (own or stand_in):
            with self.during("optimizer.step"):
                self.nan_guard.settle(self.nan_guard.spoilt(), self.program.state.calls, self.metrics)


def owner_of(parameter: Tensor) -> tuple[Monitor, Weight] | None:
    return next(((m, m.weights[id(parameter)]) for m in list(_MONITORS) if id(parameter) in m.weights), None)


@functools.cache
def _hook_optimizers() -> None:
    @torch.compiler.disable
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for monitor in list(_MONITORS):
            monitor.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)


def _costs(program: Program) -> list[float]:
    """Each pipeline rank's work."""
    stages, costs = program.stages, [0.0] * program.axes.pp.size
    cost = stages.costs.by_kind(len(stages.placement))
    for stage, ranks in enumerate(stages.placement):
        for rank in ranks:
            costs[rank] += (cost["F"][stage] + cost["B"][stage]) / len(ranks)
    return costs


def _timeout(program: Program, watchdog: Watchdog | None) -> float:
    """Ours must end well before NCCL's, which aborts the process. gloo's raises, and is then explained."""
    wanted, on_cpu = program.plan.timeout, program.axes.device.type == "cpu"
    seconds = (compat.timeout(mesh.world()) or dist.default_pg_timeout).total_seconds()
    margin = max(4 * watchdog.exchange.grace if watchdog else 0.0, 0.05 * (wanted or seconds))
    ours = wanted or (0.95 * seconds if on_cpu else max(seconds - margin, seconds / 2))
    # Stages compile in turn, forward and then backward, and the first one waits for them all.
    turns = 2 * program.axes.pp.size if program.plan.compile and program.axes.pp.size > 1 else 1
    needed = turns * ours + margin if wanted or turns > 1 else 0.0
    if watchdog and seconds < needed < math.inf:
        longer = timedelta(seconds=min(needed, 1e6))
        for group in _groups(program):
            group.set_timeout(longer)
        if on_cpu:  # That does not reach gloo's sends and receives.
            watchdog.waits.limit = longer
    return ours


def _groups(program: Program) -> Iterator[dist.ProcessGroup]:
    yield mesh.world()
    for value in vars(program.axes).values():
        if isinstance(value, mesh.Domain):
            yield from (axis.group for axis in (value.replicas, *value.cuts, value.shards))
        elif isinstance(value, mesh.Axis):
            yield value.group
