import contextlib
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from tests.train.tiny import job_of, numbers_of, plain_run, write_recipe
from torch_5d.cli import main, split_overrides
from torch_5d.train import job as jobs
from torch_5d.train.errors import InputError

PATIENCE = 120  # Seconds after which a command counts as hung.


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def plain(recipe):
    return pytest.approx(plain_run(recipe), rel=1e-4)


def _main(argv, folder):
    os.setsid()  # A job of its own, as under a shell.
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY), descriptor)
    jobs.CHECKED_TOKENS = 1  # So that a small file can have a line that only the ranks reach.
    sys.exit(main(["train", "--device", "cpu", *argv]))


class Command:
    """`torch-5d train` in a process from the fork server, which has made the imports."""

    def __init__(self, folder, argv):
        self.out, self.err = folder / "out", folder / "err"
        self.out.write_text("")
        self.err.write_text("")
        self.process = multiprocessing.Process(target=_main, args=(argv, folder))
        self.process.start()

    def result(self):
        self.process.join(PATIENCE)
        return self.process.exitcode, self.out.read_text(), self.err.read_text()

    def summary(self):
        status, out, err = self.result()
        assert status == 0, err
        return json.loads(out)

    def ranks_once_training(self):
        deadline = time.monotonic() + PATIENCE
        while "norm" not in self.out.read_text():
            assert self.process.is_alive() and time.monotonic() < deadline, self.err.read_text()
            time.sleep(0.1)
        children = psutil.Process(self.process.pid).children()
        return [child for child in children if "resource_tracker" not in " ".join(child.cmdline())]


@pytest.fixture
def train(tmp_path):
    started = []

    def train(*argv):
        started.append(Command(tmp_path, argv))
        return started[-1]

    yield train
    for command in started:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(command.process.pid, signal.SIGKILL)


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


def test_it_joins_torchrun(recipe, plain):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "torch_5d", "train", recipe, "--json", "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["world_size"], numbers_of(summary)) == (2, plain)


def test_a_loss_that_is_not_finite_fails_the_run(train, recipe):
    status, _, err = train(recipe, "--nproc", "2", "--optimizer.lr", "1e30").result()
    assert status == 1
    assert "is nan at step" in err and "Traceback" not in err


def test_bad_input_that_only_the_ranks_meet(train, recipe, tmp_path):
    data = tmp_path / "late.jsonl"
    data.write_text('{"text": "some words"}\n' * 8 + "oops\n")
    status, out, err = train(recipe, "--nproc", "2", "--training.dataset_path", str(data)).result()
    assert status == 2 and "step 1  loss" in out
    assert err.count(f"{data}:9: not JSON") == 1 and "Traceback" not in err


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


def test_the_demo_learns_in_five_dimensions(train, tmp_path):
    short = ["--training.steps=3", "--training.global_batch_size=8", "--lr_scheduler.warmup_steps=0"]
    short += ["--parallelism.pipeline_parallel_microbatch_size=2", f"--job.dump_folder={tmp_path}"]
    summary = train("demo", "--json", "--nproc=16", *short).summary()
    assert summary["mesh"] == {"pp": 2, "dp_replicate": 1, "dp": 2, "cp": 2, "tp": 2}
    before, after = summary["validation"]
    assert after["loss"] < before["loss"] - 0.2


def test_smollm2_starts_from_the_loss_of_plain_transformers(train):
    short = {"training.steps": "1", "training.seq_len": "32", "training.global_batch_size": "2"}
    short |= {
        "validation.enable": "false",
        "metrics.enable_tensorboard": "false",
        "torch_5d.sample_prompt": "",
    }
    try:
        job = job_of("smollm2-135m", short, world_size=4)
    except InputError as error:
        if "model.hf_assets_path" not in str(error):
            raise
        pytest.skip(f"SmolLM2-135M cannot be downloaded: {error}")
    model = AutoModelForCausalLM.from_pretrained(job.weights, dtype=torch.float32)
    with torch.no_grad():
        wanted = model(**next(job.training.batches(2)), use_cache=False).loss.item()
    summary = train(
        "smollm2-135m", "--json", "--nproc=4", *(f"--{k}={v}" for k, v in short.items())
    ).summary()
    assert (summary["mesh"]["pp"], summary["mesh"]["tp"]) == (2, 2)
    assert wanted < 5  # Untrained weights would give about 10.8.
    assert summary["training"][0]["loss"] == pytest.approx(wanted, rel=1e-5)
