"""Measures what a `Hardware` holds, on all ranks at once, since ranks may share cores, memory and links."""

import math
import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import collectives
from torch_5d.core.mesh import Axes, Axis, Grid, init_mesh, ranks_per_node
from torch_5d.planner import work
from torch_5d.planner.cluster import COLLECTIVES, Hardware, Measured, presets

_SMALL_BYTES = 2**12


class Sizes(NamedTuple):
    """Of the block and the messages that are timed."""

    rows: int
    length: int
    hidden: int
    ffn: int
    head: int
    message_bytes: int


CPU, GPU = Sizes(2, 512, 512, 1408, 64, 2**23), Sizes(1, 8192, 4096, 14336, 128, 2**28)
_TINY = Sizes(1, 8, 16, 16, 8, 0)


class Bench:
    def __init__(self, device: torch.device, dtype: torch.dtype, sizes: Sizes, repeats: int) -> None:
        self.device, self.dtype, self.sizes, self.repeats = device, dtype, sizes, repeats

    def seconds(self, run: Callable[[], object], calls: int = 1) -> float:
        """The median time of the slowest rank, which is the same number on all."""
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
        return statistics.median(slowest.tolist())

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def memory_rate(self) -> float:
        a, b = (self.random(4 * self.sizes.message_bytes // self.dtype.itemsize) for _ in range(2))
        return 3 * a.nbytes / self.seconds(lambda: a.add_(b))

    def matmul_rate(self, memory_rate: float) -> float:
        """A linear layer's three products, less the time that the planner gives their operands."""
        rows, length, h, ffn, *_ = self.sizes
        x, dy, weight, total = (
            self.random(*s) for s in ((rows * length, h), (rows * length, ffn), (ffn, h), (ffn, h))
        )
        seconds = self.seconds(lambda: (x @ weight.T, dy @ weight, total.addmm_(dy.T, x, beta=0.5)))
        return 6 * x.numel() * ffn / _less(seconds, 3 * (x.nbytes + dy.nbytes + weight.nbytes) / memory_rate)

    def attention_rate(self, memory_rate: float) -> float:
        rows, length, h, _, size, _ = self.sizes
        q, k, v = (self.random(rows, length, h // size, size).requires_grad_() for _ in range(3))
        tokens, grad = Tokens(None, length), self.random(rows, length, h // size, size).transpose(1, 2)

        def run() -> None:
            torch.autograd.grad(attend(*(x.transpose(1, 2) for x in (q, k, v)), tokens), (q, k, v), grad)

        seconds, met = self.seconds(run) / (1 + work.ATTENTION_BACKWARD), q.numel() * length
        return 2 * met / _less(seconds, met * self.dtype.itemsize / work.QUERY_TILE / memory_rate)

    def elementwise_rate(self) -> float:
        rows, length, h, ffn, *_ = self.sizes
        passes = (
            h * 2 * (work.NORM_PASSES + work.RESIDUAL_PASSES + work.ROTARY_PASSES) + ffn * work.GATED_PASSES
        )
        return 3 * rows * length * passes * self.dtype.itemsize / self.seconds(self._light_block(self.sizes))

    def block_seconds(self) -> float:
        """What the host spends on a block's operators. Those that are timed are about half of them."""
        return 2 * self.seconds(self._light_block(_TINY), calls=8)

    def _light_block(self, sizes: Sizes) -> Callable[[], object]:
        """A Llama block's forward and backward pass, without its matmuls and attention."""
        rows, length, h, ffn, size, _ = sizes
        widths = [(h,)] * 3 + [(ffn,)] * 2 + [(h // size, size)] * 2
        inputs = [self.random(rows, length, *width).requires_grad_() for width in widths]
        inputs.append(self.random(h).requires_grad_())
        table = self.random(length, 1, size)

        def forward() -> list[Tensor]:
            x, attended, down, gate, up, q, k, scale = inputs
            turned = [
                y * table + torch.cat([-y[..., size // 2 :], y[..., : size // 2]], -1) * table for y in (q, k)
            ]
            middle = x + attended
            return [_norm(x, scale), *turned, _norm(middle, scale), F.silu(gate) * up, middle + down]

        grads = [torch.ones_like(y) for y in forward()]
        return lambda: torch.autograd.grad(forward(), inputs, grads)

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

    def collective(self, collective: str, axis: Axis) -> Measured:
        (small, _), (large, sent) = (
            self.starter(collective, axis, n) for n in (_SMALL_BYTES, self.sizes.message_bytes)
        )
        latency, seconds = self.seconds(small, calls=8), self.seconds(large)
        return Measured(
            collective, axis.size, _stride(axis), latency * 1e6, sent / _less(seconds, latency) / 1e9
        )

    def overlap(self, axis: Axis) -> float:
        """The share of a transfer that matmuls beside it hide."""
        rows, length, h, ffn, _, size = self.sizes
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


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    wide = x.float()
    return scale * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _less(seconds: float, part: float) -> float:
    """Noise must not leave nothing, or less."""
    return max(seconds - part, seconds / 4)


def _stride(axis: Axis) -> int:
    first, second, *_ = dist.get_process_group_ranks(axis.group)
    return second - first


def _lines(grid: Grid, ep: int, local: int) -> list[Axis]:
    """One group of each kind that a step uses, and those within and across nodes."""
    axes, world = Axes(grid, sharded=True, ep=ep, expert_tp=1), dist.get_world_size()
    lines = [axes.tp, axes.cp, axes.dense.shards, axes.dense.replicas, axes.pp, axes.dispatch]
    lines += [axes.expert.shards] * (ep > 1)
    if world % local == 0:
        nodes = Axes(Grid(init_mesh(tp=local, device=grid.device.type)), sharded=True, ep=1, expert_tp=1)
        lines += [nodes.tp, nodes.dense.shards]
    return list({(axis.size, _stride(axis)): axis for axis in lines if axis.size > 1}.values())


def _links(measured: list[Measured], local: int, otherwise: Mapping[str, float]) -> dict[str, float]:
    """The two kinds of link, for groups that were not timed. One that no group crosses is left as it was."""
    found, gathers = dict(otherwise), [m for m in measured if m.collective == "all_gather"]
    inside = [m for m in gathers if local % (m.ranks * m.stride) == 0]
    for name, timed in (("node", inside), ("network", [m for m in gathers if m.stride >= local])):
        if widest := max(timed, key=lambda m: m.ranks, default=None):
            found[f"{name}_gb_per_s"] = widest.link_gb_per_s
            found[f"{name}_latency_us"] = widest.latency_us / (widest.ranks - 1)
    return found


def _device(
    device: torch.device, local: int, base: Hardware | None
) -> tuple[dict[str, Any], Hardware | None]:
    if device.type == "cpu":
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return {"name": "CPU", "memory_gib": total / local / 2**30, "backend": "gloo"}, base
    properties = torch.get_device_module(device).get_device_properties(device)
    known = [Hardware.load(name) for name in presets() if name in properties.name.lower()]
    facts = {"name": properties.name, "memory_gib": properties.total_memory / 2**30}
    return facts | {"reserved_gib": min(3.0, facts["memory_gib"] / 8)}, base or next(iter(known), None)


def calibrate(
    mesh: Mapping[str, int],
    ep: int,
    device: str,
    dtype: str,
    base: Hardware | None = None,
    sizes: Sizes | None = None,
    repeats: int = 9,
) -> Hardware:
    """Every rank calls this. `base` gives the peak, and any link that these ranks do not cross."""
    grid, local = Grid(init_mesh(**mesh, device=device)), ranks_per_node()
    bench = Bench(grid.device, getattr(torch, dtype), sizes or (CPU if device == "cpu" else GPU), repeats)
    lines, (facts, base) = _lines(grid, ep, local), _device(grid.device, local, base)
    memory = bench.memory_rate()
    matmul = bench.matmul_rate(memory) / 1e12
    measured = [bench.collective(collective, axis) for axis in lines for collective in COLLECTIVES]
    slowest = min((m.link_gb_per_s for m in measured), default=memory / 1e9)
    links = {key: getattr(base, key, slowest) for key in ("node_gb_per_s", "network_gb_per_s")}
    links |= {key: getattr(base, key, 0.0) for key in ("node_latency_us", "network_latency_us")}
    return Hardware(
        **facts,
        **_links(measured, local, links),
        gpus_per_node=local,
        dtype=dtype,
        peak_tflops=base.peak_tflops if base and base.dtype == dtype else matmul,
        matmul_tflops=matmul,
        attention_tflops=bench.attention_rate(memory) / 1e12,
        elementwise_gb_per_s=bench.elementwise_rate() / 1e9,
        memory_gb_per_s=memory / 1e9,
        block_us=bench.block_seconds() * 1e6,
        overlap=bench.overlap(lines[-1]) if lines else 0.0,
        measured=tuple(measured),
    )
