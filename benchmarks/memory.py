"""What tiles and offloading save, and what they cost.

    torchrun --nproc-per-node 2 -m benchmarks.memory tiles
    python -m benchmarks.memory pipeline

`tiles` measures a step on a long row with tiles and without. It needs Linux with glibc.
`pipeline` simulates a recipe's step with the link to the host in it, for each schedule.
"""

import argparse
import contextlib
import ctypes
import gc
import re
import statistics
from collections import defaultdict
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from benchmarks.step.cases import sizes
from benchmarks.step.meters import Heap
from benchmarks.timing import race, show, spread, start
from torch_5d import planner
from torch_5d.core import tile_sizes
from torch_5d.dry_run.recipes import step_of
from torch_5d.dry_run.step import dry_run
from torch_5d.pipeline import offload
from torch_5d.pipeline.schedules import registry
from torch_5d.planner.cost.estimate import Estimator, layout_of
from torch_5d.recipe.reader import read_recipe
from torch_5d.runtime.stash import Stash

USUAL, DOCUMENT = 2048, 512  # tokens in a row of `make bench`'s long model, and in its others' rows
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": sizes(2, 256, 896, 4, 1, 1024),
    "mixtral": sizes(2, 256, 896, 4, 1, 1024, "mixtral", **_EXPERTS),
}
CASES = {"llama, cp": ("llama", {"cp": 2}, {}), "llama, tp": ("llama", {"tp": 2}, {})}
CASES["mixtral, cp and ep"] = "mixtral", {"cp": 2}, {"ep": 2}
_M_MMAP_THRESHOLD = -3


def untiled():
    return mock.patch.object(tile_sizes, "is_tiled", lambda *_: False)


def resident(key):
    return int(re.search(rf"{key}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def built(case):
    name, mesh, plan = CASES[case]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**MODELS[name]))
    return t5.parallelize(model, t5.init_mesh(**mesh), t5.Plan(recompute="full", **plan))


def row(length):
    """Short documents, so that attention's time does not hide what tiles cost."""
    ids = torch.randint(1024, (1, length), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "position_ids": torch.arange(length)[None] % DOCUMENT}


def step(model, batch, tiled):
    with contextlib.nullcontext() if tiled else untiled():
        return model.forward_backward(batch)


def peak(case, length, tiled):
    """MiB that the fuller rank takes from the system, for the model and one step."""
    built(case).forward_backward(row(DOCUMENT))  # Libraries load their code.
    gc.collect()  # Or earlier models would be freed during the step, and make room for it.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    step(built(case), row(length), tiled)
    dist.all_reduce(most := torch.tensor(resident("VmHWM") - before), dist.ReduceOp.MAX)
    return float(most)


def tiles(cases, length, rounds):
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)  # so that what is freed is given back
    peaks = {case: [peak(case, length, tiled) for tiled in (False, True)] for case in cases}
    Heap()  # From here on it is kept, as a GPU's allocator does. Page faults would favour tiles.
    show(
        "| case | MiB without | with tiles | ratio | s without | with tiles | ratio (range) |\n|"
        + " --- |" * 7
    )
    for case, (without, within) in peaks.items():
        model, batch = built(case), row(length)
        steps = {tiled: (model.parameters, partial(step, model, batch, tiled)) for tiled in (False, True)}
        times = race(steps, rounds)
        seconds = " | ".join(f"{statistics.median(each):.2f}" for each in times.values())
        ratios = spread([b / a for a, b in zip(*times.values(), strict=True)])
        show(f"| {case} | {without:.0f} | {within:.0f} | {within / without:.2f}x | {seconds} | {ratios} |")


def stash_sizes(name):
    """What a block's F and its I leave, by a dry run: the bytes on the device, and those that travel."""
    job = step_of(read_recipe(name, {"torch_5d.offload_activations": "true"})[0])
    found, send = defaultdict(list), Stash.send

    def noted(stash):
        whole = sum(storage.data.nbytes for storage in stash._storages.values())
        send(stash)
        kind = "F" if stash._staying else "I"  # Only an F has arguments.
        found[kind].append(offload.StashSize(whole, stash.nbytes))

    with mock.patch.object(Stash, "send", noted):
        dry_run(job.shortened(job.mesh["pp"]), job.world_size // 2)
    return {kind: statistics.mode(each) for kind, each in found.items()}


def pipeline(name):
    (estimate,) = planner.plan(name).layouts
    timed, ranks = Estimator(estimate._work).step(layout_of(estimate)), estimate.pp
    costs, rate = timed.costs(), estimate._work.hardware.host_gb_per_s * 1e9
    stashes = stash_sizes(name)
    for kind, (whole, travelling) in stashes.items():
        print(f"A block's {kind} leaves {whole / 2**20:.0f} MiB, of which {travelling / 2**20:.0f} travel.")
    print("| schedule | GiB without | offloaded | ratio | on the host | s without | offloaded | ratio |")
    print("|" + " --- |" * 8)
    for schedule in dict.fromkeys([estimate.schedule, "1f1b", "auto"]):
        steps = []
        for link in (None, rate):
            memory = link and offload.schedule_memory(schedule, ranks, None)
            table = registry.build(schedule, ranks, estimate.microbatches, 1, costs=costs, memory=memory)
            steps.append(offload.simulate(table, costs, estimate.stage_layers, stashes, link))
        (before, after), host = (max(x.device) / 2**30 for x in steps), max(steps[1].host) / 2**30
        cells = f"{before:.1f} | {after:.1f} | {after / before:.2f}x | {host:.1f}"
        times = f"{steps[0].time:.2f} | {steps[1].time:.2f} | {steps[1].time / steps[0].time:.3f}x"
        print(f"| `{schedule}` | {cells} | {times} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["tiles", "pipeline"])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES), help="for tiles")
    parser.add_argument("--length", type=int, default=10 * USUAL, help="for tiles")
    parser.add_argument("--rounds", type=int, default=9, help="for tiles")
    parser.add_argument("--recipe", default="llama3-70b", help="for pipeline")
    args = parser.parse_args()
    if args.what == "pipeline":
        pipeline(args.recipe)
    else:
        start()
        tiles(args.cases, args.length, args.rounds)
        dist.destroy_process_group()
