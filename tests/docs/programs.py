"""Runs a program as `python` or `torchrun` would, in processes that have already imported torch."""

import multiprocessing
import os
import runpy
import sys
import time
from multiprocessing.connection import wait
from pathlib import Path

import torch.distributed as dist

ROOT = Path(__file__).parents[2]


def run(path, folder, ranks=0, arguments=(), seconds=600):
    """In `folder`, with no launcher if `ranks` is 0. Returns what the first rank printed."""
    worlds = [{}]
    if ranks:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "TORCHELASTIC_USE_AGENT_STORE": True}
        shared |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "TORCHELASTIC_RESTART_COUNT": 0}
        worlds = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(ranks)]
    logs = [folder / f"rank{rank}.log" for rank in range(len(worlds))]
    processes = [
        multiprocessing.Process(target=_main, args=([str(path), *map(str, arguments)], folder, world, log))
        for world, log in zip(worlds, logs, strict=True)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + seconds
    while (
        None in (codes := [p.exitcode for p in processes]) and not any(codes) and time.monotonic() < deadline
    ):
        wait([p.sentinel for p, code in zip(processes, codes, strict=True) if code is None], timeout=1)
    for process in processes:
        process.kill()
        process.join()
    failed = [log for log, code in zip(logs, codes, strict=True) if code] or logs
    assert set(codes) == {0}, f"Exit statuses {codes}:\n{failed[0].read_text()}"
    return logs[0].read_text()


def _main(argv, folder, world, log):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    os.environ |= {name: str(value) for name, value in world.items()} | {"CUDA_VISIBLE_DEVICES": ""}
    os.environ["CI"] = "1"  # TRL then sends no telemetry.
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    sys.argv = argv
    for name, value in runpy.run_path(argv[0], run_name="__main__").items():
        if name.startswith("test_"):  # as pytest would
            value()
    if dist.is_initialized():
        dist.barrier()
