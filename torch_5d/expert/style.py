"""Expert parallelism alone, under upstream's `parallelize_module`."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import ParallelStyle

from torch_5d.core import mesh
from torch_5d.core.dtensor_parameters import distribute
from torch_5d.core.errors import PlanError
from torch_5d.expert import expert_formats, layer


@dataclass(kw_only=True)
class ExpertParallel(ParallelStyle):
    """Spreads a module's stacked experts over a 1-D mesh. Each rank passes in tokens of its own.

    An expert's gradient is that of the sum of the ranks' losses. `ranks_per_node` defaults to torchrun's.
    """

    ranks_per_node: int | None = None

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        expert_formats.expert_count(module, f"The {type(module).__name__}")
        group, device = mesh.only_group(device_mesh), torch.device(device_mesh.device_type)
        experts = layer.StackedExperts(module, group, device, self.ranks_per_node or mesh.ranks_per_node())
        if experts.form.normed:
            raise PlanError(
                f"ExpertParallel cannot spread the norms of a {type(module).__name__}. Use parallelize."
            )
        cuts = {key: spread for (_, key), (spread, _) in expert_formats.cuts(module, group.size(), 1).items()}
        # Only a stage of ours keeps the order of a compiled graph's collectives.
        forward = torch.compiler.disable(experts.forward)
        return distribute(module, cuts, device_mesh, self.src_data_rank, forward)
