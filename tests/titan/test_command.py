"""`torch-5d train --trainer torchtitan`, torchtitan's own launcher, and what they refuse."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from tests.titan.support import alone, assets, in_worker, keys_of, recipe, toml

pytestmark = pytest.mark.slow


def train(path, *options):
    arguments = ["train", str(path), "--trainer", "torchtitan", "--device", "cpu", *map(str, options)]
    return in_worker("command", arguments, path.parent)


def refusal(model, *options, **changes):
    status, out, err = train(recipe(keys_of(model, **changes)), *options)
    assert (status, out) == (2, ""), err
    return err.replace(str(assets()), "ASSETS").strip()


def test_a_recipe_as_people_save_it_from_a_seed_checkpoint():
    seeding = recipe(keys_of("deepseek_v3/tiny", checkpoint__enable=True))
    assert train(seeding, "--checkpoint.create_seed_checkpoint")[0] == 0
    loading = {
        "checkpoint__enable": True,
        "checkpoint__initial_load_path": str(seeding.parent / "checkpoint/step-0"),
    }
    keys = keys_of("DeepSeek_V3/Tiny", pp=2, schedule="DualPipe", gpu="h100", debug__seed=1, **loading)
    path = recipe(keys)
    path.write_bytes(b"\xef\xbb\xbf" + toml(keys).replace("\n", "\r\n\r\n").encode())
    status, out, err = train(
        path, "--nproc", 2, "--json", "--parallelism.pipeline_parallel_microbatch_size", 2
    )
    assert status == 0, err
    assert "warning: torch_5d.gpu has no effect under torchtitan's trainer." in err
    document, want = json.loads(out), alone("deepseek_v3/tiny")["metrics"]
    assert document["mesh"] == {"pp": 2, "dp_replicate": 1, "dp": 1, "cp": 1, "tp": 1}
    for ours, theirs in (("loss", "loss_metrics/global_avg_loss"), ("grad_norm", "grad_norm")):
        expected = [want[f"{theirs} {step}"] for step in (1, 2, 3)]
        assert [row[ours] for row in document["training"]] == pytest.approx(expected, rel=1e-4)


def test_torchtitans_own_launcher(tmp_path):
    hooks = {"experimental__custom_import": "torch_5d.titan", "job__custom_config_module": "torch_5d.titan"}
    path = recipe(keys_of("llama3/debugmodel", training__steps=2, chunks=2, **hooks))
    alone_here = {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "0",
    }
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "torch_5d.titan", "--job.config_file", path],
        env=os.environ | alone_here | offline,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    loss = alone("llama3/debugmodel", training__steps=2)["metrics"]["loss_metrics/global_avg_loss 1"]
    assert f"loss: {loss:8.5f}"[:-2] in done.stdout


def test_a_diverging_run_fails():
    status, out, _ = train(recipe(keys_of("llama3/tiny", optimizer__lr=1e30)), "--json")
    assert status == 1
    assert json.loads(out)["error"].startswith("Step ")


def test_a_bad_line_of_data(tmp_path):
    Path(tmp_path, "train.jsonl").write_text('{"text": "w1"}\n{"text": \n')
    status, _, err = train(recipe(keys_of("llama3/tiny", training__dataset_path=str(tmp_path))))
    assert status == 2, err
    assert f"error: torchtitan cannot read the data set {tmp_path}" in err
    assert "Traceback" not in err


def test_refusals():
    messages = [
        refusal("llama4/debugmodel"),
        refusal("llama3/7B"),
        refusal("llama3/tiny", "--training.stepz", 1),
        refusal("llama3/tiny", "--training.steps", 0),
        refusal("llama3/tiny", z_loss=0.1),
        refusal("llama3/tiny", routing_nodes=2),
        refusal("llama3/tiny", model__hf_assets_path=str(assets() / "none")),
        refusal("llama3/tiny", training__dataset_path=str(assets() / "none")),
        refusal("llama3/tiny", checkpoint__initial_load_path=str(assets())),
        refusal("llama3/tiny", "--nproc", 3, tp=2),
        refusal("llama3/tiny", "--nproc", 4, tp=4),
        refusal("llama3/tiny", "--nproc", 3, cp=3),
        refusal("llama3/tiny", "--nproc", 3, pp=3, schedule="dualpipe"),
        refusal("llama3/tiny", "--nproc", 2, pp=2, schedule="dualpip"),
        refusal("llama3/tiny", "--nproc", 2, pp=2, microbatch=3),
        refusal("llama3/tiny", "--nproc", 2, pp=2, stage_layers=[3, 2]),
        refusal("llama3/tiny", "--nproc", 2, pp=2, stage_layers=[2, 2, 2]),
        refusal("deepseek_v3/tiny", "--nproc", 2, ep=4, rows=4),
        refusal("deepseek_v3/tiny", routing_nodes=4, routing_max_nodes=1),
        refusal("deepseek_v3/tiny", parallelism__expert_parallel_comm_backend="deepep"),
    ]
    assert_expected_inline("\n".join(messages), """""")
