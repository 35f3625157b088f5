"""The planner against real steps on CPU ranks.

python -m benchmarks.planner_real bytes [INDEX ...]    memory and traffic, on 2 and 4 ranks
python -m benchmarks.planner_real time                 step time after calibrating, on 2 ranks
"""

import statistics
import sys
import time
from functools import partial

import torch
import torch.distributed as dist

from benchmarks.timing import show, spread
from tests.planner import real
from torch_5d.planner.calibrate.calibration import calibrate
from torch_5d.planner.report.text import described
from torch_5d.train.launch import on_local_ranks

LAYOUTS = [
    (2, "llama", {"zero": 0}),
    (2, "llama", {"zero": 1}),
    (2, "llama", {"zero": 2, "recompute": "selective"}),
    (2, "llama", {"zero": 3, "recompute": "full"}),
    (2, "llama", {"tp": 2}),
    (2, "llama", {"cp": 2, "zero": 3}),
    (2, "llama", {"pp": 2}),
    (2, "llama", {"pp": 2, "schedule": "zb-v", "micro_batch": 1}),
    (2, "mixtral", {"ep": 2}),
    (2, "qwen3", {"pp": 2, "schedule": "interleaved", "recompute": "selective"}),
    (2, "qwen3", {"zero": 3}),
    (2, "gpt2", {"tp": 2, "recompute": "full"}),
    (4, "llama", {"zero": 3, "micro_batch": 1}),
    (4, "llama", {"tp": 4, "recompute": "selective"}),
    (4, "llama", {"cp": 4}),
    (4, "llama", {"tp": 2, "cp": 2, "zero": 2, "context": "all-gather"}),
    (4, "llama", {"cp": 2, "zero": 0, "context": "ulysses"}),
    (4, "llama", {"pp": 4, "schedule": "zb-h1", "micro_batch": 1}),
    (4, "llama", {"pp": 2, "tp": 2, "schedule": "dualpipe"}),
    (4, "llama", {"dp_replicate": 2, "zero": 3}),
    (4, "qwen3", {"pp": 2, "schedule": "gpipe", "recompute": "full"}),
    (4, "gpt2", {"pp": 2, "tp": 2, "schedule": "v-half"}),
    (4, "mixtral", {"ep": 2, "tp": 2, "zero": 3}),
    (4, "mixtral", {"pp": 2, "ep": 2, "schedule": "dualpipe-v", "micro_batch": 1}),
]
LENGTH, ROWS = 256, 8
TIMED_LAYOUTS, TIMED_ROWS, ROUNDS = 10, 4, 7
# The head costs a block, so two pipeline ranks have three each.
TIMED = {"num_hidden_layers": 5, "hidden_size": 384, "intermediate_size": 1024, "vocab_size": 4096}
TIMED |= {"num_attention_heads": 6, "head_dim": 64}


def sizes(chosen):
    dist.init_process_group("gloo")
    for _, family, pins in chosen:
        layout = real.predicted(config := real.CONFIGS[family], real.CPU, LENGTH, ROWS, **pins)
        memory, sent, _ = real.errors(config, layout, LENGTH, ROWS)
        show(f"| {family} | {described(layout)} | {memory:+.1%} | {sent:+.1%} |")


def seconds(step):
    dist.barrier()
    began = time.perf_counter()
    step()
    dist.all_reduce(taken := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
    return taken.item()


def times():
    """Calibration and steps take turns, since a shared machine's speed drifts."""
    dist.init_process_group("gloo")
    cases = []
    for _, family, pins in LAYOUTS[:TIMED_LAYOUTS]:
        config, pins = real.CONFIGS[family] | TIMED, pins | {"micro_batch": 1 if "pp" in pins else 2}
        layout = real.predicted(config, real.CPU, LENGTH, TIMED_ROWS, **pins)
        seconds(step := real.stepper(config, layout, LENGTH, TIMED_ROWS)[2])
        cases.append((config, pins, step, [], [], f"{family} | {described(layout)}"))
    for turn in range(ROUNDS):
        hardware = calibrate({"dp": 2}, 1, "cpu", "float32", repeats=2)
        for config, pins, step, taken, predicted, _ in cases:
            predicted.append(real.predicted(config, hardware, LENGTH, TIMED_ROWS, **pins).step_seconds)
            taken.append(seconds(step))
        errors = " ".join(f"{predicted[-1] / taken[-1] - 1:+.0%}" for *_, taken, predicted, _ in cases)
        show(f"round {turn}: {1000 * hardware.matmul_tflops:.0f} GFLOP/s, errors {errors}")
    show("| model | layout | measured s | predicted s | error |\n| --- | --- | --- | --- | --- |")
    for *_, taken, predicted, name in cases:
        error = statistics.median(a / b for a, b in zip(predicted, taken, strict=True)) - 1
        show(f"| {name} | {spread(taken, '')} | {spread(predicted, '')} | {error:+.1%} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["time"]:
        on_local_ranks(times, 2, "cpu")
    else:
        print("| model | layout | memory | bytes |\n| --- | --- | --- | --- |", flush=True)
        wanted = [LAYOUTS[int(index)] for index in sys.argv[2:]] or LAYOUTS
        for ranks in sorted({layout[0] for layout in wanted}):
            on_local_ranks(partial(sizes, [x for x in wanted if x[0] == ranks]), ranks, "cpu")
