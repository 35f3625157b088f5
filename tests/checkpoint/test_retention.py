import os
import shutil
import threading

import pytest

import torch_5d as t5
from tests.checkpoint.runs import Small, files, flip, held_back
from torch_5d.checkpoint import manifest, retention
from torch_5d.checkpoint.lineage import Lineage


def prune(folder, keep):
    retention.set_aside(folder)
    retention.remove_old(folder, keep)


def save(folder, *steps):
    for step in steps:
        t5.save(retention.path_of(folder, step), Small(), extra=step)


def steps(folder):
    return [step for step, _ in retention.whole(folder)]


def test_newest_first_and_nothing_else(tmp_path):
    assert retention.whole(tmp_path / "none") == []
    save(tmp_path, 2, 9, 10)
    for name in ("step-11", "step-x", "logs"):
        (tmp_path / name).mkdir()
    assert retention.whole(tmp_path) == [(n, tmp_path / f"step-{n}") for n in (10, 9, 2)]


@pytest.mark.parametrize("pattern", [manifest.NAME, "*.safetensors"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 200)], ids=["missing", "short"])
def test_a_checkpoint_cut_short_is_passed_over_and_can_be_saved_again(tmp_path, pattern, harm):
    save(tmp_path, 2, 4)
    harm(next(retention.path_of(tmp_path, 4).glob(pattern)))
    prune(tmp_path, 1)
    assert steps(tmp_path) == [2]
    save(tmp_path, 4)
    prune(tmp_path, 1)
    assert os.listdir(tmp_path) == ["step-4"] and t5.load(tmp_path / "step-4", Small()) == 4


def test_retention(tmp_path):
    save(tmp_path, 1, 2, 3, 4)
    (tmp_path / "step-0").mkdir()
    shutil.copytree(tmp_path / "step-1", tmp_path / ".step-5.partial-0123456789ab")
    prune(tmp_path, 0)
    assert steps(tmp_path) == [4, 3, 2, 1]
    prune(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["step-0", "step-3", "step-4"]


def test_a_flipped_bit_does_not_cost_the_last_good_one(tmp_path, monkeypatch):
    save(tmp_path, 2, 4)
    flip(next(retention.path_of(tmp_path, 4).glob("*.safetensors")))
    prune(tmp_path, 1)
    assert steps(tmp_path) == [4, 2]
    monkeypatch.setattr(retention, "_READ_BACK", 0)  # as for a large one, which the run has gone back behind
    save(tmp_path, 3)
    prune(tmp_path, 1)
    assert steps(tmp_path) == [3]


def test_the_history_written_last_wins_and_the_other_is_set_aside(tmp_path):
    save(tmp_path, 4, 8, 12, 10, 11)
    assert steps(tmp_path) == [11, 10, 8, 4]
    prune(tmp_path, 2)
    assert sorted(os.listdir(tmp_path)) == ["abandoned", "step-10", "step-11"]
    (aside,) = tmp_path.glob("abandoned/*/*")
    assert t5.load(aside, Small()) == 12


def test_a_lineage_outranks_the_clock(tmp_path):
    for step, serial, parent_step in [(13, 3, 8), (8, 1, -1), (12, 2, 8)]:
        t5.save(
            retention.path_of(tmp_path, step), Small(), extra=Lineage(serial, None, parent_step).as_extra()
        )
    assert steps(tmp_path) == [13, 8]


def test_only_what_a_save_wrote_is_removed(tmp_path):
    save(tmp_path / "archive", 1)
    (tmp_path / "step-1").symlink_to("archive/step-1")
    save(tmp_path, 2, 3)
    (tmp_path / "step-2/hf").mkdir()
    for name in ("hf/model.safetensors", "notes.txt"):
        (tmp_path / "step-2" / name).write_text("mine")
    prune(tmp_path, 1)
    assert steps(tmp_path) == [3, 1]
    left = {str(path): content for path, content in files(tmp_path / "step-2").items()}
    assert left == {"hf": False, "hf/model.safetensors": b"mine", "notes.txt": b"mine"}


def test_a_save_reads_only_the_new_checkpoint(tmp_path, monkeypatch):
    save(tmp_path, *range(11))
    prune(tmp_path, 10)
    save(tmp_path, 11)
    read, opened = manifest.Manifest.read, set()
    monkeypatch.setattr(manifest.Manifest, "read", lambda path: opened.add(path.name) or read(path))
    prune(tmp_path, 10)
    assert opened == {"step-11"} and steps(tmp_path) == list(range(11, 1, -1))


def test_a_newer_format_is_listed_and_never_removed(tmp_path):
    save(tmp_path, 1, 2, 3)
    (tmp_path / "step-1" / manifest.NAME).write_text('{"format_version": 9}')
    prune(tmp_path, 1)
    assert steps(tmp_path) == [3, 1]


@pytest.mark.parametrize("locks", [True, False])
def test_a_save_in_progress_is_left_alone(tmp_path, monkeypatch, locks):
    def unsupported(*args):
        raise OSError(38, "Function not implemented")

    if not locks:
        monkeypatch.setattr("fcntl.flock", unsupported)
    save(tmp_path, 1, 2)
    with held_back(gate := threading.Event()):
        future = t5.save(retention.path_of(tmp_path, 3), Small(), wait=False)
        os.utime(next(tmp_path.glob(".step-3*")), (0, 0))
        prune(tmp_path, 1)
        gate.set()
        future.result()
    assert steps(tmp_path) == [3, 2]
