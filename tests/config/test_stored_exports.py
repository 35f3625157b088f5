"""A run that commit 0772fbe stored replaces its export, though that does not name the run, and no other."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_5d as t5
from tests.config.support import tensors_in
from torch_5d.cli import main

STORED = Path(__file__).parents[1] / "train/stored_runs"
EXPORT, CHECKPOINT = Path("tuned/hf"), "tuned/checkpoint/step-3"


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def train(*keys):
    return main(["train", "tuned.toml", "--device=cpu", *keys])


def assert_same_tensors(one, other):
    torch.testing.assert_close(tensors_in(one), tensors_in(other), rtol=0, atol=0)


def test_a_run_replaces_it_however_often_it_is_resumed():
    assert train("--training.steps=4") == 0
    assert train("--training.steps=5", "--checkpoint.last_save_in_hf") == 0
    assert main(["export", "tuned", "fresh"]) == 0
    assert_same_tensors(EXPORT, Path("fresh"))


def test_a_run_keeps_another_model_in_its_place(capfd):
    shutil.copytree("model", EXPORT, dirs_exist_ok=True)
    assert train("--checkpoint.last_save_in_hf") == 2
    assert "did not export" in capfd.readouterr().err
    assert_same_tensors(EXPORT, Path("model"))


def test_a_run_does_not_need_its_starting_weights():
    assert train("--training.steps=4", "--checkpoint.initial_load_path=./gone") == 0


def test_the_command_replaces_it_in_the_dump_folder_alone():
    shutil.copytree(EXPORT, "elsewhere")
    (EXPORT / "tokenizer.json").write_text("{}")
    assert [main(["export", "tuned", out]) for out in ("elsewhere", "model", str(EXPORT))] == [2, 2, 0]
    assert (EXPORT / "tokenizer.json").read_text() == "{}"


def test_a_script_that_loads_the_checkpoint_replaces_it_and_never_its_source():
    def resumed(source):
        t5.load(CHECKPOINT, model := AutoModelForCausalLM.from_pretrained(source))
        return model

    for source, out in [("model", "model"), (EXPORT, EXPORT)]:
        with pytest.raises(t5.CheckpointError, match="did not export"):
            t5.export_hf(out, resumed(source))
    for dtype in (torch.float16, torch.float64):
        t5.export_hf(EXPORT, resumed("model"), dtype=dtype)
        assert {x.dtype for x in tensors_in(EXPORT).values()} == {dtype}
