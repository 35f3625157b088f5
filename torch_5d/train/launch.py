"""Runs work in this process, or on local ranks under torchrun's agent."""

import contextlib
import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from torch_5d.core.errors import PlanError
from torch_5d.train.errors import InputError, Interruption, RunError

MAX_CPU_RANKS = 64
GRACE_SECONDS = 600  # For the last step and its save, after SIGTERM.
T = TypeVar("T")


def choose_device(wanted: str | None, local_ranks: int) -> str:
    # Asking about CUDA starts its driver, which forked CPU ranks must not inherit.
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
    """As one rank of torchrun's, or as a world of one."""
    if device == "cpu" and int(os.environ.get("WORLD_SIZE", 1)) > 1 and sys.platform == "linux":
        # An arriving message then does not preempt a computing rank. Threads started later inherit this.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    result = work()
    if dist.is_initialized():
        dist.destroy_process_group()
    return result


def on_local_ranks(work: Callable[[], T], ranks: int, device: str, restarts: int = 0) -> T:
    """Rank 0's result. After an `Interruption` all ranks start anew, up to `restarts` times."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(GRACE_SECONDS))
    gc.freeze()  # Or each rank's first collection copies every page that it shares.
    # The agent's own restarts would hide each failure's cause, and repeat those that bad input causes.
    for restart in range(1, restarts + 1):
        try:
            return _attempt(work, ranks, device)
        except Interruption as error:
            print(f"warning: {error}\nRestart {restart} of {restarts}.", file=sys.stderr, flush=True)
    return _attempt(work, ranks, device)


def _attempt(work: Callable[[], T], ranks: int, device: str) -> T:
    # Forked ranks share this process's imports, which take each about 6 CPU seconds. CUDA cannot be forked.
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    failures = multiprocessing.get_context(method).SimpleQueue()
    # The agent logs a traceback for every failure, and a line for every rank that it ends.
    logging.disable(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory() as logs:
            return elastic_launch(agent_config(ranks, method, logs), _rank)(work, device, failures)[0]
    except SignalException as stop:
        if stop.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        stopped = f"Stopped by {stop.sigval.name}." if failures.empty() else str(failures.get())
        raise RunError(stopped) from None
    except ChildFailedError as failed:
        raise _cause(failed, failures) from None
    finally:
        logging.disable(logging.NOTSET)


def agent_config(ranks: int, method: str, logs: str, restarts: int = 0) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="torch-5d",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=restarts,
        start_method=method,
        logs_specs=DefaultLogsSpecs(log_dir=logs),
    )


def _rank(work: Callable[[], T], device: str, failures: "SimpleQueue[Exception]") -> T:
    logging.disable(logging.NOTSET)
    # Python's handler would wait for a collective to return, and the agent's own comes with a fork.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    try:
        return run_here(work, device)
    except (InputError, PlanError, RunError) as error:
        failure: Exception = error
    except Exception:
        failure = Interruption(f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()[-8000:]}")
    if failures.empty():  # Only the first is read, and a full pipe would block.
        failures.put(failure)
    if isinstance(failure, Interruption):
        time.sleep(
            1
        )  # The cause may be a peer that was killed. The agent names the first death that it sees.
    sys.exit(1)


def _cause(failed: ChildFailedError, failures: "SimpleQueue[Exception]") -> Exception:
    """The first failure. Later ones are its peers, losing their connection."""
    rank, failure = failed.get_first_failure()
    if failure.exitcode == -signal.SIGINT:
        raise KeyboardInterrupt
    if failure.exitcode < 0:
        hint = " It may have run out of memory." if failure.exitcode == -signal.SIGKILL else ""
        return Interruption(f"Rank {rank} was ended by {failure.signal_name()}.{hint}")
    if not failures.empty():
        return failures.get()
    # A rank that gives up on a hung job leaves the reason in the agent's error file.
    recorded: Any = failure.message
    reason = f" {recorded['message']}" if isinstance(recorded, dict) else ""
    return Interruption(f"Rank {rank} exited with status {failure.exitcode}.{reason}")
