"""Measures a step's memory and traffic, on real tensors and ranks as on fake ones."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from torch_5d.core import compat, host_link, patch
from torch_5d.core.gradients import Accumulator
from torch_5d.dry_run import memory
from torch_5d.dry_run.memory import StorageTracker
from torch_5d.dry_run.traffic import HOST, Line, Traffic
from torch_5d.model import program_of, state_of
from torch_5d.models import inventory
from torch_5d.optim.offloaded import PiecewiseAdamW
from torch_5d.zero.offload import HostGradients
from torch_5d.zero.units import ShardedUnit
from torch_5d.zero.weight import Weight

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class Measurement:
    """In bytes, on one rank."""

    memory: int  # the peak
    items: dict[str, int]  # what the peak is made of
    collectives: list[Line]  # and the copies over the link to the host
    host_items: dict[str, int] = field(default_factory=dict)  # what is offloaded, at its own peak

    def sent_by(self, key: str, to_ranks: bool = True) -> dict[str, int]:
        """The bytes sent to other ranks, or else over the host's link, by "collective" or by "dimension"."""
        totals: Counter[str] = Counter()
        for line in self.collectives:
            if (line.dimension != HOST) == to_ranks:
                totals[getattr(line, key)] += line.bytes
        return dict(totals.most_common())


class Meter(compat.DispatchMode):
    """Sees every operator. It runs them by `run`, and counts within `measuring`."""

    def __init__(self, run: Run | None = None) -> None:
        super().__init__()
        self.run = run or (lambda op, args, kwargs: op(*args, **kwargs))
        self.tracker: StorageTracker | None = None
        self.traffic, self.device = Traffic(), torch.device("cpu")
        self.host = StorageTracker()
        self._pinning = self._computes_on_host = False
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
            if self._pinning or (self._computes_on_host and self._reads_host(args, kwargs or {})):
                tracker = self.host
            for x in result if isinstance(result, tuple | list) else (result,):
                if type(x) in _PLAIN and x.device == self.device:
                    tracker.add(x)
        elif op.namespace == "c10d":
            self.traffic.add(op, args)
        return result

    def _reads_host(self, args: Any, kwargs: dict[str, Any]) -> bool:
        tensors = (x for x in compat.tree_leaves(args) if type(x) in _PLAIN)
        return "device" not in kwargs and any(map(self.host.holds, tensors))

    def add(self, x: Tensor, item: str, on_host: bool = False) -> None:
        """Says what a tensor is for."""
        assert self.tracker is not None
        (self.host if on_host or self.host.holds(x) else self.tracker).add(x, item)

    @contextlib.contextmanager
    def measuring(self, model: Any, optimizer: torch.optim.Optimizer | None) -> Iterator[Measurement]:
        """The result is filled in when the block ends."""
        self.tracker = tracker = StorageTracker()
        self.traffic, self.device, self.host = Traffic(), state_of(model).axes.device, StorageTracker()
        self._computes_on_host = model.plan.offload_weights
        measured = Measurement(0, {}, [])
        try:
            _add_state(self, model, optimizer)
            with _itemising(self, tracker), self._watching_the_link():
                yield measured
            _add_state(self, model, optimizer)
        finally:
            self.tracker = None
        measured.memory, measured.items = tracker.peak, tracker.at_peak()
        measured.collectives, measured.host_items = self.traffic.lines(), self.host.at_peak()

    @contextlib.contextmanager
    def _watching_the_link(self) -> Iterator[None]:
        def pinned(inner: Any, *args: Any) -> Tensor:
            with patch.patched([(vars(self), "_pinning", True)]):
                return inner(*args)

        def copied(inner: Any, target: Tensor, source: Tensor) -> Any:
            self.traffic.count(Line(inner.__name__, HOST, 1, 1, source.nbytes))
            return inner(target, source)

        wrappers = {"empty": pinned, "to_host": copied, "to_device": copied}
        table = vars(host_link)
        with patch.patched([(table, name, partial(x, table[name])) for name, x in wrappers.items()]):
            yield


@contextlib.contextmanager
def measure(model: Any, optimizer: torch.optim.Optimizer | None = None) -> Iterator[Measurement]:
    """For a real model that is not compiled. On a CPU the host's own tensors count too."""
    with Meter() as meter, meter.measuring(model, optimizer) as measured:
        yield measured


def _add_state(meter: Meter, model: Any, optimizer: Any) -> None:
    state, on_host = state_of(model), model.plan.offload_weights
    for weight in (x for x in state.weights if state.axes.pp.rank in x.holders):
        if weight.unsharded is not None:
            meter.add(weight.unsharded, memory.COMPUTE)
        meter.add(weight.shard, memory.WEIGHTS, on_host)  # last, since the part may be the shard itself
        if weight.parameter is not None and weight.parameter.grad is not None:
            meter.add(weight.parameter.grad, memory.GRADIENTS, on_host)
    for buffer in state.buffers:
        if (value := inventory.value(buffer)) is not None:
            meter.add(value, memory.WEIGHTS)
    for page in program_of(model).link.pages:
        meter.add(page, memory.ACTIVATIONS, True)
    for one in optimizer if isinstance(optimizer, list) else [optimizer] if optimizer else []:
        away = on_host or (isinstance(one, PiecewiseAdamW) and one.offload)
        for x in compat.tree_leaves(list(one.state.values())):
            if isinstance(x, Tensor) and x.device == state.axes.device:
                meter.add(x, memory.OPTIMIZER, away)


@contextlib.contextmanager
def _itemising(meter: Meter, tracker: StorageTracker) -> Iterator[None]:
    """Tells the tracker what no operator shows: what a storage is for, and that FSDP2 has resized one."""

    def after(owner: type, name: str, note: Callable[[Any], object]) -> Any:
        inner = getattr(owner, name)

        def noted(self: Any, *args: Any) -> Any:
            result = inner(self, *args)
            note(self)
            return result

        return patch.replaced(owner, name, noted)

    def gradient(*tensors: Tensor | None) -> None:
        for x in tensors:
            if x is not None:
                meter.add(x, memory.GRADIENTS)

    changes = [
        after(torch.UntypedStorage, "resize_", tracker.resized),
        after(Accumulator, "view", lambda self: gradient(self.total)),
        after(Accumulator, "add", lambda self: gradient(self.total)),
        after(HostGradients, "store", lambda self: gradient(*(x for x, _ in self.stored.values()))),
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
