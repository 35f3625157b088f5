"""Fits the presets' constants to published runs, and reports the error on runs that a fit did not see.

python -m benchmarks.planner_fit
"""

import dataclasses
import math
import statistics

import numpy as np

from tests.planner.published import RUNS
from torch_5d.config.hardware import Hardware
from torch_5d.planner.cost.estimate import Estimator
from torch_5d.planner.families import shape_of
from torch_5d.planner.layout import Workload
from torch_5d.planner.search.best_first import Search
from torch_5d.planner.search.pins import Pins

PRESETS = {gpu: Hardware.load(gpu) for gpu in ("a100", "h100")}
PRIOR = 0.025  # how hard a constant is pulled to its start, where runs say little about it
OUTLIER = 0.05  # the error beyond which a run counts less
FOLDS = 4


def bounds(hardware):
    """Each fitted constant's upper bound, and the share of it at which a fit starts."""
    shared = {
        "matmul_tflops": (hardware.peak_tflops, 0.75),
        "elementwise_gb_per_s": (hardware.memory_gb_per_s, 0.5),
        "overlap": (1.0, 0.8),
        "jitter": (0.1, 0.1),
    }
    return shared | ({"tp_overlap": (1.0, 0.3)} if hardware.tp_overlap else {})


class Case:
    def __init__(self, run):
        job = dict(run.job)
        self.run, self.gpu = run, job.pop("gpu")
        sizes = {key: job.pop(key) for key in ("gpus", "seq_len", "global_batch")}
        self.work = Workload(shape=shape_of(run.config, run.model), hardware=PRESETS[self.gpu], **sizes)
        search = Search(self.work, Pins(**job))
        self.layout, self.cut = search.leanest(), search.estimator.cut
        step = search.estimator.step(self.layout)
        self.busiest, seconds = step.busiest(), step.seconds()
        self.stretch = 1 + seconds.bubble / sum(step.working(self.busiest).values())

    def _step(self, hardware):
        estimator = Estimator(dataclasses.replace(self.work, hardware=hardware))
        estimator.cut = self.cut
        return estimator.step(self.layout)

    def error(self, hardware):
        return sum(self._step(hardware).seconds()) / self.run.seconds - 1

    def quick_error(self, hardware):
        """As a logarithm, and with the bubble's share kept as it was, which spares the simulator."""
        step = self._step(hardware)
        seconds = self.stretch * sum(step.working(self.busiest).values()) + sum(step.ends(0))
        return math.log(seconds / self.run.seconds)


def fit(gpu, cases):
    """Gauss-Newton on the logit of each constant's share of its bound, with a loss that forgives outliers."""
    limits = bounds(PRESETS[gpu])

    def hardware(x):
        values = {key: top / (1 + math.exp(-v)) for (key, (top, _)), v in zip(limits.items(), x, strict=True)}
        return dataclasses.replace(PRESETS[gpu], **values)

    def errors(x):
        candidate = hardware(x)
        return np.array([case.quick_error(candidate) for case in cases if case.gpu == gpu])

    x = start = np.array([math.log(share / (1 - share)) for _, share in limits.values()])
    for _ in range(8):
        r = errors(x)
        slopes = np.stack([(errors(x + 0.02 * unit) - r) / 0.02 for unit in np.eye(len(x))], 1)
        weighted = slopes.T / np.hypot(1, r / OUTLIER)
        x = x - np.linalg.solve(
            weighted @ slopes + np.eye(len(x)) * PRIOR**2, weighted @ r + PRIOR**2 * (x - start)
        )
    return hardware(x)


def held_out(cases, group):
    """Each run's error under constants that were fitted without any run of its group."""
    errors = {}
    for gpu, left_out in dict.fromkeys((case.gpu, group(case)) for case in cases):
        hardware = fit(gpu, [case for case in cases if group(case) != left_out])
        errors |= {case: case.error(hardware) for case in cases if (case.gpu, group(case)) == (gpu, left_out)}
    return errors


def summary(errors):
    sizes = [abs(error) for error in errors]
    return f"{statistics.median(sizes):.1%} | {sum(size <= 0.15 for size in sizes)} of {len(sizes)}"


def main():
    cases = [Case(run) for run in RUNS]
    for gpu in PRESETS:
        hardware = fit(gpu, cases)
        print(gpu, {key: float(f"{getattr(hardware, key):.3g}") for key in bounds(hardware)})
    results = {
        "the presets, fitted to all": {case: case.error(PRESETS[case.gpu]) for case in cases},
        f"every {FOLDS}th run left out": held_out(cases, lambda case: cases.index(case) % FOLDS),
        "each source left out": held_out(cases, lambda case: case.run.source),
    }
    print("\n| constants | median error | within 15% |\n| --- | --- | --- |")
    for name, errors in results.items():
        print(f"| {name} | {summary(errors.values())} |")
    print(f"\n| source | model | GPUs | {' | '.join(results)} |\n{'| --- ' * (3 + len(results))}|")
    for case in cases:
        errors = " | ".join(f"{found[case]:+.1%}" for found in results.values())
        print(f"| {case.run.source} | {case.run.model} | {case.work.gpus} {case.gpu} | {errors} |")


if __name__ == "__main__":
    main()
