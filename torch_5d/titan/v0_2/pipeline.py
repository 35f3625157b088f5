"""The `pipelining_fn`: our tables over torchtitan's stages."""

from typing import Any

import torch
from torch import Tensor, nn
from torchtitan.components.loss import IGNORE_INDEX

from torch_5d.core import compat
from torch_5d.core.comm import collectives
from torch_5d.core.errors import PlanError
from torch_5d.pipeline.table import Table
from torch_5d.titan import stages
from torch_5d.titan.schedule import Pipeline
from torch_5d.titan.v0_2 import moe, ring
from torch_5d.titan.v0_2.families import settings_of
from torch_5d.titan.v0_2.parallelize import step_rows, transform


def plan(args: Any, job: Any) -> tuple[Table, stages.Names]:
    keys = job.parallelism
    microbatches = job.training.local_batch_size // keys.pipeline_parallel_microbatch_size
    schedule, names = keys.pipeline_parallel_schedule, keys.module_fqns_per_model_part
    overlap = keys.pipeline_parallel_expert_parallel_overlap
    request = stages.PipelineRequest(keys, schedule, microbatches, args.n_layers, names, "output", overlap)
    return stages.plan(request, settings_of(job))


class ScalingSchedule(Pipeline):
    """Divides gradients by the step's tokens, which torchtitan leaves undone under a pipeline."""

    def configure(self, args: Any, dims: Any, job: Any) -> None:
        self.masks, self.data = ring.masks_of(args, dims, job), dims.get_optional_mesh("loss")
        self.expected = step_rows(job, dims) * job.training.seq_len
        self.calls = step_rows(job, dims) // (
            job.training.local_batch_size * dims.dp_replicate * dims.dp_shard
        )
        self.balances = bool(settings_of(job).balance_loss)
        self.counted: list[Tensor] = []  # the tokens of this step's calls so far

    def step(self, *args: Any, target: Any = None, losses: Any = None, **kwargs: Any) -> None:
        if not self.counted:
            self.refresh_shadows()
        losses[:] = self._call(True, args, kwargs, target)
        self.counted.append((target != IGNORE_INDEX).sum())
        if len(self.counted) == self.calls:
            self.sum_shadows(moe.loads)
            self._correct_divisor()

    def eval(self, *args: Any, target: Any = None, losses: Any = None, **kwargs: Any) -> None:
        self.refresh_shadows()
        losses[:] = self._call(False, args, kwargs, target)

    def _call(self, trains: bool, args: Any, kwargs: dict[str, Any], target: Tensor) -> list[Tensor]:
        kwargs.pop("return_outputs", None)
        each_args, each_kwargs = self._split(args, kwargs)
        if self.masks:
            each_kwargs = list(map(self.masks.added, each_args, each_kwargs))
        targets, criterion = target.tensor_split(self.table.microbatches), self._criterion
        assert criterion is not None
        return self.losses(
            trains, each_args, each_kwargs, lambda y, i: criterion(y, targets[i]), 1 / self.expected
        )

    def _correct_divisor(self) -> None:
        """How many labels a step ignores is known only after its last call."""
        mine, self.counted = torch.stack(self.counted).sum(), []
        tokens = int(mine if self.data is None else collectives.all_reduce(mine, self.data.get_group()))
        if tokens == self.expected:
            return
        if self.balances:
            raise PlanError(
                f"The step has {tokens} labels, not {self.expected}. Under a pipeline, torch_5d.balance_loss "
                "needs a label for every token. Remove that key, or the pipeline."
            )
        for grad in (p.grad for part in self.owns for p in part.parameters() if p.grad is not None):
            compat.local(grad).detach().mul_(self.expected / max(tokens, 1))


class StageParts(list[nn.Module]):
    """The trainer's `model_parts`. Through them, `build_optimizers_fn` reaches the schedule."""

    schedule: ScalingSchedule


def pipeline(
    model: Any, dims: Any, job: Any, device: torch.device, args: Any, parallelize_fn: Any, loss_fn: Any
) -> tuple[ScalingSchedule, StageParts, bool, bool]:
    """Every rank claims the first and the last stage, and so has the inputs, the labels and the loss."""
    table, names = plan(args, job)
    group = dims.get_mesh("pp").get_group()
    tied, model.enable_weight_tying = getattr(model, "enable_weight_tying", False), False
    held = [s for s, ranks in enumerate(table.placement) if group.rank() in ranks]
    parts: dict[int, Any] = {s: stages.cut(model, names[s]) for s in held}
    transform(list(parts.values()), dims, job)
    schedule = ScalingSchedule(table, parts, loss_fn, group, device)
    schedule.configure(args, dims, job)
    first, last = table.placement[0][0], table.placement[-1][0]
    if tied and group.rank() == first:
        schedule.ties.owners = [(last, parts[0].tok_embeddings)]
    if tied and group.rank() == last:
        schedule.ties.shadows = [(first, parts[table.stages - 1].output)]
    owned = StageParts(schedule.owns)
    owned.schedule = schedule
    return schedule, owned, True, True
