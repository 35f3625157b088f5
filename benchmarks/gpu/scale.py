"""One rank of a large job, on a fake process group. No message leaves it, so its time has no waits."""

import statistics
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from benchmarks.attention import fake_group
from benchmarks.gpu import timing
from benchmarks.gpu.models import document_positions
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens

SHARE = 0.9  # the aim


def _attention_seconds(function, tokens, options):
    """Forward and backward, with Llama 3 8B's heads."""
    shapes = [(1, tokens, heads // 8 if options.small else heads, 128) for heads in (32, 8, 8, 32)]
    *inputs, grad = (torch.randn(x, device=options.device).bfloat16().transpose(1, 2) for x in shapes)
    inputs = [x.requires_grad_() for x in inputs]

    def both_passes():
        torch.autograd.grad(function(*inputs), inputs, grad)

    return statistics.median([timing.seconds(both_passes, options.device) for _ in range(6)][1:])


def ring(options, packed):
    """One fused call on all tokens, over the sum of the ring's ranks."""
    (ranks, length), documents = (2, 64) if options.small else (8, 65536), None
    one_call = partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    if packed:
        documents = (document_positions(1, length, length / 4, torch.Generator().manual_seed(0)) == 0).cumsum(
            1
        )
        one_call = partial(attend, tokens=Tokens(None, length, documents=documents))
    whole, each = _attention_seconds(one_call, length, options), []
    for rank in range(ranks):
        with fake_group(ranks, rank) as group:
            own = partial(attend, tokens=Tokens(group, length, documents=documents))
            each.append(_attention_seconds(own, length // ranks, options))
    found = {"share_of_one_call": whole / sum(each), "busiest_over_mean": max(each) / statistics.mean(each)}
    if timing.has_aims(options) and not found["share_of_one_call"] >= SHARE:
        raise AssertionError(f"{found} misses a share of {SHARE}.")
    return found


def large_layout(options):
    """The first of 512 ranks of Llama 3 70B."""
    config = timing.llama("70b", options)
    ids = torch.randint(config["vocab_size"], (8, 32 if options.small else 8192))
    layout = timing.planned(config, options, 512, *ids.shape, dp=16, tp=8, pp=4, zero=1)
    with fake_group(512, 0):
        make = partial(timing.ours, config, options, layout.mesh, layout.plan)
        found = timing.measured(make, [{"input_ids": ids}] * 3, options)
    del found["loss"]  # of what no rank has sent
    return {"ours": found, "planner": {"seconds": layout.step_seconds, "memory_gib": layout.memory_gib}}


def checks(options):
    dist.destroy_process_group()
    return {
        "ring, one document": partial(ring, options, False),
        "ring, packed": partial(ring, options, True),
        "one rank of Llama 70B": partial(large_layout, options),
    }
