"""How much of the experts' all-to-all DualPipe's pairs hide, where it takes as long as the computation.

    torchrun --nproc-per-node 2 -m benchmarks.overlap delayed
    unshare -rn sh -c 'ip link set lo up; torchrun --nproc-per-node 2 -m benchmarks.overlap limited'

`delayed` is a simulation: each transfer ends a fixed time after it starts. `limited` slows the loopback
of a private network namespace with tc. Both run `dualpipe-v` at pp=1 and ep=2, and look only at the
pairs of its steady phase. What is hidden is 1 - (the time that the slow link adds) / (the transfers' time).
"""

import argparse
import contextlib
import pathlib
import statistics
import subprocess
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, MixtralConfig

import torch_5d as t5
from benchmarks.timing import show, spread, start
from torch_5d.core import overlap
from torch_5d.core.comm import collectives

HIDDEN, MICROBATCHES, ROWS, LENGTH = 256, 5, 4, 256


class Meter:
    """Times each pair, and counts and delays the transfers of tokens inside it."""

    def __init__(self, delay=0.0):
        self.delay, self.pairs, self.transfers, self.bytes = delay, [], 0, 0

    def run(self, model, batch):
        pair, all_to_all = overlap.run_overlapped, collectives.all_to_all

        def timed_pair(first, second):
            self.transfers, self.bytes, began = 0, 0, time.perf_counter()
            pair(first, second)
            self.pairs.append((time.perf_counter() - began, self.transfers, self.bytes))

        def slowed(x, sends, receives, group):
            out, pending = all_to_all(x, sends, receives, group)
            peer = 1 - group.rank()
            self.bytes += (sends[peer] + receives[peer]) * x.size(1) * x.itemsize
            if x.size(1) == HIDDEN:
                self.transfers, ends, wait = (
                    self.transfers + 1,
                    time.perf_counter() + self.delay,
                    pending.wait,
                )
                pending.wait = lambda: (wait(), time.sleep(max(0, ends - time.perf_counter())))
            return out, pending

        with (
            mock.patch.object(overlap, "run_overlapped", timed_pair),
            mock.patch.object(collectives, "all_to_all", slowed),
        ):
            model.forward_backward(batch)
        # The first and last pairs also gather weights and reduce gradients.
        totals = torch.tensor(self.pairs[1:-1], dtype=torch.float64).sum(0)
        dist.all_reduce(totals)
        return (totals / 2).tolist()


@contextlib.contextmanager
def limited(bytes_a_second):
    def tc(*words):
        dist.barrier()
        if dist.get_rank() == 0:
            subprocess.run(["tc", "qdisc", *words], check=True)
        dist.barrier()

    tc(
        "add",
        "dev",
        "lo",
        "root",
        "tbf",
        "rate",
        f"{bytes_a_second:.0f}bps",
        "burst",
        "72kb",
        "latency",
        "2s",
    )
    try:
        yield
    finally:
        tc("del", "dev", "lo", "root")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("link", choices=["delayed", "limited"])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if args.link == "limited" and pathlib.Path("/proc/self/uid_map").read_text().split()[2] != "1":
        sys.exit("This would slow the machine's own loopback. Run it under `unshare -rn`.")
    start()
    torch.manual_seed(0)
    sizes = {
        "hidden_size": HIDDEN,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
    }
    model = AutoModelForCausalLM.from_config(MixtralConfig(vocab_size=64, num_hidden_layers=8, **sizes))
    model = t5.parallelize(
        model, t5.init_mesh(), t5.Plan(ep=2, zero=1, schedule="dualpipe-v", microbatches=MICROBATCHES)
    )
    torch.manual_seed(model.data_rank)
    batch = {"input_ids": torch.randint(64, (MICROBATCHES * ROWS, LENGTH))}
    Meter().run(model, batch)
    hidden, computing = [], []
    for _ in range(args.rounds):
        free, transfers, sent = Meter().run(model, batch)
        with limited(sent / free) if args.link == "limited" else contextlib.nullcontext():
            slow, _, _ = Meter(free / transfers if args.link == "delayed" else 0).run(model, batch)
        hidden.append(100 * (1 - (slow - free) / free))
        computing.append(free)
    show(f"{args.link}: {spread(hidden, '%', 0)} hidden, of {statistics.median(computing):.2f} s")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
