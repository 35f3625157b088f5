"""A batch goes one way: `Runner.prepare` reads, cuts and agrees, and `Call.run` runs and reduces."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torch_5d.core import hook_reach
from torch_5d.core.comm import collectives
from torch_5d.core.patch import patched
from torch_5d.models.auxiliary import metric_of
from torch_5d.pipeline import executor
from torch_5d.pipeline.trace import Trace
from torch_5d.runtime import agreement
from torch_5d.runtime.batch import Batch, GivenBatch, blank, check_detached, read
from torch_5d.runtime.cut import Piece
from torch_5d.runtime.lending import lend_heads
from torch_5d.runtime.loss_heads import Loss, LossHead
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.monitor import Monitor
from torch_5d.runtime.offload import OnDevice, offloader
from torch_5d.runtime.outcome import Outcome
from torch_5d.runtime.program import Program
from torch_5d.runtime.repack.limits import Freedom
from torch_5d.runtime.repack.repacker import Repacker
from torch_5d.runtime.stage import Context, Stage
from torch_5d.runtime.user_changes import UserChanges, check_wrapper


@dataclass(frozen=True)
class Request:
    """What the user asked for, not yet checked."""

    batch: Batch
    loss_fn: Any = None
    tokens: Any = None
    trains: bool = False
    called: bool = False  # whether by `model(...)`, which but for `scores` is one microbatch
    scores: bool = False  # whether it asks a classifier for those
    log_probs: bool = False
    temperature: Any = 1.0


class Runner:
    """What the calls of one model share."""

    def __init__(self, program: Program) -> None:
        self.program, self.monitor, self.changes = program, Monitor(program), UserChanges(program)
        self.repacker = Repacker(program)

    @torch.inference_mode(False)
    def prepare(self, model: nn.Module, request: Request) -> "Call":
        """All ranks call it together. It changes nothing."""
        program, stragglers = self.program, self.monitor.stragglers
        axes, busy = program.axes, stragglers.busy() if stragglers else 0.0
        try:
            given = self._read(model, request)
            if request.log_probs and any(rows.values is not None for rows in given.parts):
                raise ValueError(
                    "log_probs needs labels that are class numbers. Call the model with none for its scores."
                )
        except ValueError as error:  # The other ranks must hear of it, or they would wait.
            given = GivenBatch([blank(1, 1)], fault=error)
        whole = request.called and not request.scores
        most = 1 if whole else program.plan.microbatches or 1
        freedom = Freedom.AS_GIVEN if whole else self.repacker.limits.now(self.changes.hooked)[0]
        agreed, micros = self._cut(given, most, freedom, busy)
        first = agreement.hear_first_stage(agreed, [micro.piece for micro in micros], axes)
        if {first.freedom} != agreed.freedoms and not agreed.stopped:
            agreed, micros = self._cut(given, most, Freedom(first.freedom), busy)
        if blanks := first.followed(agreed, [micro.piece for micro in micros], axes):
            micros = self._microbatches(blanks)

        # Rotary tables that read the longest position must read the same one however rows are cut.
        longest = [agreed.longest] * len(micros)
        if program.adapter.reads_longest and given.listed and not agreed.stopped:
            longest = agreement.longest_of_each(given, axes)
        for micro, position in zip(micros, longest, strict=False):
            micro.longest = position
        lend_heads(micros, program, agreed)
        if stragglers and program.plan.repack:
            stragglers.expect(agreed.work, axes.stage.rank)
        return Call(self, given, agreed, micros, may_fail=request.loss_fn is not None or bool(agreed.hooked))

    def _cut(
        self, given: GivenBatch, most: int, freedom: Freedom, busy: float, least: int = 1
    ) -> tuple[agreement.Agreed, list[Microbatch]]:
        """With the least freedom of any rank in the stage, of which only some may have hooks.

        Data ranks run their microbatches in step, so each spreads its work over as many as any needs.
        """
        pieces = self.repacker.cut(given, most, freedom, least)
        micros = self._microbatches(pieces[: self.repacker.filled(pieces, freedom)])
        computed, work = sum(x.rows.ids.numel() for x in pieces if x.real), sum(x.work for x in micros)
        own = agreement.OwnWork(freedom, len(pieces), len(micros), computed, work)
        agreed = agreement.agree(given, own, self.program.axes, busy, self.changes)
        if len(agreed.freedoms) > 1 and not agreed.stopped:
            return self._cut(given, most, Freedom(min(agreed.freedoms)), busy)
        if agreed.idle and least == 1 and not agreed.stopped:
            return self._cut(given, most, freedom, busy, agreed.filled)
        return agreed, micros + self._microbatches([Piece.blank()] * (agreed.filled - len(micros)))

    def _microbatches(self, pieces: list[Piece]) -> list[Microbatch]:
        program = self.program
        return [Microbatch(piece, program.plan, program.axes, program.costs) for piece in pieces]

    def _read(self, model: nn.Module, request: Request) -> GivenBatch:
        """Raises `ValueError` for a request that is wrong in any way. No collective happens here."""
        program, batch, tokens = self.program, request.batch, request.tokens
        check_wrapper(model, request.called)
        if request.trains:
            check_detached(batch)
        self.changes.check()
        if torch.is_autocast_enabled(program.axes.device.type):
            raise ValueError(
                "The call is under torch.autocast. Use Plan(param_dtype=torch.bfloat16) instead."
            )
        if request.loss_fn is not None and not callable(request.loss_fn):
            raise ValueError(f"loss_fn is a {type(request.loss_fn).__name__}, not a function.")
        number = isinstance(tokens, int | float) or (isinstance(tokens, Tensor) and tokens.numel() == 1)
        if tokens is not None and not (number and 0 <= float(tokens) < float("inf")):
            raise ValueError(f"tokens={tokens!r} is no count. Pass the counted tokens of the whole batch.")
        if not (isinstance(request.temperature, int | float) and 0 < request.temperature < float("inf")):
            raise ValueError(f"temperature={request.temperature!r} cannot divide logits. Use one above 0.")
        divisor = None if tokens is None else float(tokens)
        if not isinstance(batch, list | tuple):
            return GivenBatch([read(batch, program.inputs)], divisor=divisor)
        if not batch:
            raise ValueError("The batch is an empty list. Pass at least one microbatch.")
        if (own := program.stages.own) and len(batch) != own.microbatches:
            raise ValueError(
                f"The batch is a list of {len(batch)}, but the plan's table runs {own.microbatches}."
            )
        program.stages.table(len(batch))  # It may be too large, or over the plan's memory.
        return GivenBatch([read(one, program.inputs) for one in batch], listed=True, divisor=divisor)


class Call:
    """Microbatches that are ready to run. Until `finish` has passed, the call has changed nothing."""

    def __init__(
        self,
        runner: Runner,
        given: GivenBatch,
        agreed: agreement.Agreed,
        micros: list[Microbatch],
        may_fail: bool,
    ) -> None:
        program = self.program = runner.program
        self.monitor, self.changes = runner.monitor, runner.changes
        self.given, self.agreed, self.micros, self.may_fail = given, agreed, micros, may_fail
        self.slow_rank: int | None = None
        self._judged = False
        self.repeats = False  # whether the user's backward() may run its forward passes again
        divisor = agreed.tokens if given.divisor is None else given.divisor
        self.scale = 1 / divisor if divisor else 0.0
        axes, state, counts = program.axes, program.state, program.parts.expert_counts
        self.outcome = Outcome(
            agreed, (len(counts), max(counts, default=0)), axes, len(program.parts.auxiliary)
        )
        self._auxiliary: list[str] = []  # the losses that ran
        # Ranks that hold the same activations must drop the same ones.
        tensor_rank = axes.tp.rank if program.plan.sequence_parallel else 0
        self.seed = hash((state.seed, state.calls, axes.data_rank, axes.cp.rank, tensor_rank))

    @cached_property
    def offload(self) -> OnDevice:
        """The user's backward() may need what an earlier run of the call has offloaded."""
        return offloader(self.program, len(self.micros))

    def stages(self, loss_head: LossHead, graph: bool, backwards: int = 0) -> dict[int, Stage]:
        program = self.program
        offload = self.offload if graph else OnDevice()
        context = Context(self.micros, loss_head, self.outcome, self.seed, graph, backwards, offload)
        # Without gradients a compiled block is another graph, which might route and drop otherwise.
        if self.repeats and program.plan.compile and not graph:
            context.graph, context.holds = True, False
        if isinstance(loss_head, Loss) and program.parts.auxiliary:
            context.given, self._auxiliary = self.given.parts[0], list(program.parts.auxiliary)
            self.may_fail = True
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
            patched([(hooks, "repacked", any(micro.piece.origin is not None for micro in self.micros))]),
            hook_reach.agreed(self.agreed.hooked),
            torch.random.fork_rng(devices),
            program.zero.call(passes),
            contextlib.closing(program.link),
        ):
            yield
            if backwards and self.monitor.nan_guard:
                self.monitor.nan_guard.start()

    def run(
        self,
        loss_head: LossHead,
        *,
        backward: bool,
        trace: Trace | None = None,
        earlier: Mapping[int, Stage] | None = None,
    ) -> None:
        """It takes over the graphs that the `earlier` stages of this call hold."""
        program = self.program
        table = program.stages.table(len(self.micros))
        table = table if backward else table.forward_only()
        backwards = Counter(a.stage for a in table.actions(program.axes.pp.rank) if a.kind in "BI")
        stages = self.stages(loss_head, backward, backwards.total())
        for index, stage in (earlier or {}).items():
            stages[index].held = stage.held
        with self.running(backwards):
            if 0 not in stages:
                program.zero.gather_early(stages[min(stages)].segments)
            executor.run(table, stages, program.axes.pp.group, trace=trace)
            self.outcome.start()
            if backward:
                program.zero.reduce()
            self.finish()
            if backward:
                if tower := program.recorder.tower:
                    tower.mark_used(self.outcome.reached if self.agreed.images else None)
                program.zero.deliver()

    def move_biases(self, load: Tensor) -> None:
        """After a backward pass."""
        guard = self.monitor.nan_guard
        if guard is None or guard.may_move_biases():
            for routed in self.program.state.routers:
                routed.update_bias(load)

    def restart(self) -> None:
        """Between two runs, of which the second adds up an outcome of its own."""
        self.agreed, self._judged = dataclasses.replace(self.agreed, sent=[]), True
        reached = self.outcome.reached  # by the graphs that the first has left
        self.outcome = Outcome(
            self.agreed, self.outcome.routers.load.shape, self.program.axes, len(self.outcome.auxiliary)
        )
        self.outcome.reached = reached

    @torch.inference_mode(False)
    def places(self, columns: int, rows: int | None = None) -> Tensor:
        """Zeros for a loss head to fill, by default with a row for every place of the given batch."""
        dtype = torch.promote_types(self.program.wiring.final.dtype, torch.float32)
        rows = sum(part.ids.numel() for part in self.given.parts) if rows is None else rows
        return torch.zeros(rows, columns, dtype=dtype, device=self.program.axes.device)

    def collect(self, found: Tensor) -> Tensor:
        """From `places` whose rows are each filled on one rank, all of them."""
        return collectives.all_reduce(found, self.program.axes.same_batch.group)

    def finish(self) -> None:
        self.outcome.finish(self.may_fail or self.agreed.images)
        if self.monitor.stragglers and not self._judged:
            self.slow_rank = self.monitor.stragglers.judge(self.outcome.times)

    @property
    def loss(self) -> Tensor:
        dtype = torch.promote_types(self.program.wiring.final.dtype, torch.float32)
        return (self.outcome.loss * self.scale).to(dtype)

    @property
    def metrics(self) -> dict[str, Any]:
        agreed, stages = self.agreed, self.monitor.stage_costs
        found: dict[str, Any] = {
            "tokens": agreed.tokens,
            "computed_tokens": agreed.computed,
            "microbatches": agreed.microbatches,
        }
        found |= {"imbalance": agreed.imbalance * max(stages) * len(stages) / sum(stages)}
        slow = {} if self.slow_rank is None else {"slow_rank": self.slow_rank}
        losses = zip(self._auxiliary, (self.outcome.auxiliary * self.scale).float(), strict=False)
        found |= {metric_of(name): loss for name, loss in losses}
        return found | slow | self.outcome.routers.metrics(self.scale)
