"""`Plan.offload_activations`: what a stage keeps for a later pass waits on the host.

`pipeline/offload.py` says which stashes go, and when. One that is needed out of that order is fetched then.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from torch_5d.core import graphs, operators
from torch_5d.core.activation_checkpointing import SavedResults
from torch_5d.core.gradients import Queue
from torch_5d.models.trace.stubs import Arguments
from torch_5d.pipeline.offload import OffloadOrder, Pass
from torch_5d.runtime.program import Program
from torch_5d.runtime.stash import Stash, unpack


class HeldSegment(Protocol):
    segment: int
    inputs: list[Tensor]
    arguments: Arguments | None
    outputs: list[Tensor] | None
    saved: SavedResults | None


class OnDevice:
    """What a stage calls when nothing is offloaded."""

    def forward(self, kept: HeldSegment, microbatch: int) -> contextlib.AbstractContextManager[None]:
        """Around a segment's forward pass, which fills `kept`."""
        return contextlib.nullcontext()

    def backward(self, kept: HeldSegment, microbatch: int) -> None:
        """Before its backward pass."""

    def deferred(self, queue: Queue, segment: int, microbatch: int) -> None:
        """After its I, with the work for its W."""


def offloader(program: Program, microbatches: int) -> OnDevice:
    return _Offloader(program, microbatches) if program.plan.offload_activations else OnDevice()


class _Offloader(OnDevice):
    def __init__(self, program: Program, microbatches: int) -> None:
        stages, self.link = program.stages, program.link
        actions = stages.table(microbatches).actions(program.axes.pp.rank)
        self.order = OffloadOrder(actions, stages.segments, stages.offload_window)
        self.stashes: dict[Pass, Stash] = {}  # by the pass that needs each
        self.packed: dict[Pass, tuple[Any, Any]] = {}  # a segment's inputs and saved results

    def _begin(self, now: Pass) -> None:
        stashes = self.stashes
        self.link.tick()
        for one in self.order.due(now, lambda x: stashes[x].nbytes if x in stashes else 0):
            if one in stashes:
                stashes[one].fetch()
        if now in stashes:
            stashes.pop(now).open()
        # If the next one has been on its way for a while, its all-gathers can run beside this pass.
        following = self.order.due(now, lambda _: 0)[1:]
        if len(following) > 1 and following[0] in stashes:
            stashes[following[0]].open()

    @contextlib.contextmanager
    def forward(self, kept: HeldSegment, microbatch: int) -> Iterator[None]:
        self._begin(now := Pass("F", kept.segment, microbatch))
        if (taker := self.order.taker(now)) is None:
            yield
            return
        # Blocks share their other arguments, such as rotary tables.
        stash = Stash(self.link, kept.arguments.leaves if kept.arguments else ())
        pack = partial(_pack, weakref.ref(stash))
        # A hook may keep what the block is given, so that is not what loses its values below.
        leaves, kept.inputs = kept.inputs, [graphs.alias(x) for x in kept.inputs]
        token = operators.PACKING.set(lambda x: partial(unpack, pack(x)))
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            operators.PACKING.reset(token)
            kept.inputs = leaves
        kept.outputs = kept.outputs and [graphs.hollow(y) for y in kept.outputs]
        self.packed[taker] = stash.pack(tuple(kept.inputs)), kept.saved and stash.pack(kept.saved.take())
        for x in kept.inputs:  # The graph holds these, to give them their gradients.
            x.data = graphs.hollow(x.detach())
        stash.send()
        self.stashes[taker] = stash

    def backward(self, kept: HeldSegment, microbatch: int) -> None:
        self._begin(now := Pass("B", kept.segment, microbatch))
        if now in self.packed:
            inputs, results = unpack(self.packed.pop(now))
            for x, values in zip(kept.inputs, inputs, strict=True):
                x.data = values
            if kept.saved:
                kept.saved.restore(results)

    def deferred(self, queue: Queue, segment: int, microbatch: int) -> None:
        if queue and (taker := self.order.taker(Pass("B", segment, microbatch))):
            stash = self.stashes[taker] = Stash(self.link)
            queue[:] = [
                partial(_with_unpacked, x.func, stash.pack(x.args)) if isinstance(x, partial) else x
                for x in queue
            ]
            stash.send()
        queue.insert(0, partial(self._begin, Pass("W", segment, microbatch)))


def _pack(stash: Any, x: Tensor) -> Any:
    """Autograd keeps the hook with each saved tensor, and must not keep the stash."""
    return stash().pack(x)


def _with_unpacked(function: Callable[..., None], packed: tuple[Any, ...]) -> None:
    function(*unpack(packed))
