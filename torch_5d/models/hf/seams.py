"""Functions of a family's modeling file that we answer for while a block runs, as we do for its attention.

They are that file's globals, so they are replaced only while some block runs, and other threads' calls pass.
"""

import contextlib
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from torch_5d.context.tokens import Tokens
from torch_5d.core.mesh import Axis


@dataclass
class Situation:
    """How the block runs."""

    attention: Callable[..., Any] | None = None
    tokens: Tokens | None = None  # None for whole rows of one document each
    stand_in: bool = False  # Each token is to be alone, so that a trial sees where else tokens meet.
    trial: bool = False  # Weights are random and in fp32, which fast kernels may refuse.
    tp: Axis | None = None  # None in trials
    observer: Callable[..., None] | None = None  # is told of each scan and convolution
    packed: bool = False  # whether a row may have several documents
    keys: Callable[..., Any] | None = None  # answers an indexer that lays its keys out


Handler = Callable[..., Any]  # takes the `Seam`, the `Situation`, and then the call's arguments


class _Thread(threading.local):
    """Not a ContextVar, which Dynamo cannot trace."""

    def __init__(self) -> None:
        self.situation: Situation | None = None


_thread, _lock = _Thread(), threading.Lock()
_users: Counter[tuple[str, str]] = Counter()


def situation() -> Situation | None:
    return _thread.situation


def enter(now: Situation | None) -> None:
    _thread.situation = now


class Seam:
    def __init__(self, function: Callable[..., Any], handler: Handler, place: tuple[str, str]) -> None:
        self.function, self.handler, self.place = function, handler, place

    @staticmethod
    def at(file: str, name: str) -> "Seam":
        return vars(sys.modules[file])[name]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _thread.situation is None:
            return self.function(*args, **kwargs)
        return self.handler(self, _thread.situation, *args, **kwargs)


class Seams:
    """Those that the files of a model's classes have, of `handlers`, whose keys are patterns of names."""

    def __init__(self, model: nn.Module, handlers: Mapping[str, Handler]) -> None:
        kinds = {base for kind in set(map(type, model.modules())) for base in kind.__mro__}
        files = {kind.__module__ for kind in kinds if not kind.__module__.startswith("torch.")}
        self.handlers = {
            (file, name): handler
            for file in files & sys.modules.keys()
            for name, value in vars(sys.modules[file]).items()
            for pattern, handler in handlers.items()
            if callable(value) and re.fullmatch(pattern, name)
        }

    def __bool__(self) -> bool:
        return bool(self.handlers)

    @contextlib.contextmanager
    def open(self, now: Situation) -> Iterator[None]:
        outer, _thread.situation = _thread.situation, now
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)
            _thread.situation = outer

    def _count(self, step: int) -> None:
        with _lock:
            for (file, name), handler in self.handlers.items():
                table = vars(sys.modules[file])
                _users[file, name] += step
                if isinstance(table[name], Seam) != bool(_users[file, name]):
                    table[name] = (
                        Seam(table[name], handler, (file, name)) if step > 0 else table[name].function
                    )
