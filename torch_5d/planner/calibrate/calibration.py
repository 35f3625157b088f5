"""Measures a `Hardware`, on all ranks at once, since ranks may share cores, memory and links."""

import dataclasses
import os
import statistics
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from torch_5d.config.hardware import COLLECTIVES, Hardware, MeasuredCollective, presets
from torch_5d.core.mesh import Axes, Axis, Grid, init_mesh, ranks_per_node
from torch_5d.planner.calibrate.calibration_model import CalibrationModel
from torch_5d.planner.calibrate.microbenchmarks import CPU, GPU, Bench, BenchSizes, stride_of


def _lines(grid: Grid, ep: int, local: int) -> list[Axis]:
    """One group of each kind that a step uses, and those within and across nodes."""
    axes, world = Axes(grid, sharded=True, ep=ep, expert_tp=1), dist.get_world_size()
    lines = [axes.tp, axes.cp, axes.dense.shards, axes.dense.replicas, axes.pp, axes.dispatch]
    lines += [axes.expert.shards] * (ep > 1)
    if world % local == 0:
        nodes = Axes(Grid(init_mesh(tp=local, device=grid.device.type)), sharded=True, ep=1, expert_tp=1)
        lines += [nodes.tp, nodes.dense.shards]
    return list({(axis.size, stride_of(axis)): axis for axis in lines if axis.size > 1}.values())


def _links(measured: list[MeasuredCollective], local: int, otherwise: Mapping[str, float]) -> dict[str, Any]:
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
    base = base or next(iter(known), None)
    facts |= {"reserved_gib": min(3.0, facts["memory_gib"] / 8), "fragmentation": 0.05}
    return facts | {"varlen_share": base.varlen_share if base else 1.0}, base


def calibrate(
    mesh: Mapping[str, int],
    ep: int,
    device: str,
    dtype: str,
    base: Hardware | None = None,
    sizes: BenchSizes | None = None,
    repeats: int = 5,
) -> Hardware:
    """Every rank calls this. `base` gives the peak, and any link that these ranks do not cross."""
    grid, local = Grid(init_mesh(**mesh, device=device)), ranks_per_node()
    bench = Bench(grid.device, getattr(torch, dtype), sizes or (CPU if device == "cpu" else GPU), repeats)
    lines, (facts, base) = _lines(grid, ep, local), _device(grid.device, local, base)
    # Compute is timed before, between and after the links, so that one slow moment does not count.
    model = CalibrationModel(bench)
    rounds, steps, measured = [bench.rates()], [model.seconds()], []
    for some in (COLLECTIVES[:2], COLLECTIVES[2:]):
        measured += [bench.collective(collective, axis) for axis in lines for collective in some]
        rounds.append(bench.rates())
        steps.append(model.seconds())
    rates: dict[str, Any] = {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}
    slowest = min((m.link_gb_per_s for m in measured), default=rates["memory_gb_per_s"])
    links = {key: getattr(base, key, slowest) for key in ("node_gb_per_s", "network_gb_per_s")}
    links |= {key: getattr(base, key, 0.0) for key in ("node_latency_us", "network_latency_us")}
    hardware = Hardware(
        **facts,
        **rates,
        **_links(measured, local, links),
        gpus_per_node=local,
        dtype=dtype,
        peak_tflops=base.peak_tflops if base and base.dtype == dtype else rates["matmul_tflops"],
        overlap=bench.overlap(lines[-1]) if lines else 0.0,
        measured=tuple(measured),
    )
    return _corrected(hardware, statistics.median(steps), *model.predicted(hardware))


def _corrected(hardware: Hardware, seconds: float, computing: float, sending: float) -> Hardware:
    """Scales the rates of computation so that a real step of `seconds` comes out.

    Where the step mostly communicates, it says more about the links than about them.
    """
    slower = min(max((seconds - sending) / computing, 1.0), 2.0) if sending < computing / 2 else 1.0
    rates = ("matmul_tflops", "attention_tflops", "elementwise_gb_per_s", "memory_gb_per_s")
    changes: dict[str, Any] = {key: getattr(hardware, key) / slower for key in rates}
    return dataclasses.replace(hardware, block_us=hardware.block_us * slower, **changes)
