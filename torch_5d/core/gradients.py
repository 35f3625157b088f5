"""Weight gradients that are summed in place, at once or later.

Splitting a backward pass into I (inputs) and W (weights) needs no second walk of the graph: a layer
hands its weight's gradient to `later`, which queues it while the stage runs I.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_5d.core import memory
from torch_5d.core.capability import is_ampere_or_later
from torch_5d.core.shard_spec import corner

Queue = list[Callable[[], None]]


class Deferrer:
    """Makes weight gradients at once, or leaves them on `queue` while a stage has set one."""

    queue: Queue | None = None

    def later(self, work: Callable[[], None]) -> None:
        if self.queue is None:
            work()
        else:
            self.queue.append(work)


class Accumulator(Deferrer):
    """The gradient of this rank's part of a weight, padded as the part is stored, not yet reduced."""

    in_fp8 = False  # whether its layer's products are
    at_once = False  # whether it is so cheap to make that its operands are not worth keeping for a W

    def __init__(self, shape: Sequence[int], padded: Sequence[int], dtype: torch.dtype, device: torch.device):
        self.shape, self.padded, self.dtype, self.device = tuple(shape), tuple(padded), dtype, device
        self.total: Tensor | None = None

    def later(self, work: Callable[[], None]) -> None:
        if self.at_once:
            work()
        else:
            super().later(work)

    def view(self) -> Tensor:
        if self.total is None:
            self.total = memory.empty(self.padded, self.dtype, self.device).zero_()
        return self.total if self.padded == self.shape else self.total[corner(self.shape)]

    def add(self, grad: Tensor) -> None:
        """Adds `grad`, which the caller gives up."""
        if self.total is None and self.padded == self.shape:
            self.total = grad.to(self.dtype).contiguous()
        else:
            self.view().add_(grad)

    def add_product(self, a: Tensor, b: Tensor) -> None:
        if self.total is not None and a.dtype == self.dtype:
            self.view().addmm_(a, b)
        elif (
            a.itemsize == 2 and self.dtype == torch.float32 and len(a) > 1 and is_ampere_or_later(self.device)
        ):
            # The matmul writes its fp32 sums straight into the total. With beta=0 it does not read that.
            # A total of one row would go to cuBLASLt as a bias, which some releases take to have 16 bits.
            fresh = self.total is None and self.padded == self.shape
            if fresh:
                self.total = memory.empty(self.shape, self.dtype, self.device)
            total = self.view()
            torch.addmm(total, a, b, out_dtype=torch.float32, beta=0 if fresh else 1, out=total)
        else:
            self.add(torch.mm(a, b, out=memory.empty(self.shape, a.dtype, self.device)))

    def take(self) -> Tensor:
        """The sum so far: zeros if there was none, so that all ranks reduce the same weights."""
        self.view()
        total, self.total = self.total, None
        assert total is not None
        return total


class ToAutograd(Accumulator):
    """For a weight that upstream's FSDP2 or DDP holds: autograd gets each gradient, when `deferrer` says."""

    def __init__(self, weight: Tensor, deferrer: Deferrer) -> None:
        self.weight, self.deferrer, self.total = weight, deferrer, None

    def accumulator(self) -> Accumulator:
        return self

    def later(self, work: Callable[[], None]) -> None:
        self.deferrer.later(work)

    def add(self, grad: Tensor) -> None:
        self.weight.backward(grad.to(self.weight.dtype))

    def add_product(self, a: Tensor, b: Tensor) -> None:
        self.add(a @ b.to(a.dtype))


def run_deferred(queue: Queue) -> None:
    """Lets go of each piece's tensors as soon as it is done."""
    while queue:
        queue.pop(0)()


def attach(weight: Tensor, accumulator: Accumulator) -> None:
    vars(weight)["accumulator"] = accumulator


def accumulator_of(weight: Tensor) -> Accumulator | None:
    """None for a weight whose gradient is autograd's business."""
    return vars(weight).get("accumulator")
