"""Attention over many tiles runs once for each shape and mask. Later calls repeat its memory and its traffic.

A ring of 64 ranks makes ten thousand calls of operators in every block, all alike in the next.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_5d.context import all_gather, ring
from torch_5d.context.online_softmax import Kernel
from torch_5d.context.tokens import Tokens
from torch_5d.core import compat, patch
from torch_5d.dry_run.meter import Meter
from torch_5d.dry_run.traffic import Line, Traffic


@dataclass
class _Effect:
    rise: int  # of the memory, at its highest
    lines: list[Line]
    storages: list[tuple[int, torch.dtype]]  # of the results, in numbers
    views: list[tuple[int, Any]]  # each result's storage, and its place there

    def repeat(self, meter: Meter) -> tuple[Tensor, ...]:
        torch.empty(self.rise, dtype=torch.uint8, device="meta")
        for line in self.lines:
            meter.traffic.count(line)
        storages = [torch.empty(size, dtype=dtype, device="meta") for size, dtype in self.storages]
        return tuple(storages[index].as_strided(*place).detach() for index, place in self.views)


def _observed(meter: Meter, run: Callable[[], tuple[Tensor, ...]]) -> tuple[tuple[Tensor, ...], _Effect]:
    tracker = meter.tracker
    assert tracker is not None
    traffic, meter.traffic = meter.traffic, Traffic()
    tracker.high = before = tracker.now
    results = run()
    lines, meter.traffic = meter.traffic.lines(), traffic
    for line in lines:
        traffic.count(line)
    distinct = {compat.storage_id(x): (x.untyped_storage().nbytes() // x.itemsize, x.dtype) for x in results}
    views = [
        (list(distinct).index(compat.storage_id(x)), (x.shape, x.stride(), x.storage_offset()))
        for x in results
    ]
    return results, _Effect(tracker.high - before, lines, list(distinct.values()), views)


@contextlib.contextmanager
def repeating_attention(meter: Meter) -> Iterator[None]:
    effects: dict[Any, _Effect] = {}
    masks = weakref.WeakKeyDictionary[Tokens, int]()

    def mask_of(tokens: Tokens) -> int:
        if tokens not in masks:
            told = tokens.documents
            given = told.ids, told.padding, told.parents, told.spans
            masks[tokens] = hash(tuple(x if x is None else tuple(x.flatten().tolist()) for x in given))
        return masks[tokens]

    def repeating(inner: Callable[..., tuple[Tensor, ...]]) -> Any:
        def run(kernel: Kernel, *tensors: Tensor | None) -> tuple[Tensor, ...]:
            shapes = tuple(None if x is None else (x.shape, x.stride(), x.dtype) for x in tensors)
            # A call that leaves new buffers behind is not like the next.
            key = (
                inner,
                kernel.band,
                kernel.scoring._replace(seed=0),
                shapes,
                kernel.tokens.buffers.nbytes,
                mask_of(kernel.tokens),
            )
            if key in effects:
                return effects[key].repeat(meter)
            results, effects[key] = _observed(meter, lambda: inner(kernel, *tensors))
            return results

        return run

    with contextlib.ExitStack() as stack:
        for module in (ring, all_gather):
            for name in ("forward", "backward"):
                stack.enter_context(patch.replaced(module, name, repeating(getattr(module, name))))
        yield
