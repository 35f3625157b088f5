"""The busiest rank's work on packed documents, and what evening it out costs in traffic.

    python -m benchmarks.busiest [--steps N]

Counted, with no ranks: Llama 3 8B in bf16, with one row of log-normal documents for each of 8 data ranks.
"""

import argparse
from statistics import mean
from types import SimpleNamespace

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.real_batches import document_lengths
from torch_5d.context.lending import units_of
from torch_5d.context.loans import Load, plan_loans
from torch_5d.context.tokens import Tokens
from torch_5d.kernels.attention.masks import Band
from torch_5d.models.costs import token_costs
from torch_5d.models.parts import ModelParts
from torch_5d.runtime.lending import TRANSFER_PAIRS

DATA_RANKS = 8
CASES = ((2**17, 2000, 8), (2**15, 1000, 4))  # a row's tokens, the median document's, and cp
CONFIG = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
WAYS = {
    "as given": (False, False),
    "a zig-zag for long documents": (True, False),
    "and lent heads": (True, True),
}

# Bytes a token, in one layer.
_QUERIES, _KEYS, _LSE = 2 * CONFIG.hidden_size, 2 * 2 * 8 * CONFIG.head_dim, 4 * CONFIG.num_attention_heads
_LENDER_SENDS = (_QUERIES + _KEYS) + (3 * _QUERIES + _KEYS + _LSE)
_HELPER_SENDS = (_QUERIES + _LSE) + (_QUERIES + _KEYS)


def _row(lengths, cp, costs, balanced):
    """[cp] each: a layer's pairs, and the bytes that the ring sends."""
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
    group = SimpleNamespace(size=lambda: cp, rank=lambda: 0)
    tokens = Tokens(group, sum(lengths), documents=documents, costs=costs, balanced=balanced)
    pairs = torch.tensor(tokens.layout.work) / len(costs.windows) - tokens.local_length * costs.token
    keys = torch.tensor(tokens.borrowed(Band.of(tokens.length, True, None)), dtype=torch.float64)
    return pairs.double(), (2 * keys.sum(0) + keys.sum(1)) * _KEYS


def step(rows, cp, costs, balanced, lends):
    """[data ranks, cp] each: a layer's work, and the bytes sent in the ring and between data ranks."""
    pairs, ring = map(torch.stack, zip(*(_row(row, cp, costs, balanced) for row in rows), strict=True))
    length, units, between = sum(rows[0]), units_of(*costs.heads), torch.zeros_like(ring)
    loads = [Load(length * costs.token, int(x.sum()), length * TRANSFER_PAIRS["cuda"]) for x in pairs]
    held = torch.eye(len(rows), dtype=torch.float64)  # Each rank's share of each rank's heads.
    for lender, helper, lent in plan_loans(loads, units) if lends else ():
        share = len(lent) / units
        held[lender, lender] -= share
        held[helper, lender] += share
        between[lender] += share * length / cp * _LENDER_SENDS
        between[helper] += share * length / cp * _HELPER_SENDS
    return held @ pairs + length // cp * costs.token, held @ ring, between


def llama_costs():
    with torch.device("meta"):
        return token_costs(ModelParts(LlamaForCausalLM(CONFIG)), CONFIG, 0)


def count(length, median, cp, steps):
    """For each way, and each step: the busiest rank's work over the mean, and the traffic in MiB."""
    costs, stream = llama_costs(), document_lengths(DATA_RANKS * steps, length, median)
    found = {way: [] for way in WAYS}
    for start in range(0, len(stream), DATA_RANKS):
        for way, switches in WAYS.items():
            work, ring, between = step(stream[start : start + DATA_RANKS], cp, costs, *switches)
            sent = ring.mean(), between.mean(), (ring + between).max()
            found[way].append([float(work.max() / work.mean()), *(float(x) / 2**20 for x in sent)])
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    print("| tokens, median, `cp` | layout | busiest rank (range) | ring | between data ranks | most |")
    print("| --- " * 6 + "|")
    for case in CASES:
        for way, found in count(*case, steps).items():
            busiest, *sent = zip(*found, strict=True)
            cells = [", ".join(f"{n:,}" for n in case), way]
            cells += [f"{mean(busiest):.2f} ({min(busiest):.2f} to {max(busiest):.2f})"]
            print(f"| {' | '.join([*cells, *(f'{mean(x):,.0f}' for x in sent)])} |")


if __name__ == "__main__":
    main()
