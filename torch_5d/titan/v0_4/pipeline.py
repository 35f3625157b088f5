"""Our tables over torchtitan's stages."""

from typing import Any

from torch import Tensor
from torchtitan.components.loss import ChunkedLossWrapper

from torch_5d.pipeline.table import Table
from torch_5d.titan import stages
from torch_5d.titan.schedule import Pipeline
from torch_5d.titan.settings import Settings
from torch_5d.titan.v0_4 import moe


def plan(keys: Any, layers: int, schedule: str | None, settings: Settings) -> tuple[Table, stages.Names]:
    schedule = schedule or keys.pipeline_parallel_schedule
    names = keys.pipeline_parallel_module_fqns_per_model_part
    request = stages.PipelineRequest(keys, schedule, keys.num_pp_microbatches, layers, names, "lm_head")
    return stages.plan(request, settings)


class Schedule(Pipeline):
    """The trainer cuts the microbatches, and its loss divides by the step's tokens."""

    def configure(self, loss_fn: Any, context: Any) -> None:
        self.loss_fn = loss_fn
        if isinstance(loss_fn, ChunkedLossWrapper) and (last := self._adapters.get(self.table.stages - 1)):
            loss_fn.set_lm_head(last.module.lm_head)
            vars(last.module)["_skip_lm_head"] = True
        for adapter in self._adapters.values():
            # torchtitan keeps its meshes for each thread, and a pair's backward pass has its own.
            vars(adapter)["backward"] = context.activate_spmd()(adapter.backward)

    def step(self, *args: Any, losses: Any = None, **microbatches: Any) -> None:
        losses[:] = self._call(True, **microbatches)
        self.sum_shadows(moe.tallies)

    def eval(self, *args: Any, losses: Any = None, **microbatches: Any) -> None:
        losses[:] = self._call(False, **microbatches)

    def _call(
        self,
        trains: bool,
        arg_mbs: Any,
        kwarg_mbs: Any,
        target_mbs: Any,
        loss_kwarg_mbs: Any = None,
        **_: Any,
    ) -> list[Tensor]:
        def loss(output: Any, microbatch: int) -> Tensor:
            options = dict(loss_kwarg_mbs[microbatch]) if loss_kwarg_mbs else {}
            noted = options.pop("loss_metrics", {})
            value, metrics = self.loss_fn(output, target_mbs[microbatch], **options)
            noted.update(metrics)
            return value

        self.refresh_shadows()
        return self.losses(trains, arg_mbs, kwarg_mbs, loss)
