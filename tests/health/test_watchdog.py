"""Jobs with a dead or stuck rank end, and say which it is. Healthy ones are left alone."""

import functools
import multiprocessing
import os
import queue
import re
import signal
import time
import warnings
from unittest import mock

import pytest
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

import torch_5d as t5
from tests.health.jobs import run, train

slow = pytest.mark.slow
GONE = "does not answer: dead, stopped by a signal, or cut off."


def load_data():
    queue.Queue().get()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def between_steps(fault, culprit, layout, rank):
    train(layout, between=lambda step: (rank, step) == (culprit, 1) and fault())


def in_microbatch_2(fault, culprit, layout, block, family, rank):
    def within(step, microbatch):
        if (rank, step, microbatch) == (culprit, 1, 2):
            fault()

    train(layout, family=family, within=within, block=block)


def test_a_rank_stuck_in_its_data_loader(tmp_path):
    statuses, logs = run(functools.partial(between_steps, load_data, 1, {"timeout": 2}), 2, tmp_path)
    assert statuses == [1, 1], logs
    assert re.sub(r":\d+", ":N", logs[0]) == (
        "torch-5d: Rank 1 is stuck after clip_grad_norm_ (call 1), at test_watchdog.py:N in load_data > "
        "threading.py:N in wait. No rank has advanced for 2 s (Plan.timeout).\n"
        "  rank 0 in forward_backward (call 2): all-gather over stage, waiting for rank 1\n"
    )
    assert logs[1] == logs[0].splitlines(keepends=True)[0]


@slow
def test_a_rank_stuck_in_a_block(tmp_path):
    layout = {"pp": 2, "tp": 2, "microbatches": 4, "stage_layers": [2, 2], "schedule": "1f1b", "timeout": 2}
    statuses, logs = run(functools.partial(in_microbatch_2, load_data, 3, layout, 2, "llama"), 4, tmp_path)
    assert statuses == [1] * 4, logs
    place = "in forward_backward (call 2), stage 1, microbatch 2 (forward)"
    assert all(f"Rank 3 is stuck {place}, at test_watchdog.py" in log for log in logs), logs
    assert f"rank 2 {place}: all-gather over tp, waiting for rank 3" in "".join(logs), logs
    assert "stage 0, microbatch 2 (backward): receive over pp, waiting for ranks 2-3" in "".join(logs), logs


@slow
def test_a_rank_stuck_under_dualpipe_with_experts(tmp_path):
    layout = {"pp": 2, "ep": 2, "microbatches": 8, "schedule": "dualpipe", "timeout": 2}
    statuses, logs = run(functools.partial(in_microbatch_2, load_data, 1, layout, 3, "mixtral"), 4, tmp_path)
    assert statuses == [1] * 4, logs
    assert re.search(r"Rank 1 is stuck .* stage 1, microbatch \d \(forward\), at .* in load_data", logs[0]), (
        logs
    )
    assert re.search(r"rank 0 .* microbatch .*: all-\S+ over dispatch, waiting for rank 1", "".join(logs)), (
        logs
    )


@slow
def test_a_killed_rank_is_named_also_by_those_that_never_talk_to_it(tmp_path):
    layout = {"pp": 4, "microbatches": 4, "stage_layers": [1] * 4}
    statuses, logs = run(functools.partial(in_microbatch_2, kill, 3, layout, 3, "llama"), 4, tmp_path)
    assert statuses == [1, 1, 1, -signal.SIGKILL], logs
    assert all(f"Rank 3 {GONE}" in log for log in logs[:3]), logs
    assert re.search(
        r"rank 2 in forward_backward \(call 2\), stage 2, microbatch \d.* over pp, waiting for rank 3",
        logs[2],
    )
    assert "RankError" in logs[2]


@slow
def test_a_stopped_rank_is_named_and_ends_too(tmp_path):
    statuses, logs = run(functools.partial(between_steps, stop, 2, {"timeout": 2}), 3, tmp_path)
    assert statuses == [1, 1, 1], logs
    assert all(f"Rank 2 {GONE}" in log for log in logs), logs


@slow
def test_the_stores_host_is_killed(tmp_path):
    statuses, logs = run(functools.partial(between_steps, kill, 0, {}), 2, tmp_path)
    assert statuses == [-signal.SIGKILL, 1], logs
    assert "RankError: The job's store does not answer, so rank 0 is dead" in logs[1], logs


