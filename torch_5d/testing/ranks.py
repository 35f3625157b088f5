"""Runs a function on CPU ranks forked from this process, so that nothing is imported or pickled for them."""

import contextlib
import gc
import importlib
import importlib.util
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_5d.core import compat
from torch_5d.core.errors import PlanError

T = TypeVar("T")
_TORCHRUNS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


class RankFailure(RuntimeError):
    """A rank raised something other than a `PlanError`, died or hung."""


def on_ranks(ranks: int, work: Callable[[], T], seconds: float) -> list[T]:
    """Each rank's result. At the first failure, or after `seconds`, the others are ended."""
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory(prefix="torch-5d-check-") as name:
        folder = Path(name)
        processes = [fork.Process(target=_rank, args=(rank, ranks, work, folder)) for rank in range(ranks)]
        try:
            for process in processes:
                process.start()
            _join(processes, folder, seconds)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(ranks)]


def _join(processes: list[Any], folder: Path, seconds: float) -> None:
    running, deadline = {p.sentinel: rank for rank, p in enumerate(processes)}, time.monotonic() + seconds
    while running:
        if time.monotonic() > deadline:
            raise RankFailure(f"Ranks {sorted(running.values())} had not finished after {seconds:g} seconds.")
        ended = [running.pop(sentinel) for sentinel in wait(list(running), timeout=1)]
        for rank in ended:
            processes[rank].join()
        if failed := {rank: code for rank in ended if (code := processes[rank].exitcode)}:
            rank = min(failed, key=failed.__getitem__)
            if failed[rank] < 0 or not (errors := sorted(folder.glob("error-*"))):
                raise RankFailure(f"Rank {rank} died with status {failed[rank]}. See its output on stderr.")
            raise pickle.loads(errors[0].read_bytes())  # Later ones are its peers, losing their connection.


def _rank(rank: int, ranks: int, work: Callable[[], Any], folder: Path) -> None:
    try:
        _join_world(rank, ranks, folder)
        (folder / str(rank)).write_bytes(pickle.dumps(work()))
        dist.barrier()
    except BaseException as error:
        text = f"Rank {rank} failed.\n{traceback.format_exc()[-6000:].rstrip()}"
        sent = PlanError(str(error)) if isinstance(error, PlanError) else RankFailure(text)
        (folder / str(rank)).write_bytes(pickle.dumps(sent))
        (folder / str(rank)).rename(folder / f"error-{time.time_ns()}")
        os._exit(1)


def _join_world(rank: int, ranks: int, folder: Path) -> None:
    gc.freeze()  # Or the first collection copies every page that it shares.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)  # Thread pools do not survive a fork.
    torch.set_grad_enabled(True)
    torch.set_default_device(None)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # An arriving message then preempts no rank.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    for name in _TORCHRUNS:
        os.environ.pop(name, None)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    compat.forget_process_groups()
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=ranks)


def can_fork() -> bool:
    """torch refuses a backward pass in the child of a process that has run one on a machine with a GPU."""
    if "fork" not in multiprocessing.get_all_start_methods():
        raise PlanError("The check forks its ranks, which this system cannot. Run it on Linux or macOS.")
    try:
        on_ranks(1, lambda: torch.ones(1, requires_grad=True).sum().backward(), 60)
    except RankFailure:
        return False
    return True


def in_fresh_process(work: Callable[[], T]) -> T:
    """For a process that cannot fork ranks itself."""
    pickler = importlib.import_module("cloudpickle") if importlib.util.find_spec("cloudpickle") else pickle
    try:
        sent = pickler.dumps(work)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise PlanError(
            "This process has started autograd's GPU threads, so the check needs a fresh one, and cannot "
            f"send the model there: {error}. Install cloudpickle, or run the check before any backward pass."
        ) from None
    with tempfile.TemporaryDirectory(prefix="torch-5d-check-") as folder:
        (path := Path(folder, "work")).write_bytes(sent)
        command = [sys.executable, "-c", f"import {__name__} as ranks; ranks.serve()", str(path)]
        if status := subprocess.call(command, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}):
            raise RankFailure(f"The check's process ended with status {status}.")
        result = pickle.loads(path.read_bytes())
    if isinstance(result, PlanError):
        raise result
    return result


def serve() -> None:
    path = Path(sys.argv[1])
    try:
        result = pickle.loads(path.read_bytes())()
    except PlanError as error:
        result = error
    path.write_bytes(pickle.dumps(result))
