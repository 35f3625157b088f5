# ruff: noqa: F811  (the fixture is imported)
import json
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from tests.train.command import PATIENCE, train  # noqa: F401
from tests.train.tiny import job_of, numbers_of, plain_run, write_recipe
from torch_5d.cli import main, split_overrides
from torch_5d.recipe.errors import InputError


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def plain(recipe):
    return pytest.approx(plain_run(recipe), rel=1e-4)


def test_overrides_stand_anywhere():
    argv = ["train", "--a.b", "-1", "demo", "--c.d-e=x=y", "--f.g", "--nproc", "2", "--h.i"]
    overrides = {"a.b": "-1", "c.d_e": "x=y", "f.g": "true", "h.i": "true"}
    assert split_overrides(argv) == (["train", "demo", "--nproc", "2"], overrides)


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["demo", "--nproc", "4"], "--nproc 16"),
        (["demo", "--nproc", "0"], "at least 1"),
        (["demo", "--nproc", "4096"], "at most 64"),
        (["demo", "--training.step", "1"], "Did you mean 'training.steps'?"),
        (["demo", "--shrink", "--nproc", "3"], "multiple of 8"),
        (["demo", "--shrink", "--trainer", "TorchTitan"], "our own trainer"),
        (["demo", "--nproc=16", "--torch_5d.config.hidden_size=4000000"], "Try --shrink"),
        (["demo", "--nproc=16", "--torch_5d.config.num_hidden_layers=1000000"], "the limit is 4,096"),
        (["none.toml"], "neither a file nor a shipped recipe"),
    ],
)
def test_bad_input_is_one_line_and_status_2(argv, cause, capfd):
    assert main(["train", "--device", "cpu", "--json", *argv]) == 2
    out, err = capfd.readouterr()
    assert err == f"error: {json.loads(out)['error']}\n"
    assert cause in err
    assert not dist.is_initialized()


def test_one_rank_trains_as_plain_transformers_and_fills_tensorboard(train, recipe, plain, tmp_path):
    summary = train(
        recipe, "--json", "--metrics.enable_tensorboard", f"--job.dump_folder={tmp_path}"
    ).summary()
    assert numbers_of(summary) == plain
    assert summary["sample"].startswith("line") and summary["sample"] != "line"
    (run,) = (tmp_path / "tb").iterdir()
    board = EventAccumulator(str(run)).Reload()
    losses = [event.value for event in board.Scalars("loss_metrics/global_avg_loss")]
    assert losses == pytest.approx([step["loss"] for step in summary["training"]])
    for tag in ("grad_norm", "tokens_per_second", "mfu(%)", "memory/peak(GiB)", "validation_metrics/loss"):
        assert min(event.value for event in board.Scalars(tag)) > 0


def test_local_ranks_train_as_plain_transformers(train, recipe, plain):
    summary = train(recipe, "--json", "--nproc", "4", "--parallelism.pipeline_parallel_degree", "2").summary()
    assert summary["mesh"] == {"pp": 2, "dp_replicate": 1, "dp": 2, "cp": 1, "tp": 1}
    assert numbers_of(summary) == plain


def test_a_pipeline_rank_may_own_no_parameter(train, recipe, plain):
    layout = ["--parallelism.pipeline_parallel_degree", "3", "--torch_5d.stage_layers", "1,0,1"]
    assert numbers_of(train(recipe, "--json", "--nproc", "3", *layout).summary()) == plain


@pytest.mark.slow
def test_z_loss_decay_groups_and_batch_warm_up_are_those_of_a_plain_loop(train, recipe, tmp_path):
    keys = ["--torch_5d.z_loss=0.05", "--torch_5d.no_weight_decay=norms,embeddings"]
    keys += ["--torch_5d.batch_warmup_steps=2", "--torch_5d.batch_warmup_start=1"]
    keys += ["--profiling.enable_profiling", "--profiling.profile_freq=2", f"--job.dump_folder={tmp_path}"]
    summary = train(recipe, "--json", "--nproc=4", "--parallelism.tensor_parallel_degree=2", *keys).summary()
    assert [step["batch_size"] for step in summary["training"]] == [1, 2, 4]
    wanted = plain_run(recipe, rows=(1, 2, 4), z_loss=0.05, undecayed=("norm", "embed"))
    assert numbers_of(summary) == pytest.approx(wanted, rel=1e-4)
    traces = sorted((tmp_path / "profile_traces").glob("*/*"))
    assert traces == [tmp_path / f"profile_traces/iteration_2/rank{rank}_trace.json" for rank in range(4)]
    assert "aten::mm" in {event.get("name") for event in json.loads(traces[3].read_text())["traceEvents"]}


