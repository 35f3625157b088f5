"""What the two-rank benchmarks share."""

import contextlib
import os
import statistics
import time

import torch.distributed as dist


def start(**options):
    with contextlib.suppress(AttributeError, OSError):  # Makes messages cheaper for every contender.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    dist.init_process_group("gloo", **options)


def show(line):
    if dist.get_rank() == 0:
        print(line, flush=True)


def spread(values, unit="x", digits=2):
    low, middle, high = (f"{x:.{digits}f}" for x in (min(values), statistics.median(values), max(values)))
    return f"{middle}{unit} ({low} to {high})"


def timed(parameters, step):
    """Seconds until the slower rank is done, and the sum of the ranks' results."""
    for parameter in parameters():
        parameter.grad = None
    dist.barrier()
    began = time.perf_counter()
    result = step().clone()
    dist.all_reduce(result)
    return time.perf_counter() - began, result.item()


def race(steps, rounds):
    """Each contender's times. They take turns, after a first step on whose result they must agree."""
    results = {name: timed(*step)[1] for name, step in steps.items()}
    low, high = min(results.values()), max(results.values())
    assert high - low < 1e-5 * abs(high), f"The contenders disagree: {results}"
    times = {name: [] for name in steps}
    for turn in range(rounds):
        for name in list(steps)[:: (-1) ** turn]:
            times[name].append(timed(*steps[name])[0])
    return times


def against(times, peer):
    """Table cells: the peer's median time, ours, and the ratio within each round."""
    ratios = [a / b for a, b in zip(times[peer], times["ours"], strict=True)]
    return f"{statistics.median(times[peer]):.2f} | {statistics.median(times['ours']):.2f} | {spread(ratios)}"
