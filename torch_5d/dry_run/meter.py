"""Measures a step's memory and traffic, on real tensors and ranks as on fake ones."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.core import compat, patch
from torch_5d.core.gradients import Accumulator
from torch_5d.dry_run import memory
from torch_5d.dry_run.memory import StorageTracker
from torch_5d.dry_run.traffic import Line, Traffic
from torch_5d.model import state_of
from torch_5d.models import inventory
from torch_5d.zero.units import ShardedUnit
from torch_5d.zero.weight import Weight

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class Measurement:
    """In bytes, on one rank."""

    memory: int  # the peak
    items: dict[str, int]  # what the peak is made of
    collectives: list[Line]

    def sent_by(self, field: str) -> dict[str, int]:
        """The bytes sent, summed by "collective" or by "dimension"."""
        totals: Counter[str] = Counter()
        for line in self.collectives:
            totals[getattr(line, field)] += line.bytes
        return dict(totals.most_common())


class Meter(compat.DispatchMode):
    """Sees every operator. It runs them by `run`, and counts within `measuring`."""

    def __init__(self, run: Run | None = None) -> None:
        super().__init__()
        self.run = run or (lambda op, args, kwargs: op(*args, **kwargs))
        self.tracker: StorageTracker | None = None
        self.traffic, self.device = Traffic(), torch.device("cpu")
        self._makes: dict[Any, bool] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:  # A DTensor comes back as its shards. Others, as its shape checks, hold no memory.
            return NotImplemented if DTensor in types else op(*args, **kwargs or {})
        result = self.run(op, args, kwargs or {})
        if (tracker := self.tracker) is None:
            return result
        if (makes := self._makes.get(op)) is None:
            aliases = any(x.alias_info for x in compat.schema(op).returns)
            makes = self._makes[op] = op.namespace != "c10d" and not aliases
        if makes:
            for x in result if isinstance(result, tuple | list) else (result,):
                if type(x) in _PLAIN and x.device == self.device:
                    tracker.add(x)
        elif op.namespace == "c10d":
            self.traffic.add(op, args)
        return result

    @contextlib.contextmanager
    def measuring(self, model: Any, optimizer: torch.optim.Optimizer | None) -> Iterator[Measurement]:
        """The result is filled in when the block ends."""
        self.tracker = tracker = StorageTracker()
        self.traffic, self.device = Traffic(), state_of(model).axes.device
        measured = Measurement(0, {}, [])
        _add_state(tracker, model, optimizer)
        try:
            with _itemising(tracker):
                yield measured
        finally:
            self.tracker = None
        _add_state(tracker, model, optimizer)
        measured.memory, measured.items, measured.collectives = (
            tracker.peak,
            tracker.at_peak(),
            self.traffic.lines(),
        )


@contextlib.contextmanager
def measure(model: Any, optimizer: torch.optim.Optimizer | None = None) -> Iterator[Measurement]:
    """For a real model that is not compiled. On a CPU the host's own tensors count too."""
    with Meter() as meter, meter.measuring(model, optimizer) as measured:
        yield measured


def _add_state(tracker: StorageTracker, model: Any, optimizer: torch.optim.Optimizer | None) -> None:
    state = state_of(model)
    for weight in (x for x in state.weights if state.axes.pp.rank in x.holders):
        if weight.unsharded is not None:
            tracker.add(weight.unsharded, memory.COMPUTE)
        tracker.add(weight.shard, memory.WEIGHTS)  # last, since the part may be the shard itself
        if weight.parameter is not None and weight.parameter.grad is not None:
            tracker.add(weight.parameter.grad, memory.GRADIENTS)
    for buffer in state.buffers:
        if (value := inventory.value(buffer)) is not None:
            tracker.add(value, memory.WEIGHTS)
    for x in compat.tree_leaves(list(optimizer.state.values()) if optimizer else []):
        if isinstance(x, Tensor) and x.device == state.axes.device:
            tracker.add(x, memory.OPTIMIZER)


@contextlib.contextmanager
def _itemising(tracker: StorageTracker) -> Iterator[None]:
    """Tells the tracker what no operator shows: what a storage is for, and that FSDP2 has resized one."""

    def after(owner: type, name: str, note: Callable[[Any], object]) -> Any:
        inner = getattr(owner, name)

        def noted(self: Any, *args: Any) -> Any:
            result = inner(self, *args)
            note(self)
            return result

        return patch.replaced(owner, name, noted)

    def gradient(x: Tensor | None) -> None:
        if x is not None:
            tracker.add(x, memory.GRADIENTS)

    changes = [
        after(torch.UntypedStorage, "resize_", tracker.resized),
        after(Accumulator, "view", lambda self: gradient(self.total)),
        after(Accumulator, "add", lambda self: gradient(self.total)),
        after(Weight, "add_reduced", lambda self: gradient(self.reduced)),
        after(Weight, "deliver", lambda self: gradient(getattr(self.parameter, "grad", None))),
    ]
    for name in ("prefetch", "gather", "reduce"):
        staged = tracker.making(memory.STAGING)(getattr(ShardedUnit, name))
        changes.append(patch.replaced(ShardedUnit, name, staged))
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(change)
        yield