@pytest.mark.slow
def test_shrink_starts_its_ranks_and_keeps_the_overrides(train, tmp_path):
    keys = ["--training.steps=5", "--training.dataset=pydoc_chat", f"--job.dump_folder={tmp_path}"]
    summary = train("smollm2-135m", "--shrink", "--json", *keys).summary()
    assert summary["mesh"] == {"pp": 2, "dp_replicate": 1, "dp": 1, "cp": 1, "tp": 2}
    assert summary["step"] == 5 and summary["parameters"] < 10**6
    assert summary["training"][-1]["loss"] < summary["training"][0]["loss"]


@pytest.mark.slow
def test_it_joins_torchrun(recipe, plain):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "torch_5d", "train", recipe, "--json", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["world_size"], numbers_of(summary)) == (2, plain)


def test_a_loss_that_is_not_finite_fails_the_run(train, recipe, tmp_path):
    keys = ["--optimizer.lr=1e30", "--training.steps=20", "--validation.freq=20", "--checkpoint.enable"]
    keys += ["--checkpoint.interval=1", "--torch_5d.max_skipped_steps=2", f"--job.dump_folder={tmp_path}"]
    status, _, err = train(recipe, "--nproc", "2", *keys).result()
    assert status == 1 and "Traceback" not in err
    assert err.count("The step is skipped.") == 2 and "after 2 skipped in a row" in err
    assert not list((tmp_path / "checkpoint").iterdir())  # Broken weights are not saved.


def test_bad_input_that_only_the_ranks_meet(train, recipe, tmp_path):
    data = tmp_path / "late.jsonl"
    data.write_text('{"text": "some words"}\n' * 8 + "oops\n")
    keys = [f"--training.dataset_path={data}", "--checkpoint.enable", f"--job.dump_folder={tmp_path}"]
    status, out, err = train(recipe, "--nproc", "2", *keys).result()
    assert status == 2 and "step 1  loss" in out
    assert err.count(f"{data}:9: not JSON") == 1 and "Traceback" not in err
    data.write_text(data.read_text().replace("oops", '{"text": "mended"}'))
    assert [step["step"] for step in train(recipe, "--json", *keys).summary()["training"]] == [2, 3]


def test_ctrl_c_ends_every_rank(train, recipe):
    command = train(recipe, "--nproc", "2", "--training.steps", "1000000")
    ranks = command.ranks_once_training()
    os.killpg(command.process.pid, signal.SIGINT)
    status, _, err = command.result()
    assert status == 130 and "Traceback" not in err
    assert [rank.is_running() for rank in ranks] == [False, False]


def test_a_dead_rank_ends_the_run(train, recipe):
    command = train(recipe, "--nproc", "2", "--training.steps", "1000000")
    ranks = command.ranks_once_training()
    ranks[1].kill()
    status, _, err = command.result()
    assert status == 1 and "Rank 1 was ended by SIGKILL" in err
    assert [rank.is_running() for rank in ranks] == [False, False]


@pytest.mark.slow
def test_the_demo_learns_in_five_dimensions(train, tmp_path):
    short = ["--training.steps=3", "--training.global_batch_size=8", "--lr_scheduler.warmup_steps=0"]
    short += ["--parallelism.pipeline_parallel_microbatch_size=2", f"--job.dump_folder={tmp_path}"]
    summary = train("demo", "--json", "--nproc=16", *short).summary()
    assert summary["mesh"] == {"pp": 2, "dp_replicate": 1, "dp": 2, "cp": 2, "tp": 2}
    before, after = summary["validation"]
    assert after["loss"] < before["loss"] - 0.2


@pytest.mark.slow
def test_smollm2_starts_from_the_loss_of_plain_transformers(train):
    short = {"training.steps": "1", "training.seq_len": "32", "training.global_batch_size": "2"}
    short |= {
        "validation.enable": "false",
        "metrics.enable_tensorboard": "false",
        "torch_5d.sample_prompt": "",
        "checkpoint.enable": "false",
    }
    try:
        job = job_of("smollm2-135m", short, world_size=4)
    except InputError as error:
        if "model.hf_assets_path" not in str(error):
            raise
        pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")
    model = AutoModelForCausalLM.from_pretrained(job.source.weights, dtype=torch.float32)
    with torch.no_grad():
        wanted = model(**next(job.training.batches(2)), use_cache=False).loss.item()
    summary = train(
        "smollm2-135m", "--json", "--nproc=4", *(f"--{k}={v}" for k, v in short.items())
    ).summary()
    assert (summary["mesh"]["pp"], summary["mesh"]["tp"]) == (2, 2)
    assert wanted < 5  # Untrained weights would give about 10.8.
    assert summary["training"][0]["loss"] == pytest.approx(wanted, rel=1e-5)
