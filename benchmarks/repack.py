"""What repacking costs: the host's time to plan a million tokens, and a step on a batch with nothing to gain.

python -m benchmarks.repack
"""

import argparse
import time
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import torch_5d as t5
from benchmarks import real_batches
from benchmarks.timing import spread
from torch_5d.model import program_of
from torch_5d.runtime.batch import GivenBatch, read
from torch_5d.runtime.call import Request, Runner
from torch_5d.runtime.repack.limits import Freedom
from torch_5d.runtime.repack.repacker import Repacker

VOCABULARY = 32_000


def dense(rows, length, vocabulary, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"input_ids": torch.randint(vocabulary, (rows, length), generator=generator)}


def prompted_chats(rows, length, vocabulary):
    """All start with one system prompt."""
    batch = real_batches.chat(rows, length, vocabulary)
    batch["input_ids"][:, :64] = torch.arange(1, 65)
    return batch


def nearly_full(rows, length, median, vocabulary):
    """Packed rows that end in a little padding, so that all their documents move and there is little room."""
    mask = (torch.arange(length) < length - 8).long().expand(rows, -1)
    batch = real_batches.documents(rows, length, median, vocabulary)
    return batch | {"attention_mask": mask, "labels": batch["labels"].masked_fill(mask == 0, -100)}


MILLION = {
    "Dense, 128 x 8,192": partial(dense, 128, 8192),
    "Chat, 60% padding, 512 x 2,048": partial(real_batches.chat, 512, 2048),
    "The same with a system prompt": partial(prompted_chats, 512, 2048),
    "Preference pairs, 1,024 x 1,024": partial(real_batches.answers, 512, 2, 1024),
    "8 answers to a prompt, 512 x 2,048": partial(real_batches.answers, 64, 8, 2048),
    "Packed, median 2,000, 8 x 131,072": partial(nearly_full, 8, 131072, 2000),
    "Packed, median 100, 128 x 8,192": partial(nearly_full, 128, 8192, 100),
}


def llama(layers, width, vocabulary, **plan):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": 8 * width // 3}
    config = AutoConfig.for_model("llama", vocab_size=vocabulary, num_attention_heads=width // 64, **sizes)
    return t5.parallelize(
        AutoModelForCausalLM.from_config(config), t5.init_mesh(device="cpu"), t5.Plan(**plan)
    )


def milliseconds(run):
    began = time.process_time()
    run()
    return 1e3 * (time.process_time() - began)


def planning(rounds):
    """From the checked batch to its microbatches. Checking it costs the same with or without repacking."""
    program = program_of(llama(32, 64, VOCABULARY))
    repacker = Repacker(program)
    print("| batch of 2^20 places | tokens computed | 1 microbatch | 8 | 128 |")
    print("| --- " * 5 + "|")
    for title, make in MILLION.items():
        given, cells = GivenBatch([read(make(VOCABULARY), program.inputs)]), []
        for count in (1, 8, 128):
            plan = partial(repacker.cut, given, count, Freedom.SHARE)
            cells += [f"{sum(piece.rows.ids.numel() for piece in plan()):,}"] if count == 1 else []
            cells.append(spread([milliseconds(plan) for _ in range(rounds)], " ms", 0))
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def dense_step(rounds):
    """Both compute the same kernels, so they differ only before the first, which is also timed alone."""
    models = {repack: llama(4, 384, 512, repack=repack) for repack in (True, False)}
    batch, times = dense(8, 256, 512), {True: [], False: []}
    for turn in range(rounds + 1):
        for repack in list(models)[:: (-1) ** turn]:
            times[repack].append(milliseconds(partial(models[repack].forward_backward, batch)))
    ratios = [a / b for a, b in zip(times[True][1:], times[False][1:], strict=True)]
    plan = partial(Runner(program_of(models[True])).prepare, models[True], Request(batch))
    shares = [100 * milliseconds(plan) / step for step in times[False][1:]]
    print(f"\nA dense step of 8 x 256 tokens takes {spread(ratios, digits=3)} of its time with repack=False.")
    print(f"Reading, planning and agreeing on its batch take {spread(shares, '%')} of that step.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    torch.set_num_threads(1)
    planning(rounds := parser.parse_args().rounds)
    dense_step(rounds)
