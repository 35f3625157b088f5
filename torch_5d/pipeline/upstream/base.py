"""Upstream's `step` and `eval`, run by our executor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.microbatch import merge_chunks, split_args_kwargs_into_chunks
from torch.distributed.pipelining.schedules import PipelineScheduleMulti

from torch_5d.core import compat, mesh
from torch_5d.core.comm.collectives import Pending, exchange
from torch_5d.core.errors import PlanError
from torch_5d.pipeline import executor
from torch_5d.pipeline.table import Table
from torch_5d.pipeline.trace import Trace
from torch_5d.pipeline.upstream import mirror
from torch_5d.pipeline.upstream.stage import ScheduleCall, StageAdapter, TensorShape

Stages = PipelineStage | Sequence[PipelineStage]

_SAME, _NEW, _TOO_FEW = range(3)  # what the first rank says of a call's inputs


def as_list(stages: Stages) -> list[PipelineStage]:
    found = sorted(stages, key=lambda stage: stage.stage_index) if isinstance(stages, Sequence) else [stages]
    if not found:
        raise PlanError("A schedule needs at least one stage on every rank.")
    return found


class ScheduleTable(PipelineScheduleMulti):
    """Runs `table` over plain `PipelineStage`s. Set `trace` to a `Trace` to record its steps.

    Unlike upstream's schedules, it takes batches of changing shapes, and `scale_grads` divides only the
    step's own gradients by `n_microbatches`, so that steps accumulate.
    """

    def __init__(
        self,
        stages: Stages,
        n_microbatches: int,
        loss_fn: Callable[..., Tensor] | None = None,
        scale_grads: bool = True,
        *,
        table: Table,
        args_chunk_spec: Any = None,
        kwargs_chunk_spec: Any = None,
        output_merge_spec: Any = None,
    ) -> None:
        held = as_list(stages)
        _check_fit(table, held, n_microbatches, loss_fn is not None)
        super().__init__(list(held), n_microbatches, loss_fn, scale_grads=scale_grads)
        self.trace: Trace | None = None
        self._adopt(table)
        self._group = held[0].group or mesh.world()
        self._device = torch.device(held[0].device)
        self._criterion, self._merge_spec = loss_fn, output_merge_spec
        self._chunk_specs = args_chunk_spec, kwargs_chunk_spec
        self._adapters = {stage.stage_index: StageAdapter(stage) for stage in held}
        self._peers = {s: sum(at) - self.rank for s in self._adapters if len(at := table.placement[s]) == 2}
        copies = [(table.placement[s][0], peer, self._adapters[s].module) for s, peer in self._peers.items()]
        self.mirrors = mirror.Mirrors(
            self._group,
            owners=[(peer, module) for owner, peer, module in copies if owner != peer],
            shadows=[(peer, module) for owner, peer, module in copies if owner == peer],
        )
        # The last call's inputs and each stage's shapes, for training and for evaluation.
        self._seen: dict[bool, tuple[object, dict[tuple[int, int], list[TensorShape]]]] = {}

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Adds a whole batch's gradients to `.grad`. Returns the outputs where the last stage is.

        Args:
            args: For the first stage, on the ranks that hold it.
            target: For `loss_fn`, on the ranks that hold the last stage.
            losses: Filled there with each microbatch's loss.
            return_outputs, loss_kwargs: As upstream's.
            kwargs: All others are for every stage of this rank.
        """
        if self._criterion is not None and not torch.is_grad_enabled():
            raise RuntimeError("step() computes gradients, but they are disabled. Use eval().")
        table = self.table if self._criterion is not None else self.table.forward_only()
        return self._run(table, *args, **kwargs)

    def eval(self, *args: Any, **kwargs: Any) -> Any:
        """As `step`, with no gradients."""
        return self._run(self.table.forward_only(), *args, **kwargs)

    def _adopt(self, table: Table) -> None:
        self.table = table
        self.pipeline_order = {
            r: [compat.pipeline_action(str(c)) for c in row] for r, row in enumerate(table.rows)
        }
        self.stage_index_to_group_rank.update(
            (stage, ranks[0]) for stage, ranks in enumerate(table.placement)
        )

    def _run(
        self,
        table: Table,
        /,
        *args: Any,
        target: Tensor | None = None,
        losses: list[Tensor] | None = None,
        return_outputs: bool = True,
        loss_kwargs: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> Any:
        m, criterion = table.microbatches, self._criterion
        if not self._seen:
            self.mirrors.copy_to_shadows(mirror.state)
        for _, shadow in self.mirrors.shadows if table.trains else ():
            shadow.zero_grad()  # The owner has the same gradients, and the sum must count them once.
        targets = [None] * m if target is None else target.tensor_split(m)

        def loss(output: Any, microbatch: int) -> Tensor:
            assert criterion is not None
            return criterion(output, targets[microbatch], **(loss_kwargs or {}))

        scored = criterion is not None and (table.trains or target is not None)
        scale = 1 / m if self.scale_grads else 1.0
        call = self._execute(
            table, *self._split(args, kwargs), loss if scored else None, scale, return_outputs
        )
        for stage, peer in self._peers.items() if table.trains else ():
            mirror.sum_on_both(self._adapters[stage].module, peer, self._group)
        return self._results(call, losses) if table.stages - 1 in self._adapters else None

    def _execute(
        self,
        table: Table,
        args: list[Any],
        kwargs: list[Any],
        loss: Callable[[Any, int], Tensor] | None,
        scale: float,
        keeps_outputs: bool,
    ) -> ScheduleCall:
        """Runs the table on arguments that are cut into microbatches. `scale` multiplies the gradients."""
        announces, told = self._agree(table.trains, args, kwargs)
        call = ScheduleCall(
            table, args, kwargs, loss, scale, keeps_outputs, announces, self._seen[table.trains][1]
        )
        with torch.set_grad_enabled(table.trains), contextlib.ExitStack() as stack:
            for adapter in self._adapters.values():
                stack.enter_context(adapter.running(call))
            executor.run(table, self._adapters, self._group, trace=self.trace)
        told.wait()
        return call

    def _split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
        m = self.table.microbatches
        if not args and not kwargs:
            return [()] * m, [{}] * m
        args_spec, kwargs_spec = self._chunk_specs
        return split_args_kwargs_into_chunks(
            args, kwargs, m, args_spec if args else None, kwargs_spec if kwargs else None
        )

    def _agree(self, trains: bool, args: list[Any], kwargs: list[Any]) -> tuple[bool, Pending]:
        """Whether shapes are to be announced. The first rank's word is passed down, with no answer."""
        ranks, m = self.table.ranks, self.table.microbatches
        first = self.table.placement[0][0]
        place = (self.rank - first) % ranks
        leaves, structure = compat.flatten((args, kwargs) if place == 0 else ())
        sizes = [x for x in leaves if isinstance(x, int)]
        inputs = structure, sizes, [TensorShape.of(x) if isinstance(x, Tensor) else None for x in leaves]
        same = trains in self._seen and self._seen[trains][0] == inputs
        word = torch.tensor([_TOO_FEW if len(args) < m else _SAME if same else _NEW], device=self._device)
        if place > 0:
            exchange((), [((self.rank - 1) % ranks, word)], self._group).wait()
        told = exchange([((self.rank + 1) % ranks, word)] * (place < ranks - 1), (), self._group)
        if (verdict := word.item()) == _TOO_FEW:
            told.wait()
            raise ValueError(
                f"The batch has fewer rows than n_microbatches={m}. Use more rows or fewer microbatches."
            )
        if verdict == _NEW:
            self._seen[trains] = (inputs, {})
        return verdict == _NEW, told

    def _results(self, call: ScheduleCall, losses: list[Tensor] | None) -> Any:
        if (peer := self._peers.get(self.table.stages - 1)) is not None:
            their_losses, their_outputs = mirror.swap(
                (call.losses, call.outputs), peer, self._group, self._device
            )
            call.losses |= their_losses
            call.outputs |= their_outputs
        if losses is not None:
            losses[:] = [loss for _, loss in sorted(call.losses.items())]
        if not call.keeps_outputs:
            return None
        return merge_chunks([call.outputs[i] for i in range(self.table.microbatches)], self._merge_spec)


def _check_fit(table: Table, stages: list[PipelineStage], microbatches: int, trains: bool) -> None:
    first = stages[0]
    have, need = (
        (first.group_size, first.num_stages, microbatches),
        (table.ranks, table.stages, table.microbatches),
    )
    if have != need:
        raise PlanError(f"The schedule is for (ranks, stages, microbatches) = {need}, but was given {have}.")
    held = [stage for stage, ranks in enumerate(table.placement) if first.group_rank in ranks]
    if (given := [stage.stage_index for stage in stages]) != held:
        raise PlanError(
            f"The schedule puts stages {held} on rank {first.group_rank}, which was given {given}."
        )
    if trains and not table.trains:
        raise PlanError(
            "The table has no backward passes, but there is a loss_fn. Add them, or pass no loss_fn."
        )
