# ruff: noqa: F811  (the fixture is imported)
"""Runs that commit 0772fbe stored, and a LoRA run in format 2, with the losses that they gave unbroken."""

import json
import shutil
from pathlib import Path

import pytest

from tests.train.command import train  # noqa: F401

STORED = Path(__file__).parent / "stored_runs"
LOSSES = json.loads((STORED / "losses.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def losses(summary):
    return {str(step["step"]): step["loss"] for step in summary["training"]}


def unbroken(name, steps):
    return pytest.approx({str(step): LOSSES[name][str(step)] for step in steps}, rel=1e-5)


def test_a_shuffled_fine_tune_goes_on_twice_and_then_knows_its_weights(train):
    assert losses(train("tuned.toml", "--json", "--training.steps=5").summary()) == unbroken("tuned", (4, 5))
    status, _, err = train("tuned.toml", "--checkpoint.no_initial_load_in_hf").result()
    assert status == 2 and "it started from the weights of model" in err
    assert losses(train("tuned.toml", "--json").summary()) == unbroken("tuned", (6, 7))


def test_a_run_that_had_gone_back_goes_on_with_its_newest_history_and_its_byte_pairs(train):
    assert losses(train("scratch.toml", "--json").summary()) == unbroken("scratch", (5, 6, 7))
    assert [path.name for path in Path("scratch/checkpoint").glob("abandoned/*/*")] == ["step-6"]


def test_a_lora_run_goes_on_over_its_base_in_another_place(train):
    assert losses(train("lora.toml", "--json").summary()) == unbroken("lora", (4, 5, 6, 7))


def test_its_config_is_compared(train):
    status, _, err = train("tuned.toml", "--torch_5d.config.rms_norm_eps=0.1").result()
    assert status == 2 and "rms_norm_eps = 1e-06, not 0.1" in err


def test_data_that_is_now_read_differently_is_named(train):
    command = train("chat.toml", "--json")
    assert list(losses(command.summary())) == ["4", "5", "6", "7"]
    assert "differently" in command.err.read_text()
