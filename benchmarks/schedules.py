"""Times our schedules and upstream's over the same `PipelineStage`s, whose modules only sleep.

python -m benchmarks.schedules sleep      8 ranks: the step against the simulator's
python -m benchmarks.schedules overhead   2 ranks that do not sleep: the cost of an action
"""

import argparse
import logging
import os
import statistics
import tempfile
import time

import torch
import torch._dynamo  # Imported once, before the ranks fork.
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn
from torch.distributed import pipelining

from tests.pipeline.upstream import PROFILES, SCHEDULES, upstream_table
from torch_5d.pipeline import Costs, ScheduleTable, simulator
from torch_5d.pipeline.schedules import registry

SINGLE = {"GPipe": (pipelining.ScheduleGPipe, "gpipe"), "1F1B": (pipelining.Schedule1F1B, "1f1b")}
TWINS = {
    "gpipe": "GPipe",
    "1f1b": "1F1B",
    "interleaved": "Interleaved1F1B",
    "zb-v": "ZBVZeroBubble",
    "dualpipe-v": "DualPipeV",
}


def pause(seconds):
    if seconds:
        time.sleep(seconds)


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, costs):
        ctx.costs = costs
        pause(costs.forward)
        return x + weight

    @staticmethod
    def backward(ctx, grad):
        pause(ctx.costs.input)
        return grad, grad.sum(0), None


class Sleeper(nn.Module):
    def __init__(self, costs):
        super().__init__()
        self.weight, self.costs = nn.Parameter(torch.zeros(64)), costs

    def forward(self, x):
        return Sleep.apply(x, self.weight, self.costs)


class Case:
    """A schedule of ours, or by its class's name one of upstream's."""

    def __init__(self, name, m, share):
        p = dist.get_world_size()
        if name in SCHEDULES:
            self.table = upstream_table(name, p, m)
        else:
            ours = SINGLE[name][1] if name in SINGLE else name
            costs = share.scaled(p / len(registry.layout(ours, p)))
            self.table = registry.build(ours, p, m, costs=costs, memory=2 * p if name == "auto" else None)
        costs = share.scaled(p / self.table.stages)
        self.simulated, self.times, self.cpu = simulator.simulate(self.table, costs).time, [], []
        held = [stage for stage, ranks in enumerate(self.table.placement) if dist.get_rank() in ranks]
        stages = [
            pipelining.PipelineStage(
                Sleeper(costs),
                stage,
                self.table.stages,
                torch.device("cpu"),
                dw_builder=lambda: lambda: pause(costs.weight),
            )
            for stage in held
        ]
        if name in SINGLE:
            self.schedule = SINGLE[name][0](stages[0], m, nn.MSELoss())
        elif name in SCHEDULES:
            self.schedule = SCHEDULES[name](stages, m, nn.MSELoss())
        else:
            self.schedule = ScheduleTable(stages, m, nn.MSELoss(), table=self.table)
        self.args = [torch.zeros(m, 64)] * (0 in held)
        self.target = torch.ones(m, 64) if self.table.stages - 1 in held else None

    def step(self):
        """Records the time from the first rank's start to the last one's end, and this thread's CPU time."""
        dist.barrier()
        start, cpu = time.monotonic(), time.thread_time()
        self.schedule.step(*self.args, target=self.target, return_outputs=False)
        self.cpu.append(time.thread_time() - cpu)
        span = torch.tensor([-start, time.monotonic()], dtype=torch.float64)
        dist.all_reduce(span, dist.ReduceOp.MAX)
        self.times.append(span.sum().item())


def alternate(names, m, share, rounds):
    cases = {name: Case(name, m, share) for name in names}
    for _ in range(1 + rounds):
        for case in cases.values():
            case.step()
    for case in cases.values():
        del case.times[0], case.cpu[0]  # The first step learns the shapes.
    return cases


def spread(values, digits):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"


def sleep(rounds):
    # No delay is added for the profile's hop: a message over gloo takes about as long.
    _, m, *microseconds = PROFILES[0]
    names = [*registry.NAMES, *SINGLE, *SCHEDULES]
    cases = alternate(names, m, Costs(*(x / 1e6 for x in microseconds)), rounds or 3)
    yield "| schedule | simulated, ms | measured, ms | measured / simulated |\n| --- | --- | --- | --- |"
    for name, case in cases.items():
        label = f"`{name}`" if name in registry.NAMES else f"upstream's {name}"
        ratio = statistics.median(case.times) / case.simulated
        measured = spread([1e3 * t for t in case.times], 0)
        yield f"| {label} | {1e3 * case.simulated:.0f} | {measured} | {ratio:.3f} |"


def overhead(rounds):
    cases = alternate([*TWINS, *TWINS.values()], 64, Costs(0, 0, 0), rounds or 30)
    yield "| schedule | CPU µs an action | upstream's | ratio of CPU time | ratio of step time |"
    yield "| --- " * 5 + "|"
    for name, twin in TWINS.items():
        ours, theirs = cases[name], cases[twin]
        actions = len(theirs.table.actions(0))
        medians = [f"{1e6 * statistics.median(case.cpu) / actions:.0f}" for case in (ours, theirs)]
        ratios = [
            spread([a / b for a, b in zip(*series, strict=True)], 2)
            for series in ((ours.cpu, theirs.cpu), (ours.times, theirs.times))
        ]
        yield f"| `{name}` | {' | '.join(medians + ratios)} |"


def rank_main(rank, ranks, store, benchmark, rounds):
    logging.getLogger("torch.distributed.pipelining").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # Or gloo's thread preempts the rank's on every message.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    lines = list(benchmark(rounds))
    if rank == 0:
        print(f"Measured on {ranks} ranks: median (least-most).", *lines, sep="\n", flush=True)
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("benchmark", choices=["sleep", "overhead"])
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    ranks, benchmark = (PROFILES[0][0], sleep) if args.benchmark == "sleep" else (2, overhead)
    with tempfile.TemporaryDirectory() as folder:
        mp.start_processes(
            rank_main, (ranks, f"{folder}/store", benchmark, args.rounds), ranks, start_method="fork"
        )


if __name__ == "__main__":
    main()
