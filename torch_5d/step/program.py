"""A model after its transformations: all that a stage needs to run its segments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torch_5d.core import differentiable
from torch_5d.core.mesh import Axes
from torch_5d.expert.balance import Routed
from torch_5d.inventory import Buffer
from torch_5d.models.adapter import Adapter
from torch_5d.models.parts import Parts
from torch_5d.models.wiring import Wiring
from torch_5d.plan import Plan
from torch_5d.step.batch import Limits
from torch_5d.step.recorder import Recorder
from torch_5d.step.staging import Stages
from torch_5d.tensor.loss import Head
from torch_5d.tensor.split import share
from torch_5d.zero.store import Store


@dataclass
class Program:
    parts: Parts
    adapter: Adapter
    wiring: Wiring
    limits: Limits
    stages: Stages
    axes: Axes
    store: Store
    buffers: Sequence[Buffer]
    blocks: Sequence[Callable[..., Any]]  # compiled, if the plan says so
    routers: Sequence[Routed]
    calls: int = 0  # those that may have drawn dropout, whose seeds depend on this count

    def __post_init__(self) -> None:
        self.plan: Plan = self.stages.plan
        self.recorder = Recorder(
            self.parts, self.adapter, self.wiring, self.store, self.axes, self.plan.param_dtype
        )

    def head(self) -> Head:
        """Valid while the last segment has its weights."""
        module, wiring, tp = self.parts.head, self.wiring, self.axes.tp
        sizes = [len(share(self.limits.outputs, tp.size, rank)) for rank in range(tp.size)]
        return Head(module.weight, module.bias, tp, sizes, wiring.logit_scale, wiring.logit_cap)

    def normed(self, x: Tensor) -> Tensor:
        """The last block's result as the head takes it: [b, s/tp, h] -> [b, s, h]"""
        x = self.parts.norm(x) if self.parts.norm else x
        x = x if self.wiring.hidden_scale == 1 else x * self.wiring.hidden_scale
        if self.axes.tp.size > 1 and self.plan.sequence_parallel:
            x = differentiable.gather(self.axes.tp.group)(x)
        return x.to(self.parts.head.weight.dtype)
