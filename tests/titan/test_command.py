"""`torch-5d train --trainer torchtitan`, torchtitan's own launcher, and what they refuse."""

# Whole messages, as users see them.
# ruff: noqa: E501

import ipaddress
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, fields
from pathlib import Path

import pytest
from expecttest import assert_expected_inline

from tests.titan.support import alone, assets, in_worker, keys_of, recipe, toml
from torch_5d.config.overrides import flattened
from torch_5d.recipe.keys import Recipe

pytestmark = pytest.mark.slow


def train(path, *options):
    arguments = ["train", str(path), "--trainer", "torchtitan", "--device", "cpu", *map(str, options)]
    return in_worker("command", arguments, path.parent)


def refusal(model, *options, **changes):
    status, out, err = train(recipe(keys_of(model, **changes)), *options)
    assert (status, out) == (2, ""), err
    return err.replace(str(assets()), "ASSETS").strip()


@pytest.mark.long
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
        expected = [want[f"{theirs} {step}"] for step in (1, 2)]
        assert [row[ours] for row in document["training"]] == pytest.approx(expected, rel=1e-4)


@pytest.mark.long
def test_torchtitans_own_launcher(tmp_path):
    hooks = {"experimental__custom_import": "torch_5d.titan", "job__custom_config_module": "torch_5d.titan"}
    path = recipe(keys_of("llama3/debugmodel", chunks=2, **hooks))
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
    loss = alone("llama3/debugmodel")["metrics"]["loss_metrics/global_avg_loss 1"]
    assert f"loss: {loss:8.5f}"[:-2] in done.stdout


def test_local_ranks_listen_on_loopback_alone():
    path = recipe(
        keys_of("llama3/debugmodel", rows=4, checkpoint__enable=True, checkpoint__async_mode="async")
    )
    arguments = ["train", str(path), "--trainer=torchtitan", "--device=cpu", "--nproc=2"]
    status, addresses = in_worker("listening", arguments, path.parent)
    assert status == 0 and len(addresses) > 2 and all(ipaddress.ip_address(x).is_loopback for x in addresses)


def test_every_default_is_torchtitans_or_listed_as_a_difference():
    page = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    table = page.partition("### Differences from torchtitan")[2].partition("###")[0]
    listed = re.findall(r"`([\w.]+)", "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE)))
    ours = flattened({field.name: asdict(field.type()) for field in fields(Recipe)})
    theirs = in_worker("defaults")
    differing = {key for key in ours.keys() & theirs.keys() if ours[key] != theirs[key]}
    unset = {key for key in differing if (ours[key], theirs[key]) == ("", None)}
    assert differing - unset - {"job.description", *listed} == set()


def test_a_run_keeps_its_result_and_resumes_only_when_told_to():
    path = recipe(keys_of("llama3/tiny"))
    assert train(path)[0] == 0
    assert [x.name for x in (path.parent / "checkpoint").iterdir()] == ["step-2"]
    status, _, err = train(path)
    assert status == 2 and "Set checkpoint.enable = true to resume" in err
    assert train(path, "--checkpoint.enable", "false")[0] == 0


def test_a_diverging_run_fails():
    status, out, _ = train(recipe(keys_of("llama3/tiny", optimizer__lr=1e30)), "--json")
    assert status == 1
    assert json.loads(out)["error"].startswith("Step ")


def test_one_file_of_data_with_a_bom(tmp_path):
    lines = (assets() / "data/train.jsonl").read_text()
    (tmp_path / "notes.jsonl").write_text("\ufeff" + lines.replace("\n", "\r\n\r\n"), encoding="utf-8")
    keys = keys_of(
        "llama3/tiny", training__dataset="c4", training__dataset_path=str(tmp_path / "notes.jsonl")
    )
    status, out, err = train(recipe(keys), "--json")
    assert status == 0, err
    want = alone("llama3/tiny")["metrics"]["loss_metrics/global_avg_loss 2"]
    assert json.loads(out)["training"][-1]["loss"] == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("lines", ['{"text": "w1"}\n{"text": \n', '{"body": "w1"}\n', ""], ids=range(3))
def test_bad_data(lines, tmp_path):
    Path(tmp_path, "train.jsonl").write_text(lines)
    status, _, err = train(recipe(keys_of("llama3/tiny", training__dataset_path=str(tmp_path))))
    assert status == 2, err
    assert f"error: training.dataset_path = {tmp_path}" in err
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
        refusal("llama3/tiny", checkpoint__enable=False, checkpoint__initial_load_path=str(assets())),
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
    assert_expected_inline(
        "\n".join(messages),
        """\
error: model.name cannot be 'llama4'. Did you mean 'llama3'?
error: model.flavor cannot be '7B'. Did you mean '70b'?
error: Unknown key 'training.stepz'. Did you mean 'training.steps'?
error: training.steps must be from 1 to 2147483648, not 0.
error: torch_5d.z_loss is a key of our own trainer, and torchtitan's would ignore it. Remove it, or leave out --trainer torchtitan.
error: llama3 tiny has no experts. Remove torch_5d.routing_nodes.
error: model.hf_assets_path = 'ASSETS/none' must be a folder with a tokenizer: Tokenizer path 'ASSETS/none' does not exist
error: There is no ASSETS/none. Set training.dataset_path to a file or folder of JSON Lines.
error: torchtitan loads initial weights only with checkpoint.enable. Set it.
error: A mesh of tp=2 does not match the world of 3. Either start a multiple of 2 ranks, or use tp=1 or tp=3.
error: tensor_parallel_degree=4 does not divide the 2 KV heads. Use tensor_parallel_degree=2.
error: training.seq_len=16 must be a multiple of 2 x cp x tp = 6. Use training.seq_len=12 or training.seq_len=18.
error: dualpipe needs an even number of pipeline ranks, not 3. Use 2 or 4, or the schedule dualpipe-v.
error: There is no schedule 'dualpip'. Did you mean 'dualpipe'?
error: training.local_batch_size=8 must be a multiple of pipeline_parallel_microbatch_size=3. Use training.local_batch_size=6 or training.local_batch_size=9.
error: stage_layers=[3, 2] has 5 blocks, and the model 6.
error: The model is cut into 3 stages, and the schedule has 2 on 2 ranks. Change the schedule, or the key that cuts the stages.
error: expert_parallel_degree=4 must divide the 8 experts and dp x cp x tp / etp = 2. Use expert_parallel_degree=2.
error: max_nodes=1 of nodes=4 reaches 2 experts, but a token takes 3. Use max_nodes=2 or more.
error: The plug-in brings its own dispatch. Remove expert_parallel_comm_backend.""",
    )
