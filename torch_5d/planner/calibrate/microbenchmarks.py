"""Times the pieces of a step that the planner prices: kernels, and collectives."""

import math
import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torch_5d.config.hardware import MeasuredCollective
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import mesh
from torch_5d.core.comm import collectives
from torch_5d.core.comm.waits import Waits, between
from torch_5d.core.mesh import Axis
from torch_5d.kernels.activation import gated
from torch_5d.kernels.norm import rms_norm
from torch_5d.kernels.rotary import rotary
from torch_5d.planner.cost import compute

_SMALL_BYTES = 2**12


class BenchSizes(NamedTuple):
    """Of the block and the messages that are timed."""

    rows: int
    length: int
    hidden: int
    ffn: int
    head: int
    layers: int  # Their results are alive together, as in a step: on a CPU, fresh memory is slow.
    message_bytes: int


CPU, GPU = BenchSizes(1, 512, 512, 1408, 64, 6, 2**22), BenchSizes(1, 8192, 4096, 14336, 128, 2, 2**28)
_TINY = BenchSizes(1, 8, 16, 16, 8, 1, 0)


class Bench:
    def __init__(self, device: torch.device, dtype: torch.dtype, sizes: BenchSizes, repeats: int) -> None:
        self.device, self.dtype, self.sizes, self.repeats = device, dtype, sizes, repeats

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """The slowest rank's time, the same on all. It is a mean, since a step has slow moments too."""
        times = []
        for _ in range(self.repeats + 1):
            dist.all_reduce(barrier := torch.zeros(1, device=self.device))
            barrier.item()
            began = time.perf_counter()
            for _ in range(calls):
                run()
            if self.device.type != "cpu":
                torch.accelerator.synchronize()
            times.append((time.perf_counter() - began) / calls)
        dist.all_reduce(slowest := torch.tensor(times[1:], device=self.device), dist.ReduceOp.MAX)
        return statistics.mean(slowest.tolist())

    def _amid_work(self, run: Callable[[], object], calls: int) -> Tensor:
        """[ranks, calls, 2]: the seconds of a matmul, and of `run` after it, whose caches are then cold."""
        rows, length, h, *_ = self.sizes
        x, weight, clock, stamps = self.random(rows * length, h), self.random(h, h), Waits(self.device), []
        run()
        for _ in range(calls * self.repeats):
            stamps.append(clock.stamp())
            x @ weight
            stamps.append(clock.stamp())
            run()
        spans = [between(*pair) for pair in pairwise([*stamps, clock.stamp()])]
        return collectives.all_gather(torch.tensor(spans, device=self.device).view(1, -1, 2), 0, mesh.world())

    def amid_work(self, run: Callable[[], object], calls: int) -> float:
        """For the rank that comes last. The others' wait for it is `jitter`."""
        return float(self._amid_work(run, calls)[..., 1].amin(0).mean())

    def jitter(self) -> float:
        """From how much longer ranks take if they meet after every matmul than if they meet at the end."""
        meet, world = torch.zeros(1, device=self.device), dist.get_world_size()
        times = self._amid_work(lambda: collectives.all_reduce(meet, mesh.world()), 32)[..., 0]
        waited = float(times.amax(0).sum() / times.sum(1).max()) - 1
        return min(max(waited, 0.0) / math.sqrt(2 * math.log(world)), 1.0) if world > 1 else 0.0

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def rates(self) -> dict[str, float]:
        memory = self.memory_rate()
        return {
            "memory_gb_per_s": memory / 1e9,
            "matmul_tflops": self.matmul_rate(memory) / 1e12,
            "attention_tflops": self.attention_rate(memory) / 1e12,
            "elementwise_gb_per_s": self.elementwise_rate() / 1e9,
            "block_us": self.block_seconds() * 1e6,
            "jitter": self.jitter(),
        }

    def memory_rate(self) -> float:
        a, b = (self.random(4 * self.sizes.message_bytes // self.dtype.itemsize) for _ in range(2))
        return 3 * a.nbytes / self.seconds(lambda: a.add_(b))

    def matmul_rate(self, memory_rate: float) -> float:
        """Linear layers' three products, less the time that the planner gives their operands."""
        rows, length, h, ffn, _, layers, _ = self.sizes
        # A block has narrow layers as well as wide ones, and each has its own weights.
        widths = [h // 2, h, ffn] * (layers // 2 or 1)
        x = self.random(rows * length, h)
        pairs = [(self.random(width, h), self.random(len(x), width)) for width in widths]
        seconds = self.seconds(lambda: [(x @ weight.T, dy @ weight, dy.T @ x) for weight, dy in pairs])
        operands = 3 * sum(x.nbytes + weight.nbytes + dy.nbytes for weight, dy in pairs)
        return 6 * x.numel() * sum(widths) / _less(seconds, operands / memory_rate)

    def attention_rate(self, memory_rate: float) -> float:
        rows, length, h, _, size, *_ = self.sizes
        q, k, v = (self.random(rows, length, h // size, size).requires_grad_() for _ in range(3))
        tokens, grad = Tokens(None, length), self.random(rows, length, h // size, size).transpose(1, 2)

        def run() -> None:
            torch.autograd.grad(
                attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), tokens), (q, k, v), grad
            )

        seconds, met = self.seconds(run) / (1 + compute.ATTENTION_BACKWARD), q.numel() * length
        return 2 * met / _less(seconds, met * self.dtype.itemsize / compute.QUERY_TILE / memory_rate)

    def elementwise_rate(self) -> float:
        rows, length, h, ffn, _, layers, _ = self.sizes
        passes = compute.UNFUSED if self.device.type == "cpu" else compute.FUSED
        numbers = 2 * h * (passes.norm + passes.residual + passes.rotary) + ffn * passes.gated
        moved = (1 + passes.backward) * layers * rows * length * numbers * self.dtype.itemsize
        return moved / self.seconds(self._light_block(self.sizes))

    def block_seconds(self) -> float:
        """What the host spends on a block's operators. Those that are timed are about half of them."""
        # On a GPU the matmuls would hide them.
        timed = self.amid_work if self.device.type == "cpu" else self.seconds
        return 2 * timed(self._light_block(_TINY), 4)

    def _light_block(self, sizes: BenchSizes) -> Callable[[], object]:
        """Llama blocks' forward and backward passes, without their matmuls and attention."""
        rows, length, h, ffn, size, layers, _ = sizes
        widths = [(h,)] * 3 + [(ffn,)] * 2 + [(h // size, size)] * 2
        inputs = [self.random(rows, length, *width).requires_grad_() for width in widths]
        inputs.append(self.random(h).requires_grad_())
        table = self.random(1, length, size)

        def forward() -> list[Tensor]:
            x, attended, down, gate, up, q, k, scale = inputs
            turned = rotary(q.transpose(1, 2), k.transpose(1, 2), table, table)
            middle = x + attended
            normed = [rms_norm(y, scale, 1e-6) for y in (x, middle)]
            return [*normed, *turned, gated(gate, up), middle + down]

        grads = [torch.ones_like(y) for y in forward()]

        def run() -> None:
            results = [forward() for _ in range(layers)]
            while results:
                torch.autograd.grad(results.pop(), inputs, grads)

        return run

    def starter(self, collective: str, axis: Axis, size: int) -> tuple[Callable[[], object], float]:
        """One call on about `size` bytes, as a step makes it, and the bytes that a rank sends in it."""
        n, group = axis.size, axis.group
        x = torch.zeros(n, max(size // n // self.dtype.itemsize, 1), dtype=self.dtype, device=self.device)
        arriving, ring = torch.empty_like(x), x.nbytes * (n - 1) / n
        sends, receives = [((axis.rank + 1) % n, x)], [((axis.rank - 1) % n, arriving)]
        return {
            "all_gather": (lambda: collectives.all_gather(x[:1], 0, group), ring),
            "reduce_scatter": (lambda: collectives.reduce_scatter(x, 0, group), ring),
            "all_reduce": (lambda: dist.all_reduce(x, group=group), 2 * ring),
            "all_to_all": (lambda: collectives.all_to_all(x, [1] * n, [1] * n, group)[1].wait(), ring),
            "send": (lambda: collectives.exchange(sends, receives, group).wait(), x.nbytes),
        }[collective]

    def collective(self, collective: str, axis: Axis) -> MeasuredCollective:
        (small, _), (large, sent) = (
            self.starter(collective, axis, n) for n in (_SMALL_BYTES, self.sizes.message_bytes)
        )
        latency, seconds = self.amid_work(small, calls=12), self.amid_work(large, calls=4)
        return MeasuredCollective(
            collective, axis.size, stride_of(axis), latency * 1e6, sent / _less(seconds, latency) / 1e9
        )

    def overlap(self, axis: Axis) -> float:
        """The share of a transfer that matmuls beside it hide."""
        rows, length, h, ffn, *_, size = self.sizes
        x, weight, message = (
            self.random(rows * length, h),
            self.random(h, ffn),
            self.random(size // self.dtype.itemsize),
        )
        ways = (
            [((axis.rank + 1) % axis.size, message)],
            [((axis.rank - 1) % axis.size, torch.empty_like(message))],
        )
        sending = self.seconds(lambda: collectives.exchange(*ways, axis.group).wait())
        count = min(math.ceil(sending / (one := self.seconds(lambda: x @ weight))), 64)

        def both() -> None:
            pending = collectives.exchange(*ways, axis.group)
            for _ in range(count):
                x @ weight
            pending.wait()

        return min(max((sending + count * one - self.seconds(both)) / min(sending, count * one), 0.0), 1.0)


def _less(seconds: float, part: float) -> float:
    """Noise must not leave nothing, or less."""
    return max(seconds - part, seconds / 4)


def stride_of(axis: Axis) -> int:
    first, second, *_ = dist.get_process_group_ranks(axis.group)
    return second - first
