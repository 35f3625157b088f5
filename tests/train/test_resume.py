# ruff: noqa: F811  (the fixture is imported)
"""A run that is stopped, killed or damaged ends as the unbroken one does."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_5d as t5
from tests.train.command import PATIENCE, train  # noqa: F401
from tests.train.tiny import job_of, write_recipe

ROOT = Path(__file__).parents[2]
# Warm-up and decay of the rate, a rising batch, two groups of weights, and short shuffled epochs.
KEYS = """--json --checkpoint.enable --checkpoint.interval=2 --training.steps=6 --lr_scheduler.total_steps=6
    --torch_5d.shuffle --torch_5d.batch_warmup_steps=3 --torch_5d.batch_warmup_start=1 --training.seq_len=64
    --torch_5d.no_weight_decay=norms --validation.enable=false --torch_5d.sample_prompt="""
BF16 = ["--training.mixed_precision_param=bfloat16", "--torch_5d.config.attention_dropout=0.1"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    return write_recipe(tmp_path_factory.mktemp("resume"))


@pytest.fixture
def run(train, recipe, tmp_path):
    return lambda name, *keys: train(recipe, *KEYS.split(), f"--job.dump_folder={tmp_path / name}", *keys)


def numbers(*summaries):
    steps = [step for summary in summaries for step in summary["training"]]
    return [step[name] for step in steps for name in ("step", "batch_size", "lr", "loss", "grad_norm")]


def weights(recipe, summary):
    job = job_of(recipe)
    model = AutoModelForCausalLM.from_config(job.config)
    t5.load(summary["checkpoint"], model)
    return model.state_dict()


def saved(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoint/step-*"))


@pytest.mark.slow
def test_six_steps_are_three_and_three_more_bit_for_bit(run, recipe, tmp_path):
    whole = run("whole", *BF16, "--checkpoint.keep_latest_k=2").summary()
    first, second = (run("parts", *BF16, f"--training.steps={steps}").summary() for steps in (3, 6))
    assert (first["resumed_from"], second["resumed_from"]) == (None, first["checkpoint"])
    assert numbers(first, second) == numbers(whole)
    torch.testing.assert_close(weights(recipe, second), weights(recipe, whole), rtol=0, atol=0)
    assert (saved(tmp_path / "whole"), saved(tmp_path / "parts")) == ([4, 6], [2, 3, 4, 6])


@pytest.mark.slow
def test_it_goes_on_at_any_number_of_data_ranks_and_exports(run, recipe, tmp_path):
    whole = run("whole").summary()
    parts = [
        run("parts", "--training.steps=1", "--nproc=2", "--checkpoint.async_mode=async").summary(),
        run("parts", "--training.steps=3", "--nproc=4").summary(),
        run("parts", "--training.steps=5", "--nproc=2", "--parallelism.pipeline_parallel_degree=2").summary(),
        run("parts", "--checkpoint.last_save_in_hf").summary(),
    ]
    assert numbers(*parts) == pytest.approx(numbers(whole), rel=1e-4)
    exported = AutoModelForCausalLM.from_pretrained(parts[-1]["export"])
    torch.testing.assert_close(exported.state_dict(), weights(recipe, whole), rtol=0, atol=1e-5)
    tokenizer = AutoTokenizer.from_pretrained(parts[-1]["export"])
    assert tokenizer.encode("a line", add_special_tokens=False) == job_of(recipe).training.tokenizer.encode(
        "a line"
    )
    finished = run("parts").summary()
    assert (finished["step"], finished["training"]) == (6, [])


@pytest.mark.slow
def test_damaged_checkpoints_are_passed_over_loudly(run, recipe, tmp_path):
    whole = run("whole", "--checkpoint.interval=1").summary()
    folder = shutil.copytree(tmp_path / "whole", tmp_path / "damaged") / "checkpoint"
    shard = {step: next(folder.glob(f"step-{step}/*.safetensors")) for step in (4, 5, 6)}
    shard[6].write_bytes(shard[6].read_bytes()[:-1])
    shard[5].write_bytes((content := shard[5].read_bytes())[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
    shard[4].unlink()
    os.truncate(folder / "step-3/torch-5d.json", 40)
    (folder / "step-7").mkdir()
    command = run("damaged", "--checkpoint.keep_latest_k=1")
    again = command.summary()
    assert again["resumed_from"] == str(folder / "step-2")
    assert all(f"step-{step} is passed over" in command.err.read_text() for step in range(3, 8))
    assert numbers(again) == numbers(whole)[10:]
    torch.testing.assert_close(weights(recipe, again), weights(recipe, whole), rtol=0, atol=0)

    assert saved(folder.parent) == [6, 7]
    next(folder.glob("step-6/*.safetensors")).unlink()
    status, _, err = run("damaged").result()
    assert status == 2 and "No checkpoint in" in err


@pytest.mark.slow
def test_what_a_checkpoint_cannot_go_on_with(run, recipe, tmp_path):
    first = run("run", "--training.steps=2").summary()
    for keys, cause in [
        (["--checkpoint.initial_load_in_hf=false", "--torch_5d.config.hidden_size=8"], "another model"),
        (["--training.dataset_path=", "--training.dataset=pydoc"], "exclude_from_loading dataloader"),
        (["--checkpoint.load_step=1"], "step-1: it does not exist"),
    ]:
        status, _, err = run("run", *keys).result()
        assert status == 2 and cause in err and "Traceback" not in err
    assert saved(tmp_path / "run") == [2]
    other = ["--training.dataset_path=", "--training.dataset=pydoc", "--checkpoint.load_only"]
    summary = run("run", *other, "--checkpoint.exclude_from_loading=dataloader,lr_scheduler").summary()
    assert (summary["training"][0]["step"], summary["training"][0]["lr"]) == (3, first["training"][0]["lr"])
    start = ["--checkpoint.no_initial_load_in_hf", f"--checkpoint.initial_load_path={first['checkpoint']}"]
    anew = run("anew", *start, "--training.steps=1", "--optimizer.lr=0").summary()
    assert anew["step"] == 1
    torch.testing.assert_close(weights(recipe, anew), weights(recipe, first), rtol=0, atol=0)

    t5.save(tmp_path / "bare/checkpoint/step-2", AutoModelForCausalLM.from_config(job_of(recipe).config))
    status, _, err = run("bare", "--checkpoint.exclude_from_loading=optimizer").result()
    assert status == 2 and "no place in the data" in err


@pytest.mark.slow
def test_sigterm_saves_and_a_dead_rank_is_restarted(run, recipe, tmp_path):
    keys = ["--nproc=2", "--training.steps=16", "--lr_scheduler.total_steps=16", "--checkpoint.interval=99"]
    whole = run("whole", *keys).summary()

    stopped = run("run", *keys)
    stopped.ranks_once_training()
    stopped.process.terminate()
    status, out, _ = stopped.result()
    (step,) = saved(tmp_path / "run")
    assert status == 1 and f"Stopped by SIGTERM after step {step}." in json.loads(out)["error"]

    killed = run("run", *keys, "--torch_5d.max_restarts=1")
    killed.ranks_once_training()[1].send_signal(signal.SIGKILL)
    summary = killed.summary()
    assert "Rank 1 was ended by SIGKILL" in killed.err.read_text()
    assert summary["training"][0]["step"] == step + 1
    torch.testing.assert_close(weights(recipe, summary), weights(recipe, whole), rtol=0, atol=0)


@pytest.mark.slow
def test_a_few_seeded_kills_under_torchruns_agent():
    command = [sys.executable, ROOT / "scripts/soak.py", "--kills=4", "--seed=1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "4 kills" in done.stdout.splitlines()[-1]
