"""Saves in processes that end, die or meet a real limit."""

import multiprocessing
import os
import resource
import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist

import torch_5d as t5
from tests import tiny
from tests.checkpoint.runs import Small, blank, files, held_back, state
from tests.checkpoint.support import assert_same
from torch_5d.weights import safetensors_io

pytestmark = pytest.mark.slow


def run(target, folder, ranks):
    processes = [multiprocessing.Process(target=target, args=(rank, folder)) for rank in range(ranks)]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(120)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def parallel(rank, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    return t5.parallelize(tiny.tiny("llama"), t5.init_mesh())


def leave_at_once(rank, folder):
    model, gate = parallel(rank, folder), threading.Event()
    held_back(gate).start()
    t5.save(folder / "saved", model, extra="late", wait=False)
    dist.destroy_process_group()
    threading.Timer(0.2, gate.set).start()


def test_a_process_does_not_end_before_its_save(tmp_path):
    assert run(leave_at_once, tmp_path, 2) == [0, 0]
    model = blank(tiny.tiny("llama"))
    assert t5.load(tmp_path / "saved", model) == "late"
    assert_same(state(model), state(tiny.tiny("llama")))


def die_while_overwriting(rank, folder):
    t5.save(folder / "saved", model := parallel(rank, folder), extra="first")
    if rank == 1:
        mock.patch.object(
            safetensors_io, "write_shard", lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        ).start()
    with pytest.raises(t5.CheckpointError, match="rank 1 died or is stuck"):
        t5.save(folder / "saved", model, extra="second")
    os._exit(0)


def test_a_rank_that_dies_is_named_and_the_old_checkpoint_stays(tmp_path):
    assert run(die_while_overwriting, tmp_path, 2) == [0, -signal.SIGKILL]
    assert t5.load(tmp_path / "saved", tiny.tiny("llama")) == "first"
    assert len(os.listdir(tmp_path / "saved")) == 3


def save_past_a_limit(rank, folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
    with pytest.raises(t5.CheckpointError, match="File too large"):
        t5.save(folder, Small(width=10**5), wait=False).result()


def test_a_write_that_the_system_refuses(tmp_path):
    t5.save(tmp_path, Small())
    before = files(tmp_path)
    assert run(save_past_a_limit, tmp_path, 1) == [0]
    assert files(tmp_path) == before
