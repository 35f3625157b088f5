"""Repacking never raises the peak, even where a microbatch is as full as those given."""

import pytest
import torch

from benchmarks import real_batches
from tests.tiny import tiny
from torch_5d.dry_run.meter import measure

VOCABULARY = 512


def nearly_dense():
    ids = torch.randint(VOCABULARY, (4, 256), generator=torch.Generator().manual_seed(0))
    unneeded = torch.arange(256) >= torch.tensor([256, 250, 240, 230])[:, None]
    return {"input_ids": ids, "labels": ids.masked_fill(unneeded, -100)}


BATCHES = {
    "nearly dense": nearly_dense,
    "packed": lambda: real_batches.documents(4, 256, 40, VOCABULARY),
    "chat": lambda: real_batches.chat(8, 128, VOCABULARY),
    "short prompts": lambda: real_batches.answers(2, 2, 256, VOCABULARY, shared=0.1),
    "a tree that fills a microbatch": lambda: real_batches.answers(1, 10, 256, VOCABULARY),
    "equal rows": lambda: {"input_ids": torch.arange(256).expand(8, -1)},
}


@pytest.mark.slow
@pytest.mark.parametrize(("recompute", "microbatches"), [("none", 1), ("none", 5), ("full", 2), ("full", 5)])
def test_the_peak_is_no_higher(alone, recompute, microbatches):
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    plan, peaks = {"recompute": recompute, "microbatches": microbatches}, {name: [] for name in BATCHES}
    for repack in (True, False):
        model = alone(tiny("llama", **sizes), repack=repack, **plan)
        for name, make in BATCHES.items():
            batch = make()
            with measure(model) as measured:
                model.forward_backward(batch)
            model.zero_grad()
            peaks[name].append(measured.memory)
    assert {name: ours / given for name, (ours, given) in peaks.items() if ours > given} == {}
