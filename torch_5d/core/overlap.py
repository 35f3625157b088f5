"""Two pieces of work that take turns, so that one computes while the other's messages travel.

`run_overlapped` runs them as two threads, of which one runs at a time. They switch only in
`yield_to_peer`, so the order of all operations, collectives included, is the same on every rank and run.
"""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_5d.core import compat

_thread = threading.local()  # .turn is (turns, side) while this thread runs one side of a pair


def run_overlapped(first: Callable[[], object], second: Callable[[], object]) -> None:
    """Runs both to their ends, `first` first, and raises the error of whichever fails.

    `first` runs on this thread. `second` gets a thread only if `first` yields, with this thread's grad
    mode, autocast, device, stream and dispatch modes. Neither sees the other draw or seed random numbers
    between its turns, and the generators are then left as `first` left them.
    """
    turns = _Turns(second)
    try:
        with turns.running(0):
            first()
    except BaseException as error:
        turns.error = turns.error or error
    turns.finish()


def yield_to_peer() -> None:
    """Lets the other side of the pair run until it yields back or ends. Outside a pair it does nothing."""
    if turn := getattr(_thread, "turn", None):
        turns, side = turn
        turns.switch(side)


def accelerator() -> Any:
    """The module of the accelerator that this process uses (`torch.cuda`, ...), or None."""
    device = torch.accelerator.current_accelerator()
    module = torch.get_device_module(device) if device else None
    return module if module and getattr(module, "is_initialized", bool)() else None


class _Abandoned(BaseException):
    """Unwinds one side of a pair after the other has failed."""


class _Turns:
    def __init__(self, second: Callable[[], object]) -> None:
        self.second = second
        # Read now: a switch comes from inside autograd functions, where grad mode is off.
        self.settings = _Settings()
        self.thread: threading.Thread | None = None
        self.turns: list[threading.Semaphore] = []
        self.ended = False  # one side has
        self.error: BaseException | None = None

    @contextlib.contextmanager
    def running(self, side: int) -> Iterator[None]:
        outer, _thread.turn = getattr(_thread, "turn", None), (self, side)
        try:
            # Else an accelerator's backward runs on autograd's own thread, which both sides would share.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _thread.turn = outer

    def switch(self, side: int) -> None:
        if self.ended:
            return
        with self.settings.own_generators():
            if self.thread is None:
                self.turns = [threading.Semaphore(0), threading.Semaphore(0)]
                self.thread = threading.Thread(
                    target=self.settings.variables.run, args=(self.run_second,), daemon=True
                )
                self.thread.start()
            else:
                self.turns[1 - side].release()
            self.turns[side].acquire()
        if self.error:
            raise _Abandoned

    def run_second(self) -> None:
        try:
            with self.settings.applied(), self.running(1):
                self.second()
        except BaseException as error:
            self.error = self.error or error
        self.ended = True
        self.turns[0].release()

    def finish(self) -> None:
        """Runs what is left of the second side, once the first has ended."""
        self.ended = True
        if self.thread:
            with self.settings.own_generators():
                self.turns[1].release()
                self.thread.join()
        if self.error:
            raise self.error
        if not self.thread:
            self.second()


class _Settings:
    """What torch keeps for each thread."""

    def __init__(self) -> None:
        self.accelerator = accelerator()
        self.stream = torch.accelerator.current_stream() if self.accelerator else None
        self.grad, self.inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        kinds = ["cpu", self.stream.device.type] if self.stream else ["cpu"]
        self.autocast = {k: torch.get_autocast_dtype(k) for k in kinds if torch.is_autocast_enabled(k)}
        self.autocast_cache = torch.is_autocast_cache_enabled()
        self.modes = compat.thread_modes()
        self.variables = contextvars.copy_context()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        if self.stream:
            torch.accelerator.set_device_index(self.stream.device_index)
            torch.accelerator.set_stream(self.stream)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=self.autocast_cache))
            compat.push_modes(self.modes)
            stack.callback(compat.pop_modes, self.modes)
            yield

    @contextlib.contextmanager
    def own_generators(self) -> Iterator[None]:
        """Generators belong to the process, and a recomputation on the other side sets them."""
        states = [(module, module.get_rng_state()) for module in (torch, self.accelerator) if module]
        try:
            yield
        finally:
            for module, state in states:
                module.set_rng_state(state)
