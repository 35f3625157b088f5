"""Ends a job that hangs, and says who is at fault.

A job hangs when a rank has waited for others in one of our calls for the timeout, and no rank has advanced
meanwhile. So neither a pause on all ranks nor work after training is a hang.

Each rank has two threads. The clock looks at the rank and never blocks. The courier talks to the store,
which may block for ever, and only if no call has ended since it last woke.
"""

import atexit
import contextlib
import os
import re
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import get_error_handler

from torch_5d.core.comm.consistency import job_store
from torch_5d.core.comm.rank_errors import RankError
from torch_5d.core.comm.waits import RECORD, Wait, Waits
from torch_5d.core.mesh import world
from torch_5d.health import flight_recorder, rank_state
from torch_5d.health.hang_report import where
from torch_5d.health.rank_state import RankState
from torch_5d.health.state_exchange import StateExchange

TICK = 0.25
_GLOO = re.compile(r"gloo[/\\]transport|pair closure")  # gloo raises plain RuntimeErrors

# One for each world, since the models of a job share its ranks.
_WATCHES: "weakref.WeakKeyDictionary[dist.ProcessGroup, Watchdog]" = weakref.WeakKeyDictionary()


def watchdog_of_world(device: torch.device) -> "Watchdog | None":
    if (store := job_store()) is None:
        return None
    if world() not in _WATCHES:
        _WATCHES[world()] = Watchdog(StateExchange(store, dist.get_rank(), dist.get_world_size()), device)
    return _WATCHES[world()]


