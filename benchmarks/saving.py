"""Times how long a save in the background stalls training, on two ranks under ZeRO-3.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 -m benchmarks.saving

Contenders take turns within each round, and each write ends before the next begins. All save the same
DTensors: the weights and AdamW's moments. A ratio is the median over rounds of our stall over the other's.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_5d as t5
from benchmarks.timing import show, spread, start

SIZES = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}


def contenders(model, optimizer, path):
    """Each starts its work, and returns a future of the rest, if there is any."""
    state = {}
    for name, weight in model.named_parameters():
        state |= {name: weight.detach()} | {f"{name}.{key}": x for key, x in optimizer.state[weight].items()}
    shards = [x.to_local() if hasattr(x, "to_local") else x for x in state.values()]
    buffers, clones = [x.clone() for x in shards], []
    group = dist.new_group(backend="gloo")
    # Pinned memory and staging in a thread need an accelerator.
    options = StagingOptions(
        use_pinned_memory=False, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=False
    )
    stager = DefaultStager(options)
    show(f"{sum(x.nbytes for x in shards) / 1e6:.0f} MB a rank")

    def copy():
        for buffer, x in zip(buffers, shards, strict=True):
            buffer.copy_(x)

    def clone():
        clones[:] = [x.clone() for x in shards]

    return {
        "ours": lambda: t5.save(path, model, optimizer, wait=False),
        "`copy_` into kept buffers": copy,
        "`clone`": clone,
        "`async_save`": lambda: dcp.async_save(state, checkpoint_id=path, process_group=group),
        "`async_save`, keeping its stager": lambda: dcp.async_save(
            state, checkpoint_id=path, process_group=group, async_stager=stager
        ),
    }


def timed(begin, path):
    """The slower rank's seconds until training can go on, and until all is written."""
    dist.barrier()
    began = time.perf_counter()
    future = begin()
    stall = time.perf_counter() - began
    if future is not None:
        future.result()
    seconds = torch.tensor([stall, time.perf_counter() - began])
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        shutil.rmtree(path, ignore_errors=True)
    return seconds.tolist()


def compare(folder, vocabulary, rounds):
    with torch.device("meta"):
        config = LlamaConfig(vocab_size=vocabulary, intermediate_size=1536, **SIZES)
        model = AutoModelForCausalLM.from_config(config)
    model = t5.parallelize(model, t5.init_mesh(device="cpu"))
    optimizer = torch.optim.AdamW(model.parameters())
    model.forward_backward({"input_ids": torch.arange(8)[None]})
    optimizer.step()
    starts = contenders(model, optimizer, path := folder / "checkpoint")
    first = {name: timed(begin, path)[0] for name, begin in starts.items()}
    times = {name: [] for name in starts}
    for turn in range(rounds):
        for name in list(starts)[:: (-1) ** turn]:
            times[name].append(timed(starts[name], path))
    show(
        "| | first stall, ms | later stalls, ms | ours over it (range) | until written, s |\n|" + " --- |" * 5
    )
    for name, pairs in times.items():
        stall, total = (statistics.median(column) for column in zip(*pairs, strict=True))
        ratios = [ours[0] / theirs[0] for ours, theirs in zip(times["ours"], pairs, strict=True)]
        ratio = "" if name == "ours" else spread(ratios)
        written = f"{total:.2f}" if name == "ours" or "save" in name else ""
        show(f"| {name} | {first[name] * 1e3:.0f} | {stall * 1e3:.0f} | {ratio} | {written} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", help="where to write (default: the system's temporary folder)")
    args = parser.parse_args()
    start()
    with tempfile.TemporaryDirectory(dir=args.folder) as own:
        dist.broadcast_object_list(names := [own])
        compare(Path(names[0]), args.vocabulary, args.rounds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
