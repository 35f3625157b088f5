"""Runs work in this process, or on local ranks that listen on loopback alone.

torchrun's agent is not used for local ranks: its stores listen on every interface, and it unpickles what
they hold.
"""

import contextlib
import functools
import gc
import json
import os
import pickle
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.multiprocessing

from torch_5d.core.comm.rendezvous import use_loopback
from torch_5d.core.errors import PlanError
from torch_5d.recipe.errors import InputError, Interruption, RunError
from torch_5d.train.stopping import deferring_sigterm

MAX_CPU_RANKS = 64
GRACE_SECONDS = 600  # For the last step and its save, after SIGTERM.
_FAILING_SECONDS = 5  # For the other ranks to end, after one has failed.
_LOOPBACK = "127.0.0.1"
T = TypeVar("T")


def choose_device(wanted: str | None, local_ranks: int) -> str:
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    device = wanted or ("cuda" if gpus else "cpu")
    if device == "cuda" and local_ranks > gpus:
        raise InputError(
            f"{local_ranks} ranks need a GPU each, and {gpus} are here. Use fewer, or --device cpu."
        )
    if device == "cpu" and local_ranks > MAX_CPU_RANKS:
        raise InputError(f"A machine runs at most {MAX_CPU_RANKS} CPU ranks, not {local_ranks}.")
    return device


def run_here(work: Callable[[], T], device: str) -> T:
    """As one rank of a launcher's, or as a world of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        use_loopback()
    elif device == "cpu" and sys.platform == "linux":
        # An arriving message then does not preempt a computing rank. Threads started later inherit this.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    result = work()
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def on_local_ranks(work: Callable[[], T], ranks: int, device: str) -> T:
    """Rank 0's result."""
    gc.freeze()  # Or each rank's first collection copies every page that it shares.
    with deferring_sigterm(True) as signalled, tempfile.TemporaryDirectory(prefix="torch-5d-") as name:
        folder = Path(name)
        (folder / "result").write_bytes(pickle.dumps(None))  # For work that becomes another program.
        with _started(work, ranks, device, folder) as processes:
            failed = _supervise(processes, signalled)
        if failed is not None:
            cause = _cause(failed, processes[failed].exitcode or 0, folder, signalled())
            raise RunError(str(cause)) if signalled() and isinstance(cause, Interruption) else cause
        result: T = pickle.loads((folder / "result").read_bytes())
        return result


def with_restarts(attempt: Callable[[], T], restarts: int) -> T:
    """After an `Interruption` it is made anew, up to `restarts` times."""
    for restart in range(1, restarts + 1):
        try:
            return attempt()
        except Interruption as error:
            print(f"warning: {error}\nRestart {restart} of {restarts}.", file=sys.stderr, flush=True)
    return attempt()


def start_method(device: str) -> str:
    """Forked ranks share this process's imports, which take each about 6 CPU seconds.

    Where a GPU is visible, those imports have started CUDA's driver, which a forked process cannot use. Even
    a CPU rank would, since optimizers ask whether a CUDA graph is being captured.
    """
    return (
        "fork" if device == "cpu" and sys.platform == "linux" and not torch.cuda.device_count() else "spawn"
    )


@contextlib.contextmanager
def _started(work: Callable[[], Any], ranks: int, device: str, folder: Path) -> Iterator[list[BaseProcess]]:
    """The ranks and their store, neither of which outlives this."""
    # A TCPStore binds every interface, whatever host it is given, unless it gets a socket.
    with socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN) as listener:
        port, method = listener.getsockname()[1], start_method(device)
        if method == "spawn":
            # As an argument, a tokenizer would fill the pipe, and the ranks would import one after another.
            (path := folder / "work").write_bytes(pickle.dumps(work))
            work = functools.partial(_do_pickled, path)
        context = torch.multiprocessing.start_processes(
            _rank, (work, ranks, device, port, folder), ranks, join=False, start_method=method
        )
        assert context is not None
        try:
            # Only now, since its thread must not be forked.
            store = dist.TCPStore(
                _LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            yield context.processes
            del store
        finally:
            for process in context.processes:
                process.kill()
            for process in context.processes:
                process.join()


def _do_pickled(path: Path) -> Any:
    return pickle.loads(path.read_bytes())()


def _supervise(processes: Sequence[BaseProcess], signalled: Callable[[], bool]) -> int | None:
    """Returns the rank that failed first, if any, once all have ended or their time is up."""
    running = dict(enumerate(processes))
    failed: int | None = None
    deadline, asked = float("inf"), False
    while running and time.monotonic() < deadline:
        time.sleep(0.02)
        ended = {rank: code for rank, process in running.items() if (code := process.exitcode) is not None}
        running = {rank: process for rank, process in running.items() if rank not in ended}
        if failed is None and any(ended.values()):
            failed = min((rank for rank in ended if ended[rank]), key=ended.__getitem__)  # A signal first.
            deadline = min(deadline, time.monotonic() + _FAILING_SECONDS)
        if not asked and (failed is not None or signalled()):
            asked, deadline = True, min(deadline, time.monotonic() + GRACE_SECONDS)
            for process in running.values():
                assert process.pid is not None
                for number in (signal.SIGTERM, signal.SIGCONT):  # A stopped rank would not get it.
                    os.kill(process.pid, number)
    return min(running, default=None) if failed is None else failed


def _rank(rank: int, work: Callable[[], Any], ranks: int, device: str, port: int, folder: Path) -> None:
    # Python's handler would wait for a collective to return, and the launcher's own comes with a fork.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    use_loopback()
    os.environ.update(_environment(rank, ranks, port, folder))
    try:
        result = run_here(work, device)
        if rank == 0:
            (folder / "result").write_bytes(pickle.dumps(result))
        return
    except (InputError, PlanError, RunError) as error:
        failure: Exception = error
    except Exception:
        failure = Interruption(f"Rank {rank} failed.\n{traceback.format_exc()[-8000:]}")
    (draft := folder / f"draft-{rank}").write_bytes(pickle.dumps(failure))
    draft.rename(folder / f"failure-{time.time_ns()}")
    if isinstance(failure, Interruption):
        time.sleep(1)  # The cause may be a peer that was killed, and the first death is the one named.
    sys.exit(1)


def _environment(rank: int, ranks: int, port: int, folder: Path) -> dict[str, str]:
    """What torchrun sets on one node, and what keeps torch from opening a store of its own."""
    values = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "GROUP_RANK": 0,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        "TORCHELASTIC_ERROR_FILE": folder / f"error-{rank}.json",
        "DCP_USE_PREFIX_STORE": 1,  # For the process that `torch.distributed.checkpoint` saves in.
    }
    return {name: str(value) for name, value in values.items()}


def _cause(rank: int, status: int, folder: Path, signalled: bool) -> BaseException:
    """The first failure. Later ones are its peers, losing their connection."""
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    if status < 0 and not signalled:
        hint = " It may have run out of memory." if status == -signal.SIGKILL else ""
        name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
        return Interruption(f"Rank {rank} was ended by {name}.{hint}")
    if failures := sorted(folder.glob("failure-*")):
        failure: Exception = pickle.loads(failures[0].read_bytes())
        return failure
    if signalled:
        return RunError("Stopped by SIGTERM.")
    # A rank that gives up on a hung job leaves the reason in its error file.
    recorded = folder / f"error-{rank}.json"
    reason = f" {json.loads(recorded.read_text())['message']['message']}" if recorded.is_file() else ""
    return Interruption(f"Rank {rank} exited with status {status}.{reason}")
