"""What the library itself costs.

python -m benchmarks.overhead alone    a step in a world of one, against the plain model
python -m benchmarks.overhead host     host time for a block and microbatch, with negligible arithmetic
python -m benchmarks.overhead setup    parallelize for Llama 3 405B, as one of 16,384 ranks
python -m benchmarks.overhead drift    memory over 1,000 steps on 2 ranks
"""

import gc
import statistics
import sys
import time

import psutil
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, MixtralConfig, MixtralForCausalLM

import torch_5d as t5
from benchmarks.attention import fake_group
from benchmarks.step import loop
from benchmarks.step.cases import Case
from benchmarks.timing import show, spread
from torch_5d.train.launch import on_local_ranks


def _stepper(model, forward_backward):
    optimizer = loop.adamw(model.parameters())

    def step():
        began = time.perf_counter()
        forward_backward()
        optimizer.step()
        optimizer.zero_grad()
        return time.perf_counter() - began

    return step


def _against_plain(case):
    ids, plain = case.ids(), case.build()
    model = t5.parallelize(case.build(), t5.init_mesh(device="cpu"))
    ours = _stepper(model, lambda: model.forward_backward({"input_ids": ids}))
    theirs = _stepper(plain, lambda: loop.causal_loss(plain)(ids).backward())
    for step in (theirs, ours) * 2:
        step()
    ratios, deadline = [], time.monotonic() + 30
    while len(ratios) < 7 or time.monotonic() < deadline:
        seconds = {step: step() for step in (theirs, ours)[:: (-1) ** len(ratios)]}
        ratios.append(seconds[theirs] / seconds[ours])
    return ratios


def alone():
    print("| model | tokens | speed-up (range) |\n| --- | --- | --- |")
    for name, tokens in (("smollm2", 512), ("wide", 512), ("moe", 512), ("long", 2048), ("long", 128)):
        print(
            f"| {name} | {tokens:,} | {spread(_against_plain(Case(name, 'tp', tokens, 'fp32')))} |",
            flush=True,
        )


HOST_CASES = {
    "eager": ({}, {}),
    "compiled": ({}, {"compile": True}),
    "eager, selective": ({}, {"recompute": "selective"}),
    "compiled, selective": ({}, {"recompute": "selective", "compile": True}),
    "eager, ZeRO-3": ({"dp": 8}, {"zero": 3}),
    "compiled, ZeRO-3": ({"dp": 8}, {"zero": 3, "compile": True}),
    "eager, tp=8": ({"tp": 8}, {}),
    "compiled, tp=8": ({"tp": 8}, {"compile": True}),
}
DEPTHS, MICROBATCHES = (2, 6), 4


def _tiny_steps(blocks, mesh, plan):
    """The plain model's forward and backward passes, and ours."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_attention_heads": 8}
    plain, model = (LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **sizes)) for _ in range(2))
    plan = t5.Plan(microbatches=MICROBATCHES, **plan)
    model, ids = (
        t5.parallelize(model, t5.init_mesh(**mesh, device="cpu"), plan),
        torch.ones(MICROBATCHES, 8).long(),
    )

    def theirs():
        plain.zero_grad()
        for row in ids.split(1):
            plain(row, labels=row, use_cache=False).loss.backward()

    def ours():
        model.zero_grad()
        model.forward_backward({"input_ids": ids})

    return theirs, ours


def _block_seconds(mesh, plan, rounds=150):
    """The plain model's and ours: the difference between two depths, in this thread's CPU time."""
    steps = [step for blocks in DEPTHS for step in _tiny_steps(blocks, mesh, plan)]
    times = [[] for _ in steps]
    for _ in range(rounds):
        for step, seconds in zip(steps, times, strict=True):
            began = time.thread_time()
            step()
            seconds.append(time.thread_time() - began)
    medians = [statistics.median(seconds) / MICROBATCHES / (DEPTHS[1] - DEPTHS[0]) for seconds in times]
    return medians[2] - medians[0], medians[3] - medians[1]


def host(cases=tuple(HOST_CASES)):
    """One rank, whose peers are not there. The plain model is eager, and alone."""
    print("| case | plain, ms | ours, ms | ratio |\n| --- | --- | --- | --- |")
    for name in cases:
        mesh, plan = HOST_CASES[name]
        torch.compiler.reset()
        with fake_group(max(mesh.values(), default=1), 0):
            theirs, ours = _block_seconds(mesh, plan)
        print(f"| {name} | {theirs * 1e3:.2f} | {ours * 1e3:.2f} | {ours / theirs:.2f}x |", flush=True)


def setup():
    """The rank makes its real shards, from the initialiser."""
    sizes = {"hidden_size": 16384, "intermediate_size": 53248, "num_hidden_layers": 126, "vocab_size": 128256}
    for rank in (0, 8191, 16383):
        with fake_group(16384, rank):
            began = time.perf_counter()
            with torch.device("meta"):
                model = LlamaForCausalLM(LlamaConfig(num_attention_heads=128, num_key_value_heads=8, **sizes))
            plan = t5.Plan(
                zero=2, schedule="interleaved", chunks=8, microbatches=16, param_dtype=torch.bfloat16
            )
            model = t5.parallelize(model, t5.init_mesh(pp=16, tp=8, device="cpu"), plan)
            own = sum(weight.to_local().numel() for weight in model.parameters())
            print(f"rank {rank:,}: {time.perf_counter() - began:.1f} s, for {own:,} weights", flush=True)


def _drift(mesh, plan):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 64}
    torch.manual_seed(0)
    model = MixtralForCausalLM(
        MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, **sizes)
    )
    model = t5.parallelize(model, t5.init_mesh(**mesh, device="cpu"), t5.Plan(microbatches=2, **plan))
    # Lengths vary, so that a cache by shape would show.
    step = _stepper(
        model, lambda: model.forward_backward({"input_ids": torch.randint(64, (2, torch.randint(8, 24, ())))})
    )
    marks = []
    for count in (100, 900):
        for _ in range(count):
            step()
        gc.collect()
        marks.append(torch.tensor([psutil.Process().memory_info().rss / 2**20, len(gc.get_objects())]))
    dist.all_reduce(grown := marks[1] - marks[0], dist.ReduceOp.MAX)
    show(f"| {mesh | plan} | {grown[0]:+.1f} | {grown[1]:+.0f} |")


def drift():
    dist.init_process_group("gloo")
    show("| layout | resident MiB, from step 100 to 1,000 | Python objects |\n| --- | --- | --- |")
    for mesh, plan in (({}, {"zero": 3}), ({"tp": 2}, {}), ({"cp": 2}, {"ep": 2}), ({"pp": 2}, {})):
        _drift(mesh, plan)


if __name__ == "__main__":
    torch.set_num_threads(1)
    parts = {"alone": alone, "host": host, "setup": setup, "drift": lambda: on_local_ranks(drift, 2, "cpu")}
    parts.get(" ".join(sys.argv[1:]), lambda: sys.exit(__doc__))()
