"""Times a healthy step on two ranks with the checks for failures, against the same step without them.

    torchrun --nproc-per-node 2 -m benchmarks.health

Both contenders are one model, which is told before each turn whether to watch and to guard.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_5d as t5
from benchmarks.timing import race, show, start

CASES = {"zero0": ({}, {"zero": 0}), "zero3": ({}, {}), "tp": ({"tp": 2}, {}), "pp": ({"pp": 2}, {})}
SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


def compare(case, rounds):
    torch.manual_seed(0)
    mesh, plan = CASES[case]
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=2048, **SIZES))
    model = t5.parallelize(model, t5.init_mesh(**mesh, device="cpu"), t5.Plan(**plan, compare_every=0))
    batch = {"input_ids": torch.randint(2048, (4, 128)).chunk(model.data_size)[model.data_rank]}
    monitor, optimizer = model._monitor, torch.optim.SGD(model.parameters(), lr=0)
    checks = monitor.watchdog, monitor.stragglers, monitor.nan_guard

    def step(parts):
        monitor.watchdog, monitor.stragglers, monitor.nan_guard = parts
        loss = model.forward_backward(batch)
        model.clip_grad_norm_(1.0)
        optimizer.step()
        return loss

    steps = {"with": lambda: step(checks), "without": lambda: step((None, None, None))}
    times = race({name: (model.parameters, one) for name, one in steps.items()}, rounds)
    ratios = [a / b for a, b in zip(times["with"], times["without"], strict=True)]
    low, middle, high = statistics.quantiles(ratios)
    dist.barrier()
    began = time.perf_counter()
    monitor.compare_replicas()
    comparing = time.perf_counter() - began
    cells = f"{1000 * statistics.median(times['without']):.0f} | {middle:.3f} ({low:.3f} to {high:.3f})"
    return f"| {case} | {cells} | {1000 * comparing:.0f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    start()
    show(
        "| case | without, ms | with / without (quartiles) | one comparison of copies, ms |\n|" + " --- |" * 4
    )
    for case in CASES:
        show(compare(case, args.rounds))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
