# ruff: noqa: F811  (the fixture is imported)
"""No training is lost, and no other run goes on: through the command."""

import errno
import gzip
import json
import os
import shutil
import signal
import socket
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.train.command import train  # noqa: F401
from tests.train.tiny import write_recipe
from torch_5d.checkpoint import coordinator, retention
from torch_5d.config.overrides import flattened
from torch_5d.recipe.errors import InputError
from torch_5d.recipe.identity import RunIdentity
from torch_5d.recipe.reader import read_recipe, shipped
from torch_5d.train import launch, lock
from torch_5d.train.data import Stream
from torch_5d.train.run_log import RunLog
from torch_5d.weights import safetensors_io

KEYS = ["--json", "--checkpoint.enable", "--validation.enable=false", "--torch_5d.sample_prompt="]


@pytest.fixture
def run(train, tmp_path):
    recipe = write_recipe(tmp_path)
    return lambda *keys, **options: train(recipe, *KEYS, *keys, **options)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "outputs/checkpoint"


def steps(folder):
    return [step for step, _ in retention.whole(folder)]


def trained(command):
    return [step["step"] for step in command.summary()["training"]]


def refusal(command, status=2):
    code, out, err = command.result()
    assert code == status and "Traceback" not in err, err
    return json.loads(out)["error"]


def test_every_shipped_recipe_keeps_its_result_in_a_folder_of_its_own():
    recipes = [read_recipe(name, {})[0] for name in shipped()]
    assert all(recipe.checkpoint.enable for recipe in recipes)
    assert len({recipe.job.dump_folder for recipe in recipes}) == len(recipes)


@pytest.mark.slow
def test_other_weights_are_refused_and_the_runs_own_may_move_or_go(run, tmp_path):
    first = run("--training.steps=1").summary()
    other = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        other.model.norm.weight[0] += 1
    other.save_pretrained(tmp_path / "other")
    error = refusal(run(f"--model.hf_assets_path={tmp_path / 'other'}", "--checkpoint.last_save_in_hf"))
    assert (
        f"from the weights of {tmp_path / 'model'}, and this one from the weights of {tmp_path}/other"
        in error
    )
    assert not (tmp_path / "outputs/hf").exists()

    moved = f"--model.hf_assets_path={(tmp_path / 'model').rename(tmp_path / 'moved')}"
    assert trained(run(moved, "--training.steps=2")) == [2]
    shutil.rmtree(tmp_path / "moved")
    last = run(moved, "--checkpoint.last_save_in_hf").summary()
    assert (last["run"], last["step"]) == (first["run"], 3)
    assert AutoModelForCausalLM.from_pretrained(last["export"]).config.hidden_size == 16


@pytest.mark.slow
def test_another_seed_is_another_run_and_a_checkpoint_to_start_from_may_go(run, tmp_path):
    scratch = ["--checkpoint.no_initial_load_in_hf", "--training.steps=1"]
    first = run(*scratch).summary()
    assert "debug.seed = 0, not 1" in refusal(run(*scratch, "--debug.seed=1"))
    start = [
        f"--checkpoint.initial_load_path={first['checkpoint']}",
        f"--job.dump_folder={tmp_path / 'next'}",
    ]
    assert trained(run(*scratch, *start)) == [1]
    shutil.rmtree(first["checkpoint"])
    assert trained(run(*scratch, *start, "--training.steps=2")) == [2]


@pytest.mark.slow
def test_a_second_job_is_refused_and_a_killed_one_is_not_in_the_way(run, folder):
    first = run("--training.steps=1000000", "--checkpoint.interval=1")
    first.ranks_once_training()
    assert f"Another job is running in {folder.parent} (process {first.process.pid} " in refusal(run())
    while not steps(folder):
        time.sleep(0.01)
    first.process.kill()
    first.process.join()
    last = steps(folder)[0]
    assert trained(run(f"--training.steps={last + 1}")) == [last + 1]


@pytest.mark.parametrize("locks", ["none", "for one machine", "for all"])
def test_a_job_on_another_machine_is_refused_until_the_first_falls_silent(tmp_path, monkeypatch, locks):
    def flock(*args):
        if locks == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    def on(machine):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        return lock.locked(tmp_path)

    if locks != "for all":
        monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(lock, "HEARTBEAT", 0.01)
    with on("first"), monkeypatch.context() as patient:
        patient.setattr(lock, "_MISSED_BEATS", 6000)
        patient.setattr(lock, "_MISSED_BEATS_IF_LOCKED", 6000)
        with pytest.raises(InputError, match=r"Another job .* on first"), on("second"):
            pass
    # A file server keeps the lock of a machine that has vanished, or whose job is suspended.
    monkeypatch.setattr(lock, "_beat", lambda *args: None)
    with on("first"), on("second"):
        lock.check_held(tmp_path)
        monkeypatch.setattr(socket, "gethostname", lambda: "first")
        with pytest.raises(InputError, match=r"Another job .* on second"):
            lock.check_held(tmp_path)


