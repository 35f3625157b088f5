"""The ranks that save or load together. A failure on one of them is an error on all."""

import contextlib
import json
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from torch_5d.core import mesh
from torch_5d.core.comm.rank_errors import Fault, any_failed, first_fault, raise_on_all_ranks
from torch_5d.model import ParallelModel, program_of, watched
from torch_5d.weights.errors import CheckpointError
from torch_5d.weights.safetensors_io import raw
from torch_5d.weights.tiled import as_tensor

_PATIENCE = 600, 7 * 86400  # seconds, at least and at most: one rank's disk may be far slower than another's
_CONNECTING = timedelta(seconds=120)  # All ranks start to connect together.

# A backend costs sockets and threads, so each world gets one.
_LINES: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


class Coordinator:
    """All ranks for a parallel model, and this process alone for any other."""

    def __init__(self, model: nn.Module, doing: str) -> None:
        self.doing, self.rank, self.size = doing, 0, 1
        self.fault: Exception | None = None
        self._line: Any = None
        self._agreed = False  # Until then a ValueError is about the arguments.
        if isinstance(model, ParallelModel):
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
            seconds = min(max(model.plan.timeout or 0, _PATIENCE[0]), _PATIENCE[1])
            self._model, self._timeout = model, timedelta(seconds=seconds)

    def __enter__(self) -> None:
        """A failure inside is kept for the next `agree` or `decide`."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if isinstance(error, CheckpointError) or (type(error) is ValueError and not self._agreed):
            self.fault = error
        elif isinstance(error, Exception):
            cause = str(error) if isinstance(error, OSError) else f"{type(error).__name__}: {error}"
            self.fault = CheckpointError(f"{self.doing} failed: {cause}.")
            self.fault.__cause__ = error
        return isinstance(error, Exception)

    def agree(self, *numbers: int) -> list[int]:
        """Raises any rank's fault, or returns the largest of each number. It starts every operation."""
        self._agreed = True
        if self.size == 1:
            if self.fault:
                raise self.fault
            return list(numbers)
        with watched(self._model, self.doing[0].lower() + self.doing[1:]):
            failed, largest = any_failed(self.fault, program_of(self._model).axes.device, numbers)
        if failed:
            raise_on_all_ranks(self.fault)
        self._line = self._connect()
        return largest

    def _connect(self) -> Any:
        """Training never uses this backend, and `destroy_process_group` does not end a save that does."""
        if (world := mesh.world()) not in _LINES:
            store = dist.PrefixStore("torch-5d/checkpoints", world.get_group_store())
            attempt = (store.add("attempts", 1) - 1) // self.size  # A failed one has left its addresses.
            fault = None
            try:
                fresh = dist.PrefixStore(str(attempt), store)
                line = dist.ProcessGroupGloo(fresh, self.rank, self.size, _CONNECTING)
            except RuntimeError as error:
                cause = str(error).splitlines()[0]
                fault = CheckpointError(
                    f"{self.doing} failed: the ranks cannot connect over gloo ({cause}). "
                    "Set GLOO_SOCKET_IFNAME to a network interface over which they reach each other."
                )
            raise_on_all_ranks(fault)
            _LINES[world] = line
        return _LINES[world]

    def decide(self, report: Any = None, act: Callable[[list[Any]], None] = lambda reports: None) -> None:
        """Rank 0 acts on all ranks' reports, which are JSON, unless one has a fault. Any thread may call."""
        own = self.fault and Fault.of(self.fault)
        if verdict := self._gather(own, report, act) if self.rank == 0 else self._ask(own, report):
            verdict.throw(self.fault)

    def _ask(self, fault: Any, report: Any) -> Fault | None:
        try:
            self._send([fault, report], 0)
            return Fault(*verdict) if (verdict := self._receive(0)) else None
        except RuntimeError as error:
            return self._lost(0, error)

    def _gather(self, fault: Any, report: Any, act: Callable[[list[Any]], None]) -> Fault | None:
        faults, reports = {0: fault}, {0: report}
        for rank in range(1, self.size):
            try:
                fault, reports[rank] = self._receive(rank)
                faults[rank] = fault and Fault(*fault)
            except RuntimeError as error:
                faults[rank] = self._lost(rank, error)
        if not (verdict := first_fault(faults)):
            with self:
                act(list(reports.values()))
            verdict = Fault.of(self.fault) if self.fault else None
        for rank in list(reports)[1:]:
            with contextlib.suppress(RuntimeError):  # The outcome stands, and the next collective misses it.
                self._send(verdict, rank)
        return verdict

    def _lost(self, rank: int, error: Exception) -> Fault:
        cause = f"rank {rank} died or is stuck ({str(error).splitlines()[0]})"
        return Fault.of(CheckpointError(f"{self.doing} failed: {cause}."), located=True)

    def _send(self, message: Any, rank: int) -> None:
        data = as_tensor(json.dumps(message).encode())
        for x in (torch.tensor([len(data)], device="cpu"), data):
            self._line.send([x], rank, 0).wait(self._timeout)

    def _receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.long, device="cpu")
        self._line.recv([length], rank, 0).wait(self._timeout)
        data = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self._line.recv([data], rank, 0).wait(self._timeout)
        return json.loads(bytes(raw(data)))


class Background(threading.Thread):
    """A save in progress. It is no daemon, so the process does not end before it does."""

    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(name="torch-5d save", daemon=False)
        self.work, self.future = work, Future[None]()
        self.future.set_running_or_notify_cancel()  # All ranks take part, so one cannot cancel.

    def run(self) -> None:
        try:
            self.work()
        except BaseException as error:
            self.future.set_exception(error)
        else:
            self.future.set_result(None)


def begin(model: nn.Module, verb: str, path: Any) -> Coordinator:
    """Waits for this process's save in the background, if there is one."""
    for thread in threading.enumerate():
        if isinstance(thread, Background) and thread is not threading.current_thread():
            thread.join()
    return Coordinator(model, f"{verb} {path}")


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or path == "":
        got = "empty" if isinstance(path, str) else f"a {type(path).__name__}"
        raise ValueError(f"path is {got}. Pass the name of a folder.")
    if "://" in os.fspath(path):
        raise ValueError(f"{path} is a URL. Use a folder on a file system that all ranks have mounted.")
    return Path(os.path.abspath(Path(path).expanduser()))
