"""The papers' closed forms, and the planner's own model where it should agree with them."""

import pytest

from tests.planner import papers
from tests.planner.support import PLAIN, llama
from torch_5d import planner
from torch_5d.planner.cost import formulas

PSI, RANKS = 7.5e9, 64


def test_zero_memory():
    assert [round(papers.zero_memory(PSI, RANKS, stage) / 1e9, 1) for stage in range(4)] == [
        120,
        31.4,
        16.6,
        1.9,
    ]
    assert round(papers.zero_memory(PSI, RANKS, 1, gradient_bytes=4) / 1e9) == 46


def test_volumes():
    assert (formulas.all_reduce(800, 8), formulas.all_gather(800, 8)) == (1400, 700)
    assert [papers.zero_traffic(1, stage, microbatches=4) for stage in range(4)] == [2, 2, 5, 12]
    assert papers.tensor_traffic(1, 2, 4, t=2) == 32
    assert papers.tensor_traffic(1, 2, 4, t=2, gathers_again=True) == 40


def test_gpt_activations():
    sizes, sbh = {"s": 2048, "b": 1, "h": 12288, "a": 96}, 2048 * 12288  # GPT-3, whose 5as/h is 80
    assert papers.gpt_activations(**sizes) == 114 * sbh
    assert papers.gpt_activations(**sizes, t=8) == 23 * sbh
    assert papers.gpt_activations(**sizes, t=8, sequence_parallel=True, selective=True) == 34 / 8 * sbh


# So deep, and with so few tokens, that only the blocks' weights count.
DEEP = llama(512, 1024, 8, 8, 3400, 64)


def layout(config=DEEP, length=8, rows=4, **pins):
    pins = PLAIN | {"dp": 1} | pins
    gpus = pins["pp"] * pins["dp"] * pins["cp"] * pins["tp"]
    report = planner.plan(config, gpus=gpus, seq_len=length, global_batch=rows * pins["dp"], **pins)
    return report.layouts[0], report.as_dict()["parameters"]


@pytest.mark.parametrize("stage", range(4))
def test_our_zero_is_the_papers_with_gradients_in_fp32(stage):
    ours, psi = layout(dp=RANKS, zero=stage, recompute="full")
    # Under ZeRO-3 ours keeps no shard in 16 bits, and a few blocks are whole.
    paper = papers.zero_memory(psi, RANKS, stage, gradient_bytes=4) - 2 * psi / RANKS * (stage == 3)
    assert ours.memory_gib * 2**30 == pytest.approx(paper, abs=0.03 * psi)
    gathers, scatters = papers.zero_passes(stage, ours.microbatches)
    sent = formulas.all_gather(psi * (gathers * (2 if stage else 4) + scatters * 4), RANKS)
    assert ours.traffic["dp"] == pytest.approx(sent, rel=1e-3)


def test_our_traffic_is_the_papers():
    passes = 512 * 4  # of a microbatch through a block
    tensor = 2 * passes * papers.tensor_traffic(1, 4096, 1024, 4)
    assert layout(length=4096, tp=4)[0].traffic["tp"] == pytest.approx(tensor, rel=0.01)
    assert layout(length=4096, pp=4)[0].traffic["pp"] == 2 * 4 * 2 * papers.pipeline_traffic(1, 4096, 1024)
    # A causal mask spares even the busiest rank a sixth of it.
    ring = passes * papers.ring_traffic(2 * 1024 * 2 * 1024, 4)
    assert layout(length=4096, cp=4)[0].traffic["cp"] == ring * 5 / 6


def test_our_gpt_layer_keeps_what_the_papers_does():
    def activations(layers):
        config = {"model_type": "gpt2", "n_layer": layers, "n_embd": 12288, "n_head": 96, "attn_pdrop": 0}
        config |= {"activation_function": "gelu", "n_positions": 2048}
        return layout(config, length=2048, zero=0)[0].memory["activations"] * 2**30

    paper = papers.gpt_activations(2048, 1, 12288, 96, selective=True)
    assert activations(9) - activations(8) == pytest.approx(paper, rel=0.002)
