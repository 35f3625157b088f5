"""Runs a job in this process, or on local ranks under torchrun's agent."""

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
from multiprocessing.queues import SimpleQueue
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from torch_5d.core.errors import PlanError
from torch_5d.train.errors import InputError, RunError
from torch_5d.train.job import Job
from torch_5d.train.loop import train

MAX_CPU_RANKS = 64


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


def run_here(job: Job) -> dict[str, Any]:
    """As one rank of torchrun's, or as a world of one."""
    if job.device == "cpu" and int(os.environ.get("WORLD_SIZE", 1)) > 1 and sys.platform == "linux":
        # An arriving message then does not preempt a computing rank. Threads started later inherit this.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    summary = train(job)
    dist.destroy_process_group()
    return summary


def run_on_local_ranks(job: Job, ranks: int) -> dict[str, Any]:
    # Forked ranks share this process's imports, which take each about 6 CPU seconds. CUDA cannot be forked.
    method = "fork" if job.device == "cpu" and sys.platform == "linux" else "spawn"
    failures = multiprocessing.get_context(method).SimpleQueue()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    # The agent logs a traceback for every failure, and a line for every rank that it ends.
    logging.disable(logging.ERROR)
    gc.freeze()  # Or each rank's first collection copies every page that it shares.
    try:
        with tempfile.TemporaryDirectory() as logs:
            return elastic_launch(_config(ranks, method, logs), _rank)(job, failures)[0]
    except SignalException as stop:
        if stop.sigval == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise RunError(f"Stopped by {stop.sigval.name}.") from None
    except ChildFailedError as failed:
        raise _cause(failed, failures) from None
    finally:
        logging.disable(logging.NOTSET)


def _config(ranks: int, method: str, logs: str) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=ranks,
        run_id="torch-5d",
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        start_method=method,
        logs_specs=DefaultLogsSpecs(log_dir=logs),
    )


def _rank(job: Job, failures: "SimpleQueue[Exception]") -> dict[str, Any]:
    logging.disable(logging.NOTSET)
    # Python's handler would wait for a collective to return, and the agent's own comes with a fork.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    try:
        return run_here(job)
    except (InputError, PlanError, RunError) as error:
        failures.put(error)
    except Exception:
        failures.put(RunError(f"Rank {os.environ['RANK']} failed.\n{traceback.format_exc()[-8000:]}"))
        # The cause may be a peer that was killed. The agent names the first death that it sees.
        time.sleep(1)
    sys.exit(1)


def _cause(failed: ChildFailedError, failures: "SimpleQueue[Exception]") -> Exception:
    """The first failure. Later ones are its peers, losing their connection."""
    rank, failure = failed.get_first_failure()
    if failure.exitcode == -signal.SIGINT:
        raise KeyboardInterrupt
    if failure.exitcode < 0:
        hint = " It may have run out of memory." if failure.exitcode == -signal.SIGKILL else ""
        return RunError(f"Rank {rank} was ended by {failure.signal_name()}.{hint}")
    return (
        RunError(f"Rank {rank} exited with status {failure.exitcode}.")
        if failures.empty()
        else failures.get()
    )