class Watchdog:
    def __init__(self, exchange: StateExchange, device: torch.device) -> None:
        self.exchange, self.waits, self._world = exchange, Waits(device), weakref.ref(world())
        self._call, self._inside, self._timeout = "parallelize", False, float("inf")
        self._thread, self._ended = threading.get_ident(), 0
        self._device_work: Any = None  # an accelerator's stream during a call, and an event after it
        self._clock = self._since = 0.0  # It stands still while the process does.
        self._overdue = False
        self._asking: float | None = None  # since when the courier has had no answer from the store
        self._store_gone = False
        self._failure: RankState | None = None  # where a collective raised
        self._verdict: str | None = None
        self._ending = False
        self._stop, self._wake, self._judged = threading.Event(), threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=target, name="torch-5d watch", daemon=True)
            for target in (self._keep_time, self._keep_in_touch)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.close)

    def close(self) -> None:
        """A thread that returns from torch's C++ while the interpreter shuts down aborts the process."""
        self._stop.set()
        self._wake.set()
        for thread in self._threads:
            thread.join(1)

    @contextlib.contextmanager
    def during(self, call: str, timeout: float) -> Iterator[None]:
        """One of our calls, in which a wait counts towards the timeout."""
        if self._inside:
            yield
            return
        device = self.waits.device
        stream = None if device.type == "cpu" else torch.accelerator.current_stream(device)
        self._call, self._timeout, self._thread = call, timeout, threading.get_ident()
        self._inside, self._device_work = True, stream
        self.waits.count += 1
        token = RECORD.set(self.waits)
        event = None
        try:
            yield
            if self._ending:  # A rank that was woken has let this call end, but the verdict stands.
                self._judged.wait()
            event = None if stream is None else stream.record_event()
        except RuntimeError as error:
            if isinstance(error, dist.DistError) or _GLOO.search(str(error)):
                raise RankError(self._explain(error)) from error
            raise
        finally:
            RECORD.reset(token)
            self._inside, self._device_work, self._ended = False, event, self._ended + 1
            self.waits.count += 1

    def _explain(self, error: Exception) -> str:
        if self._ending:  # Another rank has read the verdict and ended first.
            self._judged.wait()
        if self._failure is None:
            frames, trace = list[FrameType](), error.__traceback__
            while trace:
                frames.insert(0, trace.tb_frame)
                trace = trace.tb_next
            failure = self._state_at(frames, self.waits.failed)
            failure.wait, failure.line = failure.wait or "a collective", ""
            self._failure = failure
            # At once, because a launcher that has seen a rank die ends the others within moments.
            _say(f"A collective failed on {where([failure])}")
            self._wake.set()
            self._judged.wait(4 * self.exchange.grace)
        return self._verdict or self._without_store("A collective has failed.")

    def _note(self) -> RankState:
        state = self._failure or self._state_at(rank_state.stack(self._thread), self.waits.now)
        state.idle = self._clock - self._since
        return state

    def _state_at(self, frames: list[FrameType], mark: Wait | None) -> RankState:
        place = f"in {self._call}{rank_state.action(frames)}" if self._inside else f"after {self._call}"
        wait, peers = rank_state.marked(mark) if mark else (rank_state.raw_collective(frames), [])
        if not self._device_waits():
            return RankState(self.exchange.rank, place, wait, peers, "" if wait else rank_state.line(frames))
        seen = flight_recorder.progress()
        state = RankState(self.exchange.rank, place, wait or seen.unfinished or "a kernel", peers)
        state.in_kernel = not self.waits.holds_device()
        state.completed, state.next_group = seen.completed, seen.next_group
        return state

    def _device_waits(self) -> bool:
        work = self._device_work
        return work is not None and not work.query()

    def _waiting(self) -> bool:
        if self.waits.now is not None or self._device_waits():
            return True
        return self._inside and bool(rank_state.raw_collective(rank_state.stack(self._thread)))

    def _running(self) -> bool:
        return not self._stop.is_set() and dist.is_initialized() and self._world() is dist.group.WORLD

    def _keep_time(self) -> None:
        if self.waits.device.type != "cpu":
            torch.accelerator.set_device_index(self.waits.device)
        last, count, waiting = time.monotonic(), -1, False
        while not self._stop.wait(TICK) and self._running():
            now = time.monotonic()
            self._clock, last = self._clock + min(now - last, 4 * TICK), now
            if count != self.waits.count:
                count, waiting, self._since = self.waits.count, self.waits.now is not None, self._clock
            elif self._waiting() != waiting:
                waiting, self._since = not waiting, self._clock
            self._overdue = waiting and self._clock - self._since >= self._timeout
            asking = self._asking
            blocked = asking is not None and self._clock - asking > 2.5 * self.exchange.grace
            if self._overdue and (self._store_gone or blocked) and self._failure is None:
                _say(text := self._without_store(self._cause()))
                _end(text)

    def _keep_in_touch(self) -> None:
        if self.waits.device.type != "cpu":
            torch.accelerator.set_device_index(self.waits.device)
        ended, last = self._ended, time.monotonic()
        try:
            while self._verdict is None:
                self._wake.wait(self.exchange.period)
                self._wake.clear()
                if not self._running():
                    break
                stalled, ended = ended == self._ended, self._ended
                # A stopped rank wakes into its step, and must read the verdict before the rest end.
                resumed, last = time.monotonic() - last > self.exchange.period + 1, time.monotonic()
                if stalled or resumed or self._failure:
                    self._asking = self._clock
                    self._poll()
                    self._asking = None
        except (RuntimeError, OSError):
            self._store_gone = True
        finally:
            self._judged.set()
            self.exchange.close()

    def _poll(self) -> None:
        news = self.exchange.listen(self._note)
        if news is None and (self._failure or self._overdue):
            self.exchange.ask(self._note, self._cause(), 0 if self._failure else self._timeout)
            news = self.exchange.listen(self._note)
        if news is None:
            return
        self._ending, judge = self._failure is None, news["judge"] == self.exchange.rank
        self._verdict = text = news["text"]
        if self._ending:  # Before any rank ends, and its launcher ends this one.
            _say(text if judge else text.partition("\n")[0])
        with contextlib.suppress(RuntimeError):
            self.exchange.leave(news)
        if self._ending:
            _end(text)

    def _cause(self) -> str:
        if self._failure:
            return "A collective has failed."
        return f"No rank has advanced for {self._timeout:g} s (Plan.timeout)."

    def _without_store(self, cause: str) -> str:
        gone = f"{self.exchange.host} is dead, stopped by a signal, or cut off"
        head = f"The job's store does not answer, so {gone}."
        return f"{head} {cause}\n  {where([self._note()])}"


def _say(text: str) -> None:
    """Past `sys.stderr`, whose lock the stuck thread may hold."""
    with contextlib.suppress(OSError):
        os.write(2, f"torch-5d: {text}\n".encode(errors="replace"))


def _end(verdict: str) -> None:
    """Nothing can raise an exception in a thread that waits inside a collective."""
    try:
        if os.environ.get("TORCHELASTIC_ERROR_FILE"):  # torchrun shows it in its summary
            try:
                raise RankError(verdict)
            except RankError as error:
                get_error_handler().record_exception(error)
        flush = threading.Thread(target=sys.stdout.flush, daemon=True)
        flush.start()
        flush.join(1)
    finally:
        os._exit(1)
