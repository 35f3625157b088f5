"""All that checkpoints, exports and optimizers need of a parallel model."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from torch_5d.core.mesh import Axes
from torch_5d.expert.balance import Routed
from torch_5d.models.inventory import Buffer
from torch_5d.zero.weight import Weight


@dataclass
class ModelState:
    module: nn.Module
    axes: Axes
    weights: Sequence[Weight]  # of all pipeline ranks
    buffers: Sequence[Buffer]
    routers: Sequence[Routed]
    seed: int
    calls: int = 0  # those that may have drawn dropout, whose seeds depend on this count
