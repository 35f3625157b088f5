"""FSDP2's two collectives as sends and receives, for gloo: three times as fast, and they overlap."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import memory
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Pending, peers


class StagingBuffers:
    """Staging memory, reused within a call: on a CPU, fresh pages cost as much as sending them."""

    def __init__(self) -> None:
        self._free: list[Tensor] = []

    def take(self, numel: int, dtype: torch.dtype) -> Tensor:
        """A new size means another kind of block, so the old sizes would only lie idle."""
        for index, raw in enumerate(self._free):
            if len(raw) == numel * dtype.itemsize:
                return self._free.pop(index).view(dtype)
        self.clear()
        return memory.empty([numel], dtype, "cpu")

    def give(self, x: Tensor) -> None:
        self._free.append(torch.empty(0, dtype=torch.uint8, device="cpu").set_(x.untyped_storage()))

    def clear(self) -> None:
        self._free.clear()


class _Work(dist.Work):
    def __init__(self, finish: Callable[[], None]) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: Any = None) -> bool:
        self._finish()
        return True


class GatherByMessages:
    def __init__(self, buffers: StagingBuffers) -> None:
        self.buffers = buffers

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self.buffers.take(size[0], dtype)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: ProcessGroup, async_op: bool = False
    ) -> dist.Work:
        parts = output_tensor.view(group.size(), -1)  # FSDP2 has put this rank's own in place
        sends, receives = [(p, input_tensor) for p in peers(group)], [(p, parts[p]) for p in peers(group)]
        pending = collectives.exchange(sends, receives, group, "all-gather")

        def finish() -> None:
            pending.wait()
            self.buffers.give(output_tensor)  # FSDP2 copies out of it before anything else runs

        return _Work(finish)


class ReduceByMessages:
    """If `lazy`, the output is whole only after `wait`."""

    def __init__(self, buffers: StagingBuffers, lazy: bool) -> None:
        self.buffers, self.lazy = buffers, lazy
        self._input_next = True  # FSDP2 allocates the input, then the output, which becomes the gradient
        self._started: tuple[Pending, Tensor, list[Tensor], list[Tensor]] | None = None

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        staging, self._input_next = self._input_next, False
        return self.buffers.take(size[0], dtype) if staging else memory.empty(size, dtype, device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        parts, others = input_tensor.view(group.size(), -1), peers(group)
        spare = [self.buffers.take(parts.size(1), parts.dtype) for _ in others[1:]]
        receives = list(zip(others, [output_tensor, *spare], strict=True))
        pending = collectives.exchange([(p, parts[p]) for p in others], receives, group, "reduce-scatter")
        self._started = pending, output_tensor, [parts[group.rank()], *spare], [input_tensor, *spare]
        self._input_next = True
        if not self.lazy:
            self.wait()

    def wait(self) -> None:
        if self._started is not None:
            (pending, total, addends, staging), self._started = self._started, None
            pending.wait()
            for addend in addends:
                total += addend
            for buffer in staging:
                self.buffers.give(buffer)