def lose_the_folder():
    after_step(2, lambda: Path("outputs", lock.NAME).write_text("another\n7\n0\n"))
    lock.HEARTBEAT = 600


def test_a_job_that_has_lost_its_folder_writes_no_more(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "process 7 on another" in refusal(run("--checkpoint.interval=1", setup=lose_the_folder))
    assert steps(folder) == [1]


def remove_the_model():
    after_step(1, lambda: shutil.rmtree("model"))


def test_the_starting_weights_may_go_before_the_first_save(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert trained(run("--training.steps=2", setup=remove_the_model)) == [1, 2]
    assert trained(run()) == [3]


@pytest.mark.parametrize(
    ("model_type", "then", "now"),
    [
        ("lfm2", {"layer_types": ["conv", "attention"]}, {"layer_types": ["conv", "full_attention"]}),
        ("llama", {"head_dim": None, "forgotten": 1}, {"attention_dropout": 0.1}),
        ("qwen3_5", {"model_type": "qwen3_5_text"}, {}),
    ],
)
def test_a_config_is_the_same_as_an_older_release_wrote_it(model_type, then, now):
    def run_of(values):
        return RunIdentity(flattened(values))

    config = AutoConfig.for_model(model_type, num_hidden_layers=2, **now)
    ours, saved = run_of(config.to_dict()), config.get_text_config().to_dict() | then
    assert ours.differences(run_of(saved), new_data=False) == []
    (difference,) = ours.differences(run_of(saved | {"vocab_size": 10**6}), new_data=False)
    assert "vocab_size = 1000000" in difference


@pytest.mark.slow
def test_going_back_applies_once_and_deletes_nothing(run, folder):
    run("--training.steps=6", "--checkpoint.interval=2").summary()
    back = ["--checkpoint.load_step=2", "--checkpoint.interval=2", "--checkpoint.keep_latest_k=2"]
    assert trained(run(*back, "--training.steps=4", "--checkpoint.async_mode=async")) == [3, 4]
    assert trained(run(*back, "--training.steps=5")) == [5]
    assert steps(folder) == [5, 4]
    assert sorted(path.name for path in folder.glob("abandoned/*/*")) == ["step-4", "step-6"]
    assert trained(run("--checkpoint.load_step=6", "--training.steps=7")) == [7]


@pytest.mark.parametrize("rate", ["1e30", pytest.param("1e3", marks=pytest.mark.slow)])
def test_the_last_sound_checkpoint_outlasts_a_divergence(run, folder, rate):
    keys = ["--checkpoint.keep_latest_k=1", "--checkpoint.interval=1"]
    run(*keys).summary()
    assert steps(folder) == [3]
    run(*keys, f"--optimizer.lr={rate}", "--optimizer.weight_decay=0", "--training.steps=7").result()
    assert steps(folder) == ([3] if rate == "1e30" else [7, 3])


def test_byte_pairs_are_learnt_once(run, tmp_path):
    (data := tmp_path / "data").mkdir()
    (tmp_path / "train.jsonl").rename(data / "a.jsonl")
    keys = ["--checkpoint.no_initial_load_in_hf", "--torch_5d.tokenizer=bpe", "--validation.enable"]
    keys += ["--torch_5d.config.vocab_size=280", f"--training.dataset_path={data}"]
    before = run(*keys).summary()["validation"][-1]
    (data / "b.jsonl").write_text('{"text": "quite other words, again and again"}\n' * 99)
    assert run(*keys, "--checkpoint.load_only").summary()["validation"] == [before]


def test_a_finished_run_is_not_passed_off_as_another_recipes(run, tmp_path):
    run().summary()
    assert "optimizer.lr = 0.01, not 1e-05" in refusal(run("--optimizer.lr=1e-5"))
    moved = (tmp_path / "train.jsonl").rename(tmp_path / "moved.jsonl")
    keys = [f"--training.dataset_path={moved}", "--training.local_batch_size=1"]
    assert trained(run(*keys)) == []
    moved.write_text(moved.read_text() + '\n{"text": "more"}')
    assert "trained with other data" in refusal(run(*keys, "--checkpoint.last_save_in_hf"))
    assert not (tmp_path / "outputs/hf").exists()
    assert trained(run(*keys, "--training.steps=4")) == [4]


def test_a_truncated_file_costs_no_training(run, folder, tmp_path):
    lines = "".join(json.dumps({"text": f"line {7**i}", "unread": "x" * 9999}) + "\n" for i in range(90))
    (tmp_path / "cut.jsonl.gz").write_bytes((whole := gzip.compress(lines.encode()))[: len(whole) // 2])
    command = run(f"--training.dataset_path={tmp_path / 'cut.jsonl.gz'}", "--training.steps=99")
    assert "cut.jsonl.gz" in refusal(command)
    assert steps(folder) == [command.err.read_text().count("  loss ")] != [0]


def after_step(wanted, act):
    step = RunLog.step
    RunLog.step = lambda self, number, *rest: (step(self, number, *rest), number == wanted and act())


def move_the_held_out_file():
    after_step(2, lambda: Path("held_out.txt").rename("elsewhere.txt"))


def fail_to_read_on_rank_1():
    def broken(*args):
        raise OSError(errno.EIO, "Input/output error")

    # Step 2 takes the batch of step 3.
    after_step(1, lambda: os.environ["RANK"] == "1" and setattr(Stream, "take", broken))


@pytest.mark.slow
def test_a_lost_validation_file_costs_no_training(run, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = run("--validation.enable", setup=move_the_held_out_file).result()
    assert status and "held_out.txt" in err and "Traceback" not in err
    assert steps(folder) == [3]


@pytest.mark.slow
def test_an_error_on_one_rank_is_saved_by_all(run, folder):
    assert "Rank 1 cannot read its data" in refusal(run("--nproc=2", setup=fail_to_read_on_rank_1), 1)
    assert steps(folder) == [2]


def fill_the_disk_of_the_logs():
    from tensorboard.summary.writer.record_writer import RecordWriter

    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    after_step(
        2, lambda: (setattr(RecordWriter, "write", full), os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    )


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="It needs Linux's full device.")
def test_logging_never_ends_a_run(train, folder, tmp_path):
    keys = [*KEYS[1:], "--metrics.enable_tensorboard", "--training.steps=20"]
    status, _, err = train(write_recipe(tmp_path), *keys, setup=fill_the_disk_of_the_logs).result()
    assert steps(folder) == [20] and "TensorBoard's files cannot be written" in err and status == 0


def refuse_renames():
    def unsupported(*args):
        raise OSError(errno.ENOTSUP, "Operation not supported")

    os.rename = unsupported


def write_elsewhere_on_rank_1():
    write = safetensors_io.write_file
    safetensors_io.write_file = lambda path, parts: os.environ["RANK"] == "1" or write(path, parts)


def name_a_wrong_interface_on_rank_1():
    """For the saver alone, as where training is on NCCL."""
    connect, coordinator._CONNECTING = coordinator.Coordinator._connect, timedelta(seconds=2)

    def misled(self):
        if self.rank == 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
        return connect(self)

    coordinator.Coordinator._connect = misled


def leave_no_room():
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=1000)


@pytest.mark.parametrize(
    ("setup", "ranks", "cause"),
    [
        (refuse_renames, 1, "Operation not supported"),
        pytest.param(leave_no_room, 1, "GiB free", marks=pytest.mark.slow),
        pytest.param(write_elsewhere_on_rank_1, 2, "does not see what rank 1", marks=pytest.mark.slow),
        pytest.param(name_a_wrong_interface_on_rank_1, 2, "GLOO_SOCKET_IFNAME", marks=pytest.mark.slow),
    ],
)
def test_storage_is_tried_before_step_1(run, setup, ranks, cause):
    command = run(f"--nproc={ranks}", setup=setup)
    assert cause in refusal(command) and "  loss " not in command.err.read_text()


def leave_room_for_three_checkpoints():
    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: usage(path)._replace(free=3 * 12 * 9400)


def test_there_must_be_room_for_all_checkpoints_that_stay(run):
    keys, setup = ["--training.steps=9", "--checkpoint.interval=2"], leave_room_for_three_checkpoints
    assert "for 5 checkpoints: checkpoint.keep_latest_k" in refusal(run(*keys, setup=setup))
    assert run(*keys, "--checkpoint.keep_latest_k=2", setup=setup).summary()["step"] == 9


def spawn_the_ranks():
    launch.start_method = lambda device: "spawn"


@pytest.mark.slow
def test_ranks_that_are_spawned_as_on_gpus_go_on_with_the_run(run):
    unbroken = run("--checkpoint.enable=false").summary()["training"]
    run("--training.steps=1", "--lr_scheduler.total_steps=3").summary()
    resumed = run("--nproc=2", "--checkpoint.last_save_in_hf", setup=spawn_the_ranks).summary()["training"]
    assert [x["loss"] for x in resumed] == pytest.approx([x["loss"] for x in unbroken[1:]], rel=1e-5)


def remove_only_once_training_has_ended():
    ended, finish, remove = threading.Event(), RunLog.finish, retention._remove
    RunLog.finish = lambda *args: (ended.set(), finish(*args))
    retention._remove = lambda path: ended.wait(60) and remove(path)


@pytest.mark.slow
def test_training_does_not_wait_for_a_removal(run, folder):
    keys = ["--nproc=2", "--checkpoint.interval=1", "--checkpoint.keep_latest_k=1", "--training.steps=4"]
    assert trained(run(*keys, setup=remove_only_once_training_has_ended)) == [1, 2, 3, 4]
    assert os.listdir(folder) == ["step-4"]


def terminate_in_the_last_validation():
    after_step(3, lambda: (os.kill(os.getppid(), signal.SIGTERM), time.sleep(1)))


@pytest.mark.slow
def test_sigterm_after_the_last_step_saves_it_and_ends(run, folder):
    command = run("--nproc=2", "--validation.enable", setup=terminate_in_the_last_validation)
    assert "Stopped by SIGTERM after step 3" in refusal(command, 1) and steps(folder) == [3]
