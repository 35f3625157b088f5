"""Selective activation checkpointing: saves the results that are expensive to compute again.

A recomputed block runs twice, first without a graph and then with one. Matmuls, attention and
reductions pass through `save_or_reuse`, so under `using_saved` the second run reuses the first's results,
and only cheap work is done again: norms, element-wise functions and MLA's up-projections.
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
        self.recomputing = False

    def take(self) -> tuple[Any, ...]:
        """Gives the results up until `restore`. None stands for one that has been changed in place."""
        results, self.results = self.results, deque()
        return tuple(result if _versions(result) == versions else None for result, versions in results)

    def restore(self, results: tuple[Any, ...]) -> None:
        self.results = deque((x, [] if x is None else _versions(x)) for x in results)


_SAVED: ContextVar[SavedResults | None] = ContextVar("saved_results", default=None)


@contextlib.contextmanager
def using_saved(saved: SavedResults | None) -> Iterator[None]:
    """Fills `saved` in the forward pass, and reads from it in the recomputation."""
    token = _SAVED.set(saved)
    try:
        yield
    finally:
        _SAVED.reset(token)
        if saved is not None:
            saved.recomputing = True


def is_using_saved() -> bool:
    return _SAVED.get() is not None


def _versions(result: Tensor | tuple[Tensor, ...]) -> list[int]:
    return [compat.version(x) for x in (result if isinstance(result, tuple) else (result,))]


def save_or_reuse(compute: Callable[[], T]) -> T:
    """`compute()`, or its saved result. For use in the forward of an `autograd.Function`."""
    saved = _SAVED.get()
    if saved is None:
        return compute()
    if saved.recomputing:
        result, versions = saved.results.popleft()
        # The model may have changed the result in place, as `relu_` does.
        return result if result is not None and _versions(result) == versions else compute()
    result = compute()
    saved.results.append((result, _versions(result)))
    return result
