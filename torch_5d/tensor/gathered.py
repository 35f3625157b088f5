"""Modules that a rank runs on more than its own tokens or features, and of whose result it keeps its part.

That is exact for any module, and saves nothing there. It serves those that cannot be cut.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import compat
from torch_5d.core.comm import autograd_collectives
from torch_5d.core.shard_spec import ShardSpec

_ORIGINAL = "before_cutting"


class Span(NamedTuple):
    """More tokens than a rank's own. Both functions pass on a tensor that is not [rows, tokens, ...]."""

    gather: Callable[[Tensor], Tensor]
    keep: Callable[[Tensor], Tensor]


class Spans(NamedTuple):
    local: Span  # the tokens of the rank's tensor group, which attention takes
    whole: Span  # the sequence in its own order, without the padding that cutting adds


class _Thread(threading.local):
    """Not a ContextVar, which Dynamo cannot trace."""

    def __init__(self) -> None:
        self.spans: Spans | None = None


_thread = _Thread()


@contextlib.contextmanager
def spanning(spans: Spans | None) -> Iterator[None]:
    outer, _thread.spans = _thread.spans, spans
    try:
        yield
    finally:
        _thread.spans = outer


def local() -> Span:
    """Between a rank's own tokens and its tensor group's, in the block that is running."""
    return _thread.spans.local if _thread.spans else Span(lambda x: x, lambda y: y)


def mark(argument: Any, original: Any) -> Any:
    """Notes that a block's argument, such as a mask, was cut from `original` and needs no gathering."""
    if isinstance(argument, Tensor):
        vars(argument)[_ORIGINAL] = None if argument is original else original
    return argument


class Gathered:
    """Takes the place of the `forward` of a module that looks across tokens."""

    def __init__(self, inner: Callable[..., Any], whole: bool) -> None:
        self.inner, self.whole = inner, whole

    def _widen(self, x: Tensor, span: Span) -> Tensor:
        if not hasattr(x, _ORIGINAL):
            return span.gather(x)
        original = getattr(x, _ORIGINAL) if self.whole else None
        return x if original is None else original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        spans = _thread.spans
        assert spans is not None
        span = spans.whole if self.whole else spans.local
        args, kwargs = compat.tree_map_only(Tensor, lambda x: self._widen(x, span), (args, kwargs))
        return compat.tree_map_only(Tensor, span.keep, self.inner(*args, **kwargs))


class Narrowed:
    """Takes the place of the `forward` of a module that treats tokens apart, but is told of all."""

    def __init__(self, inner: Callable[..., Any]) -> None:
        self.inner = inner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        spans = _thread.spans
        assert spans is not None
        own = spans.local.keep
        args, kwargs = compat.tree_map_only(
            Tensor, lambda x: own(x) if hasattr(x, _ORIGINAL) else x, (args, kwargs)
        )
        return self.inner(*args, **kwargs)


class Across:
    """Takes the place of the `forward` of a module, such as a norm, over all the features that `cut` cuts."""

    def __init__(self, inner: Callable[[Tensor], Tensor], cut: ShardSpec, group: ProcessGroup) -> None:
        (own,) = cut.ranges[group.rank()]
        self.inner, self.start, self.stop = inner, own.start, own.stop
        self.width = max(spans[0].stop for spans in cut.ranges)
        self.even = not cut.overlaps and len(set(cut.sizes)) == 1
        self.gives = cut.holders(own)[0] == group.rank()
        self.widen = (
            autograd_collectives.gather(group, -1) if self.even else autograd_collectives.total(group)
        )

    def __call__(self, x: Tensor) -> Tensor:
        if not self.even:
            x = torch.nn.functional.pad(x * self.gives, (self.start, self.width - self.stop))
        whole = self.widen(x)  # [..., h/tp] -> [..., h]
        return self.inner(whole)[..., self.start : self.stop].contiguous()
