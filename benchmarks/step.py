"""Times forward and backward on two ranks, ours against the same layout composed by hand.

    make bench
    make bench ARGS="--cases zero3 tp --vocabularies 49152 --rounds 9"

Contenders take turns within each round. A ratio is the median over rounds of the peer's time over ours,
against the fastest of the peer's settings. The optimizer's step is the same for all, and is left out.
"""

import argparse
import copy
import gc
import statistics
from functools import partial

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, LlamaConfig, MixtralConfig
from transformers.utils import logging

import torch_5d as t5
from benchmarks import peers
from benchmarks.timing import against, race, show, start

ROWS, LENGTH = 4, 512
SIZES = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8, "num_key_value_heads": 4}


def build(case, vocabulary):
    if case == "ep":  # As many weights as the Llama, in 8 experts.
        config = MixtralConfig(vocab_size=vocabulary, intermediate_size=192, num_local_experts=8, **SIZES)
    else:
        config = LlamaConfig(vocab_size=vocabulary, intermediate_size=1536, **SIZES)
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config)


def ours(model, ids, mesh, **plan):
    model = t5.parallelize(model, t5.init_mesh(**mesh, device="cpu"), t5.Plan(**plan))
    batch = {"input_ids": ids.chunk(model.data_size)[model.data_rank]}
    return model.parameters, lambda: model.forward_backward(batch) / dist.get_world_size()


def contenders(case, vocabulary):
    """Ours, and the peer in each of its settings."""
    # What a user would find by trying: with the large vocabulary the head costs as much as 8 blocks.
    layers = (8, 0) if vocabulary > 20000 else (4, 4)
    return {
        "zero0": (partial(ours, mesh={}, zero=0), {"DDP": peers.ddp}),
        "zero3": (partial(ours, mesh={}, zero=3), {"FSDP2": peers.fsdp}),
        "tp": (
            partial(ours, mesh={"tp": 2}),
            {"TP with SP": peers.tensor, "TP": partial(peers.tensor, sequence_parallel=False)},
        ),
        "cp": (partial(ours, mesh={"cp": 2}), {"all-gather, FSDP2": peers.all_gather_context}),
        "ep": (partial(ours, mesh={}, ep=2), {"transformers": peers.transformers_experts}),
        "pp": (
            partial(ours, mesh={"pp": 2}, microbatches=ROWS),
            {"1F1B {}+{}".format(*layers): partial(peers.pipeline, layers=layers)},
        ),
        "zb-v": (
            partial(ours, mesh={"pp": 2}, microbatches=ROWS, schedule="zb-v"),
            {"ZB-V 2+2+2+2": partial(peers.pipeline, layers=(2, 2, 2, 2))},
        ),
    }[case]


def compare(case, vocabulary, rounds):
    model = build(case, vocabulary)
    ids = torch.randint(vocabulary, (ROWS, LENGTH))
    mine, theirs = contenders(case, vocabulary)
    steps = {name: make(copy.deepcopy(model), ids) for name, make in {"ours": mine, **theirs}.items()}
    times = race(steps, rounds)
    best = min(theirs, key=lambda name: statistics.median(times[name]))
    return f"| {case} | {vocabulary:,} | {best} | {against(times, best)} |"


def main():
    cases = ["zero0", "zero3", "tp", "cp", "ep", "pp", "zb-v"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--vocabularies", nargs="+", type=int, default=[2048, 49152])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    logging.disable_progress_bar()
    start()
    show("| case | vocabulary | peer | peer, s | ours, s | speed-up (range) |\n|" + " --- |" * 6)
    for vocabulary in args.vocabularies:
        for case in args.cases:
            show(compare(case, vocabulary, args.rounds))
            gc.collect()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
