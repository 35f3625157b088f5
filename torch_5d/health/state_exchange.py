"""The watchdogs' exchange: through the job's store, one rank asks for all states and publishes a verdict.

The store holds a numbered list of news, and a rank polls only for the next item. An item opens a request,
or closes one: with a verdict, or with the seconds to wait before asking again.
"""

import contextlib
import dataclasses
import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_5d.core.comm.consistency import REQUESTS
from torch_5d.health.hang_report import silent, verdict
from torch_5d.health.rank_state import RankState


class StateExchange:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.period = max(0.25, size / REQUESTS)  # seconds between a rank's polls
        self.grace = 1.5 + 2 * self.period  # for answers to come in
        self.host, self._line = "its host", None
        base = getattr(store, "underlying_store", store)
        while isinstance(base, dist.PrefixStore):
            base = base.underlying_store
        if isinstance(base, dist.TCPStore):
            store = store.clone()  # A connection serves one request at a time, and the job's may be blocked.
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
                # torch logs a backtrace if it polls a store that is gone, as when rank 0 just ends first.
                self.host, self._line = "rank 0", socket.create_connection((base.host, base.port))
        number = store.add(f"torch_5d/watchdogs/{rank}", 1)
        self.store: Any = dist.PrefixStore(f"torch_5d/watchdog/{number}", store)
        self.store.set(f"process/{rank}", json.dumps([*_family(), os.getpid()]))
        self._next, self._open, self._quiet_until = 0, False, 0.0

    def listen(self, state: Callable[[], RankState]) -> dict[str, Any] | None:
        """Answers requests for this rank's state. Returns the verdict, once there is one."""
        if self._line and _closed(self._line):
            raise ConnectionError("The store's host has closed it.")
        while self.store.check([key := f"news/{self._next}"]):
            news = json.loads(self.store.get(key))
            if "text" in news:
                return news
            if "asker" in news:
                self.store.append(f"states/{self._next}", json.dumps(dataclasses.astuple(state())) + "\n")
                self.store.add(f"answers/{self._next}", 1)
            # If the asker dies, another may ask.
            self._quiet_until = time.monotonic() + news.get("again", 2 * self.grace)
            self._next, self._open = self._next + 1, "asker" in news
        return None

    def ask(self, state: Callable[[], RankState], cause: str, idle: float) -> None:
        """Asks for all states, unless another rank does. No fault if any has advanced within `idle` s."""
        number, opening = self._next, json.dumps({"asker": self.rank})
        if time.monotonic() < self._quiet_until and (idle or self._open):
            return
        if self.store.compare_set(f"news/{number}", "", opening) != opening.encode():
            return
        self.listen(state)
        for _ in range(int(self.grace / 0.05)):  # Counted, since the whole job may be suspended meanwhile.
            if self.store.add(f"answers/{number}", 0) == self.size:
                break
            time.sleep(0.05)
        states = [RankState(*json.loads(line)) for line in self.store.get(f"states/{number}").splitlines()]
        early = idle - min(one.idle for one in (*states, state()))
        news: dict[str, Any] = {"again": min(early, 10 * self.grace)}
        if early <= 0:
            text, gone = verdict(states, self.size, cause), silent(states, self.size)
            news = {"text": text, "judge": self.rank, "present": len(states), "silent": gone[:16]}
        self.store.compare_set(f"news/{number + 1}", "", json.dumps(news))

    def leave(self, news: dict[str, Any]) -> None:
        """Returns when this rank may end without keeping the verdict from another."""
        for rank in news["silent"]:
            if abs(rank - self.rank) < 16 and self.store.check([f"process/{rank}"]):
                _wake(*json.loads(self.store.get(f"process/{rank}")))
        self.store.add("left", 1)
        deadline = time.monotonic() + self.grace
        time.sleep(self.period + 0.25)
        while self.rank == 0 and self.store.add("left", 0) < news["present"] and time.monotonic() < deadline:
            time.sleep(0.02)

    def close(self) -> None:
        self.store = None
        if self._line:
            self._line.close()


def _closed(line: socket.socket) -> bool:
    """The store never writes to a client that has asked nothing."""
    poll = select.poll()
    poll.register(line, select.POLLIN)
    return bool(poll.poll(0))


def _family() -> list[Any]:
    return [socket.gethostname(), os.getppid()]


def _wake(host: str, parent: int, pid: int) -> None:
    """A stopped rank could neither read the verdict nor obey its launcher's SIGTERM."""
    if [host, parent] == _family():
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGCONT)
