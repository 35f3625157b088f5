"""The planner against real steps on CPU ranks.

python -m benchmarks.planner_real bytes    memory and traffic, on 2 and 4 ranks
python -m benchmarks.planner_real time     step time after calibrating, on 2 ranks
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

from benchmarks.timing import show, spread
from tests.planner import real
from torch_5d.planner.calibration import calibrate
from torch_5d.planner.text import described
from torch_5d.train.launch import on_local_ranks

LAYOUTS = {
    2: [
        ("llama", {"zero": 0}),
        ("llama", {"zero": 1}),
        ("llama", {"zero": 2, "recompute": "selective"}),
        ("llama", {"zero": 3, "recompute": "full"}),
        ("llama", {"tp": 2}),
        ("llama", {"cp": 2, "zero": 3}),
        ("llama", {"pp": 2}),
        ("llama", {"pp": 2, "schedule": "zb-v", "micro_batch": 1}),
        ("mixtral", {"ep": 2}),
        ("qwen3", {"pp": 2, "schedule": "interleaved", "recompute": "selective"}),
        ("qwen3", {"zero": 3}),
        ("gpt2", {"tp": 2, "recompute": "full"}),
    ],
    4: [
        ("llama", {"zero": 3, "micro_batch": 1}),
        ("llama", {"tp": 4, "recompute": "selective"}),
        ("llama", {"cp": 4}),
        ("llama", {"tp": 2, "cp": 2, "zero": 2, "context": "all-gather"}),
        ("llama", {"cp": 2, "zero": 0, "context": "ulysses"}),
        ("llama", {"pp": 4, "schedule": "zb-h1", "micro_batch": 1}),
        ("llama", {"pp": 2, "tp": 2, "schedule": "dualpipe"}),
        ("llama", {"dp_replicate": 2, "zero": 3}),
        ("qwen3", {"pp": 2, "schedule": "gpipe", "recompute": "full"}),
        ("gpt2", {"pp": 2, "tp": 2, "schedule": "v-half"}),
        ("mixtral", {"ep": 2, "tp": 2, "zero": 3}),
        ("mixtral", {"pp": 2, "ep": 2, "schedule": "dualpipe-v", "micro_batch": 1}),
    ],
}
LENGTH, ROWS, ROUNDS = 256, 8, 5
TIMED = {
    "hidden_size": 384,
    "intermediate_size": 1024,
    "num_attention_heads": 6,
    "head_dim": 64,
    "vocab_size": 4096,
}


def sizes():
    dist.init_process_group("gloo")
    for family, pins in LAYOUTS[dist.get_world_size()]:
        layout = real.predicted(config := real.CONFIGS[family], real.CPU, LENGTH, ROWS, **pins)
        memory, sent, details = real.errors(config, layout, LENGTH, ROWS)
        show(f"| {family} | {described(layout)} | {memory:+.1%} | {sent:+.1%} |")
        show(
            f"#{ {k: round(v / 2**20, 2) for k, v in details['memory'].items()} } { {k: round(v * 1024, 2) for k, v in layout.memory.items()} } {details['sent']} {layout.traffic}"
        )


def seconds(step):
    dist.barrier()
    began = time.perf_counter()
    step()
    dist.all_reduce(taken := torch.tensor(time.perf_counter() - began), dist.ReduceOp.MAX)
    return taken.item()


def times():
    hardware = calibrate({"dp": 2}, 1, "cpu", "float32")
    show(f"#{hardware}")
    for family, pins in LAYOUTS[2][:10]:
        layout = real.predicted(config := real.CONFIGS[family] | TIMED, hardware, LENGTH, ROWS, **pins)
        step = real.stepper(config, layout, LENGTH, ROWS)[2]
        taken = [seconds(step) for _ in range(ROUNDS + 1)][1:]
        error = layout.step_seconds / statistics.median(taken) - 1
        show(
            f"| {family} | {described(layout)} | {spread(taken, '')} | {layout.step_seconds:.2f} | {error:+.1%} |"
        )
        show(f"#{ {k: round(v, 3) for k, v in layout.seconds.items()} }")


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1:] == ["time"]:
        print(
            "| model | layout | measured s | predicted s | error |\n| --- | --- | --- | --- | --- |",
            flush=True,
        )
        on_local_ranks(times, 2, "cpu")
    else:
        print("| model | layout | memory | bytes |\n| --- | --- | --- | --- |", flush=True)
        for ranks in LAYOUTS:
            on_local_ranks(sizes, ranks, "cpu")
