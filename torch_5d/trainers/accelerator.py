"""An `Accelerator` for which a process is a data rank: the ranks that pass the same batch count as one."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import accelerate.utils
import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torch_5d.core.mesh import Grid
from torch_5d.core.patch import replaced
from torch_5d.model import ParallelModel


def data_groups(mesh: DeviceMesh) -> Tensor:
    """[data ranks, the ranks that pass each one's batch]"""
    return Grid(mesh).merged(("dp_replicate",), ("dp",)).flatten(1).T.sort(dim=1).values


class MeshAccelerator(Accelerator):
    """It wraps and casts no parallel model, and what it gathers has each process's value once.

    `is_main_process` and the like still mean ranks, since they choose who logs and writes.
    """

    def __init__(self, mesh: DeviceMesh, **options: Any) -> None:
        self.groups = data_groups(mesh)
        self.data_rank, self.place = (self.groups == dist.get_rank()).nonzero()[0].tolist()
        self.parts = 1  # processes that a data rank counts as
        self.awaited: list[nn.Module] = []  # plain models that the trainer is about to parallelize
        super().__init__(**options)

    @property
    def num_processes(self) -> int:
        return len(self.groups) * self.parts

    @property
    def process_index(self) -> int:
        return self.data_rank * self.parts + self.place % self.parts

    @property
    def _speakers(self) -> list[int]:
        """For each process, the rank whose values count."""
        return self.groups[:, : self.parts].flatten().tolist()

    @contextlib.contextmanager
    def divided(self, parts: int) -> Iterator[None]:
        """For work that needs no parallel model, and that a data rank's ranks share out in so many parts."""
        with replaced(self, "parts", parts):
            yield

    def gather(self, tensor: Any) -> Any:
        speakers, ranks = self._speakers, self.groups.numel()

        def once(x: Tensor) -> Tensor:
            return x.unflatten(0, (ranks, len(x) // ranks))[speakers].flatten(0, 1)

        found = super().gather(tensor)
        return found if speakers == list(range(ranks)) else accelerate.utils.recursively_apply(once, found)

    def gather_object(self, values: Any) -> list[Any]:
        found = accelerate.utils.gather_object([values])
        return [value for rank in self._speakers for value in found[rank]]

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        with replaced(accelerate.accelerator, "gather_object", self.gather_object):
            return super().gather_for_metrics(input_data, use_gather_object)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        combine: Any = {"mean": torch.mean, "max": torch.amax}.get(reduction, torch.sum)
        return accelerate.utils.recursively_apply(lambda x: combine(self.gather(x[None]), 0), tensor)

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> Any:
        if self.groups.size(1) > 1:  # Or rank 0 would deal a stream out to ranks, and not to data ranks.
            self.dataloader_config.dispatch_batches = False
        seeding = data_loader.worker_init_fn
        if isinstance(seeding, functools.partial) and "rank" in seeding.keywords:
            data_loader.worker_init_fn = functools.partial(seeding, rank=self.data_rank)
        return super().prepare_data_loader(data_loader, *args, **kwargs)

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        if isinstance(model, ParallelModel) or model in self.awaited:
            return model
        return super().prepare_model(model, *args, **kwargs)

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def verify_device_map(self, model: nn.Module) -> bool:
        return not isinstance(model, ParallelModel) and super().verify_device_map(model)

    def autocast(self, autocast_handler: Any = None) -> contextlib.AbstractContextManager[None]:
        """The plan's `param_dtype` does its work."""
        return contextlib.nullcontext()
