"""One call, from a user's batch to its result."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_5d.core.patch import patched
from torch_5d.pipeline import executor
from torch_5d.pipeline.trace import Trace
from torch_5d.runtime import agreement
from torch_5d.runtime.batch import Batch, CheckedBatch, read
from torch_5d.runtime.loss_heads import LossHead
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.monitor import Monitor
from torch_5d.runtime.stage import Context, Stage
from torch_5d.runtime.user_changes import UserChanges


class Call:
    """Making one checks the batch on all ranks. Until `finish` has passed, the call has changed nothing."""

    @torch.inference_mode(False)
    def __init__(
        self,
        monitor: Monitor,
        changes: UserChanges,
        batch: Batch,
        number: int,
        microbatches: int,
        loss_fn: Any = None,
        tokens: Any = None,
        precheck: Callable[[], None] = lambda: None,
    ) -> None:
        program = monitor.program
        self.program, self.monitor, self.loss_fn = program, monitor, loss_fn
        self.changes, plan, axes = changes, program.plan, program.axes
        least = microbatches if program.stages.own else 1
        busy = monitor.stragglers.busy() if monitor.stragglers else 0.0

        def checked() -> CheckedBatch | list[CheckedBatch]:
            precheck()
            changes.check()
            return self._read(batch, tokens)

        agreed = agreement.agree(checked, microbatches, least, axes, tokens, busy, changes)
        self.hooked = agreed.hooked
        self.slow_rank: int | None = None
        self.tokens, listed = agreed.tokens, isinstance(batch, list | tuple)
        divisor = agreed.tokens if tokens is None or agreed.fault else float(tokens)
        self.scale = 1 / divisor if divisor else 0.0
        # Rotary tables that read the longest position must read the same one however rows are cut.
        longest = [agreed.longest] * len(agreed.microbatches)
        if program.adapter.reads_longest and listed and not agreed.stopped:
            longest = agreement.longest_of_each(agreed.microbatches, axes)
        self.micros = [
            Microbatch(rows, real, position, plan, axes)
            for rows, real, position in zip(agreed.microbatches, agreed.real, longest, strict=True)
        ]
        counts = program.parts.expert_counts
        self.outcome = agreement.Outcome(agreed, (len(counts), max(counts, default=0)), axes)
        # Ranks that hold the same activations must drop the same ones.
        tensor_rank = axes.tp.rank if plan.sequence_parallel else 0
        self.seed = hash((plan.seed, number, axes.data_rank, axes.cp.rank, tensor_rank))

    def _read(self, batch: Batch, tokens: Any) -> CheckedBatch | list[CheckedBatch]:
        if torch.is_autocast_enabled(self.program.axes.device.type):
            raise ValueError(
                "The call is under torch.autocast. Use Plan(param_dtype=torch.bfloat16) instead."
            )
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise ValueError(f"loss_fn is a {type(self.loss_fn).__name__}, not a function.")
        number = isinstance(tokens, int | float) or (isinstance(tokens, Tensor) and tokens.numel() == 1)
        if tokens is not None and not (number and 0 <= float(tokens) < float("inf")):
            raise ValueError(f"tokens={tokens!r} is no count. Pass the counted tokens of the whole batch.")
        if not isinstance(batch, list | tuple):
            return read(batch, self.program.limits)
        if not batch:
            raise ValueError("The batch is an empty list. Pass at least one microbatch.")
        if (own := self.program.stages.own) and len(batch) != own.microbatches:
            raise ValueError(
                f"The batch is a list of {len(batch)}, but the plan's table runs {own.microbatches}."
            )
        self.program.stages.table(len(batch))  # It may be too large, or over the plan's memory.
        return [read(one, self.program.limits) for one in batch]

    def stages(self, ending: LossHead, graph: bool, backwards: int = 0) -> dict[int, Stage]:
        program = self.program
        context = Context(self.micros, ending, self.outcome, self.seed, graph, backwards)
        placed = enumerate(program.stages.placement)
        return {
            index: Stage(program, index, context) for index, ranks in placed if program.axes.pp.rank in ranks
        }

    @contextlib.contextmanager
    def running(self, backwards: Counter[int]) -> Iterator[None]:
        """With this many backward passes through each stage. The user's random state is left alone."""
        program, device = self.program, self.program.axes.device
        passes = {s: count for stage, count in backwards.items() for s in program.stages.segments(stage)}
        devices = [] if device.type == "cpu" else [device]
        autocast = torch.is_autocast_enabled(device.type)  # in a user's backward(), or on a rank at fault
        hooks, rows_split = vars(self.changes.hooks), program.axes.data_size * len(self.micros) > 1
        with (
            self.monitor.during("backward"),  # if the user's autograd calls, and not one of our methods
            torch.inference_mode(False),
            # On CUDA, backward would run on autograd's own thread, which sees no context variable.
            torch.autograd.set_multithreading_enabled(False),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False) if autocast else contextlib.nullcontext(),
            patched([(hooks, "report", self.outcome.fail), (hooks, "rows_split", rows_split)]),
            torch.random.fork_rng(devices),
            program.zero.call(passes),
        ):
            yield
            if backwards and self.monitor.nan_guard:
                self.monitor.nan_guard.start()

    def run(self, ending: LossHead, *, backward: bool, trace: Trace | None = None) -> None:
        program = self.program
        table = program.stages.table(len(self.micros))
        table = table if backward else table.forward_only()
        backwards = Counter(a.stage for a in table.actions(program.axes.pp.rank) if a.kind in "BI")
        stages = self.stages(ending, backward, backwards.total())
        with self.running(backwards):
            if 0 not in stages:
                program.zero.gather_early(stages[min(stages)].segments)
            executor.run(table, stages, program.axes.pp.group, trace=trace)
            self.outcome.start()
            if backward:
                program.zero.reduce()
            self.finish()
            if backward:
                program.zero.deliver()
        guard = self.monitor.nan_guard
        if backward and (guard is None or guard.may_move_biases()):
            for routed in program.routers:
                routed.update_bias(self.outcome.tally.load)

    def finish(self) -> None:
        self.outcome.finish(may_fail=self.loss_fn is not None or self.hooked)
        if self.monitor.stragglers:
            self.slow_rank = self.monitor.stragglers.judge(self.outcome.times)

    @property
    def loss(self) -> Tensor:
        dtype = torch.promote_types(self.program.wiring.final.dtype, torch.float32)
        return (self.outcome.loss * self.scale).to(dtype)

    @property
    def metrics(self) -> dict[str, Any]:
        found = {"tokens": self.tokens, "microbatches": len(self.micros)}
        slow = {} if self.slow_rank is None else {"slow_rank": self.slow_rank}
        return found | slow | self.outcome.tally.metrics(self.scale)
