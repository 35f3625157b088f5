"""A model after its transformations: all that a stage needs to run its segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from torch_5d.context.costs import TokenCosts
from torch_5d.core.host_link import HostLink
from torch_5d.core.mesh import Axis
from torch_5d.models.hf.trainable_tokens import head_weight
from torch_5d.models.verify.movability import Movability
from torch_5d.pipeline.offload import must_have_left
from torch_5d.runtime.batch import InputSpec
from torch_5d.runtime.block_inputs import BlockInputRecorder
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.stage_plan import StagePlan
from torch_5d.runtime.state import ModelState
from torch_5d.tensor.loss import Head
from torch_5d.tensor.split import share
from torch_5d.zero.engine import ZeroEngine


@dataclass
class Program:
    state: ModelState
    inputs: InputSpec
    stages: StagePlan
    zero: ZeroEngine
    blocks: Sequence[Callable[..., Any]]  # compiled, if the plan says so
    recorder: BlockInputRecorder
    costs: TokenCosts  # of the whole model, and so the same on every rank
    movability: Movability

    def __post_init__(self) -> None:
        self.plan, self.axes = self.stages.plan, self.state.axes
        self.parts, self.adapter, self.wiring = (
            self.recorder.parts,
            self.recorder.adapter,
            self.recorder.wiring,
        )
        self.link = HostLink(self.axes.device, partial(must_have_left, self.stages.offload_window))

    def head(self) -> Head:
        """Valid while the last segment has its weights."""
        module, wiring, tp = self.parts.head, self.wiring, self.axes.tp
        cut = tp if self.parts.cuts_head else Axis(tp.group, 1, 0)
        sizes = [len(share(self.parts.outputs, cut.size, rank)) for rank in range(cut.size)]
        idle = tp.rank > 0 and not self.parts.cuts_head
        weight = head_weight(
            self.parts.head_adapters, module.weight, share(self.parts.outputs, cut.size, cut.rank)
        )
        return Head(weight, module.bias, cut, sizes, wiring.logit_scale, wiring.logit_cap, idle)

    def normed(self, micro: Microbatch, results: list[Tensor]) -> Tensor:
        """The last block's results as the head takes them: [b, s/cp/tp, h] -> [b, s/cp, h]"""
        parts, wiring, spans = self.parts, self.wiring, micro.spans
        if wiring.ends_whole:
            x = self.recorder.tail([spans.whole.gather(x) for x in results], micro)
            x = x[:, None].expand(-1, len(micro.places), -1) if parts.task.pooled else x[:, micro.places]
        elif parts.derived:
            x = spans.local.gather(self.recorder.tail(results, micro))
        else:
            x = parts.norm(results[0]) if parts.norm else results[0]
            x = spans.local.gather(x if wiring.hidden_scale == 1 else x * wiring.hidden_scale)
        return x.to(parts.head.weight.dtype)