def stop_until_the_other_has_ended(rank):
    pids = [None, None]
    dist.all_gather_object(pids, os.getpid())
    if rank == 1:
        leave = os._exit
        os._exit = lambda status: (os.kill(pids[0], signal.SIGKILL), leave(status))
    between_steps(stop, 0, {"timeout": 2}, rank)


@slow
def test_the_stores_host_is_stopped(tmp_path):
    statuses, logs = run(stop_until_the_other_has_ended, 2, tmp_path)
    assert statuses[1] == 1, logs
    assert "The job's store does not answer, so rank 0 is dead, stopped" in logs[1], logs


@slow
def test_a_rank_in_a_collective_of_its_own(tmp_path):
    statuses, logs = run(functools.partial(between_steps, dist.barrier, 0, {"timeout": 2}), 3, tmp_path)
    assert statuses == [1, 1, 1], logs
    assert "Every rank waits for another, and rank 0 in another call than most." in logs[0], logs
    assert "rank 0 after clip_grad_norm_ (call 1): barrier" in "".join(logs), logs


@slow
def test_the_process_groups_timeout_is_the_default(tmp_path):
    statuses, logs = run(functools.partial(between_steps, load_data, 1, {}), 2, tmp_path, seconds=4)
    assert statuses == [1, 1], logs
    assert "Rank 1 is stuck" in logs[0] and "stage, waiting for rank 1" in logs[0], logs


def healthy(rank):
    def within(step, microbatch):
        time.sleep(1.0 * (step == 1))  # The first rank waits three times as long for its gradient.

    layout = {"pp": 4, "microbatches": 1, "stage_layers": [1] * 4, "timeout": 2}
    train(layout, between=lambda step: time.sleep(2.7 * (step == 2)), within=within, block=rank)
    time.sleep(2.7 * (rank == 0))
    dist.barrier()
    time.sleep(1.0 * (rank == 1))


@slow
def test_long_pipelines_pauses_and_work_after_training_are_no_faults(tmp_path):
    assert run(healthy, 4, tmp_path) == ([0] * 4, [""] * 4)


def blocked_on_its_device(rank):
    """As under NCCL, where the host leaves the call and blocks later, in `loss.item()`."""
    model = train({"timeout": 2}, steps=1)
    if rank == 0:
        model._monitor.watchdog._device_work = mock.Mock(**{"query.return_value": False})
    load_data()


@slow
def test_a_wait_that_only_the_device_knows_of(tmp_path):
    statuses, logs = run(blocked_on_its_device, 2, tmp_path)
    assert statuses == [1, 1], logs
    assert "Rank 1 is stuck" in logs[0] and "rank 0 after clip_grad_norm_ (call 1): a kernel" in logs[0], logs


def outwait_the_backend(rank):
    train({"timeout": 60}, between=lambda step: time.sleep(4 * ((rank, step) == (1, 1))))


@slow
def test_a_timeout_longer_than_the_process_groups(tmp_path):
    assert run(outwait_the_backend, 2, tmp_path, seconds=3) == ([0] * 2, [""] * 2)


def joined():
    warnings.simplefilter("ignore")
    t5.init_mesh(device="cpu")
    between_steps(load_data, 1, {"timeout": 2}, dist.get_rank())


def agent(folder):
    config = LaunchConfig(1, 1, 2, DefaultLogsSpecs(str(folder)), "test", max_restarts=0, start_method="fork")
    config.rdzv_backend, config.rdzv_endpoint, config.local_addr = "c10d", "127.0.0.1:0", "127.0.0.1"
    try:
        elastic_launch(config, joined)()
    except ChildFailedError as error:
        (folder / "summary").write_text(str(error))


@slow
def test_torchruns_summary_has_the_verdict(tmp_path):
    process = multiprocessing.Process(target=agent, args=(tmp_path,))
    process.start()
    process.join(60)
    process.terminate()
    cause = (tmp_path / "summary").read_text().partition("Root Cause")[2]
    assert "RankError: Rank 1 is stuck after clip_grad_norm_ (call 1), at test_watchdog.py" in cause
