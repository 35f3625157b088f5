"""Offloading in the search, and the longest row."""

import dataclasses
import json

import pytest

from tests.planner.support import LLAMA_8B, PLAIN, command, saved
from torch_5d import PlanError, planner
from torch_5d.recipe.reader import read_recipe

H100 = planner.Hardware.load("h100")
NO_HOST = dataclasses.replace(H100, host_gib=0)


def test_the_search_offloads_only_what_does_not_fit():
    def best(gpus, seq_len, **pins):
        report = planner.plan(LLAMA_8B, gpus=gpus, seq_len=seq_len, global_batch=1, top=1, **pins)
        return [(x.offload_activations, x.offload_weights) for x in report.layouts]

    assert best(8, 8192) == [(False, False)]
    assert best(8, 2**22) == [(True, False)]
    assert best(1, 2**19) == [(True, True)]
    assert best(1, 2048) == [(False, True)]
    assert best(8, 2**22, offload_activations=False) == best(1, 2048, gpu=NO_HOST) == []


def test_offloading_wins_over_recomputation_only_while_the_link_keeps_up():
    def best(rate):
        gpu, pins = dataclasses.replace(H100, host_gb_per_s=rate), {"pp": 1, "cp": 1, "tp": 1}
        return planner.plan(LLAMA_8B, gpu=gpu, gpus=8, seq_len=2**16, global_batch=8, **pins).layouts[0]

    fast, slow = best(55), best(0.5)
    assert (fast.offload_activations, slow.offload_activations, slow.recompute) == (True, False, "full")
    assert fast.step_seconds < 0.9 * slow.step_seconds


def test_a_full_host_is_named():
    gpu = dataclasses.replace(H100, host_gib=512)
    report = planner.plan("llama3-8b-4m", gpu=gpu)
    assert not report.layouts[0].fits
    assert report.layouts[0].memory_gib < gpu.usable_gib
    assert "over on the host" in report.explanation[0]


def test_a_written_recipe_keeps_the_offloading(tmp_path):
    report = planner.plan(LLAMA_8B, gpus=1, seq_len=2**19, global_batch=1)
    report.write_recipe(tmp_path / "r.toml")
    keys = read_recipe(str(tmp_path / "r.toml"), {})[0].torch_5d
    assert keys.offload_activations and keys.offload_weights
    assert planner.plan(tmp_path / "r.toml").layouts[0].memory == report.layouts[0].memory


@pytest.mark.parametrize(("gpus", "least"), [(1, 2**19), (8, 2**22)])
def test_the_longest_row_fits_and_a_longer_one_does_not(capsys, tmp_path, gpus, least):
    status, out, _ = command(capsys, saved(tmp_path, LLAMA_8B), "--gpus", gpus, "--max-seq-len", "--json")
    document = json.loads(out)
    assert (status, document["layouts"][0]["fits"]) == (0, True)
    assert least <= document["max_seq_len"] == document["seq_len"]
    assert not planner.plan(
        LLAMA_8B, gpus=gpus, seq_len=document["seq_len"] * 33 // 32, global_batch=1
    ).layouts


def test_no_row_fits_or_the_model_has_no_more_positions():
    assert planner.plan(LLAMA_8B, gpu=NO_HOST, gpus=1, max_seq_len=True).max_seq_len is None
    assert planner.plan({"model_type": "gpt2"}, gpus=1, dp=1, max_seq_len=True, **PLAIN).max_seq_len == 1024
    with pytest.raises(PlanError, match="Leave --seq-len out"):
        planner.plan(LLAMA_8B, gpus=1, seq_len=8, max_seq_len=True)


def test_auto_has_the_room_that_a_run_gives_it_when_it_offloads():
    def on_the_host(**keys):
        keys |= {"parallelism.pipeline_parallel_schedule": "auto", "torch_5d.offload_activations": "true"}
        return planner.plan("llama3-70b", overrides=keys).layouts[0].host_gib

    assert on_the_host() == on_the_host(**{"torch_5d.schedule_memory": "10"})
    assert on_the_host() > on_the_host(**{"torch_5d.schedule_memory": "8"})
