"""Against what others measured and found."""

import statistics

import pytest

from tests.planner.published import RUNS
from tests.planner.support import LLAMA_70B, LLAMA_405B, PLAIN
from torch_5d import planner

GPT_162B = {"model_type": "gpt2", "n_layer": 32, "n_embd": 20480, "n_head": 128, "vocab_size": 51200}


@pytest.mark.slow
def test_step_times():
    """The presets were fitted to these runs. benchmarks/planner_fit.py has the error on runs left out."""
    errors = [
        abs(planner.plan(run.config, **run.job).layouts[0].step_seconds / run.seconds - 1) for run in RUNS
    ]
    assert statistics.median(errors) <= 0.06
    assert sum(error <= 0.15 for error in errors) >= 0.9 * len(errors)


@pytest.mark.parametrize("batch", [32, 128])
def test_tp_8_and_pp_8_is_best_for_the_162b_gpt(batch):
    pins = {"dp": 1, "cp": 1, "schedule": "1f1b", "micro_batch": 1, "recompute": "full"}
    layouts = planner.plan(GPT_162B, gpus=64, gpu="a100", seq_len=2048, global_batch=batch, **pins).layouts
    assert {(x.pp, x.tp) for x in layouts} == {(2, 32), (4, 16), (8, 8), (16, 4), (32, 2)}
    assert (layouts[0].pp, layouts[0].tp) == (8, 8)


def test_crossing_nodes_costs_tp_far_more_than_pp():
    def crossing(**pins):
        """What it adds to a step that the same 16 GPUs are two nodes and not one."""
        two = planner.Hardware.load("a100")
        one = planner.Hardware(**vars(two) | {"gpus_per_node": 16})
        job = {"gpus": 16, "seq_len": 4096, "global_batch": 64, "dp": 1, **PLAIN, **pins}
        near, far = (planner.plan(LLAMA_70B, gpu=gpu, **job).layouts[0] for gpu in (one, two))
        return far.step_seconds / near.step_seconds - 1, far.warnings

    (by_tp, warned), (by_pp, quiet) = crossing(tp=16), crossing(tp=8, pp=2)
    assert by_tp > 0.1 > 0.01 > by_pp > 0
    assert "tp=16 crosses 2 nodes of 8 GPUs" in warned[0]
    assert not quiet


@pytest.mark.slow
def test_llama_3s_layout_is_near_our_best():
    job = {"gpus": 16384, "gpu": "h100", "seq_len": 8192, "global_batch": 2048, "top": 1}
    job["offload_activations"] = False  # Its makers offloaded nothing.
    (best,), (published,) = (
        planner.plan(LLAMA_405B, **job, **pins).layouts for pins in ({}, {"tp": 8, "pp": 16, "dp": 128})
    )
    assert best.step_seconds <= published.step_seconds <= 1.1 * best.step_seconds
