"""Selective recomputation: a tape of the results that are dear to compute again.

A recomputed block runs twice, first without a graph and then with one. Matmuls, attention and
reductions pass through `save_or_reuse`, so under a tape the second run takes their results from the first,
and only the cheap element-wise work is done again.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from torch_5d.core import compat

T = TypeVar("T", bound=Tensor | tuple[Tensor, ...])


class SavedResults:
    def __init__(self) -> None:
        self.results: deque[tuple[Any, list[int]]] = deque()
        self.replaying = False


_SAVED: ContextVar[SavedResults | None] = ContextVar("tape", default=None)


@contextlib.contextmanager
def using_saved(tape: SavedResults | None) -> Iterator[None]:
    """Records on `tape` the first time, and replays it the second."""
    token = _SAVED.set(tape)
    try:
        yield
    finally:
        _SAVED.reset(token)
        if tape is not None:
            tape.replaying = True


def is_using_saved() -> bool:
    return _SAVED.get() is not None


def _versions(result: Tensor | tuple[Tensor, ...]) -> list[int]:
    return [compat.version(x) for x in (result if isinstance(result, tuple) else (result,))]


def save_or_reuse(compute: Callable[[], T]) -> T:
    """`compute()`, or its result on the tape. For use in the forward of an `autograd.Function`."""
    tape = _SAVED.get()
    if tape is None:
        return compute()
    if tape.replaying:
        result, versions = tape.results.popleft()
        # The model may have changed the result in place, as `relu_` does.
        return result if _versions(result) == versions else compute()
    result = compute()
    tape.results.append((result, _versions(result)))
    return result
