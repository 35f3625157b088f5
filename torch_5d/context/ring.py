"""The ring: at turn t each rank computes on the keys of the rank t places before it.

A block comes straight from its owner, cut to the keys that the mask shows, and its gradient goes straight
back. Every rank starts its messages in the same order, a turn ahead of their use. A block is keys and
values side by side: [batch, tokens, KV heads, key size + value size].
"""

from collections.abc import Iterator

from torch import Tensor

from torch_5d.context.online_softmax import Kernel, OnlineSoftmax, OnlineSoftmaxBackward, PartialSum
from torch_5d.context.tokens import RingStep
from torch_5d.core.comm.collectives import Pending, exchange


def forward(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    blocks, softmax = _borrowed(kernel, k, v), OnlineSoftmax(kernel, q, up)
    softmax.add(kernel.route.calls, k, v)
    for step, block in blocks:
        softmax.add(step.calls, *split(block, k))
    return softmax.result(sinks)


def backward(
    kernel: Kernel, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, up: Tensor | None, out: Tensor, lse: Tensor
) -> tuple[Tensor, ...]:
    blocks, sums = _borrowed(kernel, k, v), OnlineSoftmaxBackward(kernel, grad, q, up, out, lse)
    own = PartialSum(k), PartialSum(v)
    returns = _Returns(kernel, k, v, own)
    # This rank's own keys hide both the first block's way here and the last gradient's way back.
    first, last = kernel.route.halves
    sums.add(first, k, v, *own)
    for step, block in blocks:
        keys, values = split(block, k)
        theirs = PartialSum(keys), PartialSum(values)
        sums.add(step.calls, keys, values, *theirs)
        returns.start(step, *theirs)
    sums.add(last, k, v, *own)
    returns.finish()
    return sums.results(own[0].result(), own[1].result())


def split(block: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return block[..., : k.shape[-1]], block[..., k.shape[-1] :]


def _empty_block(kernel: Kernel, tokens: int, k: Tensor, v: Tensor) -> Tensor:
    """Any block fits in any buffer, so that a few serve all turns and all microbatches."""
    (batch, own, heads, _), size = k.shape, k.shape[3] + v.shape[3]
    return kernel.tokens.buffers.take((batch, tokens, heads, size), k, batch * own * heads * size)


def _lent_parts(step: RingStep, block: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs each part of a lent block with its place in this rank's own tensors."""
    parts = block.split([place.stop - place.start for place in step.lent], 1) if step.lent else ()
    for place, part in zip(step.lent, parts, strict=True):
        yield from zip(split(part, k), (k[:, place], v[:, place]), strict=True)


def _borrowed(kernel: Kernel, k: Tensor, v: Tensor) -> Iterator[tuple[RingStep, Tensor]]:
    """The borrowed blocks in turn. The first is on its way from the start, and the next while one is used."""
    steps, group, buffers = kernel.route.steps, kernel.tokens.group, kernel.tokens.buffers
    if not steps or group is None:
        return iter(())

    def start(step: RingStep) -> tuple[Tensor, Tensor, Pending]:
        lent, arriving = (_empty_block(kernel, n, k, v) for n in (step.lent_count, step.borrowed))
        for part, own in _lent_parts(step, lent, k, v):
            part.copy_(own)
        return lent, arriving, exchange([(step.borrower, lent)], [(step.owner, arriving)], group)

    def turns(flying: tuple[Tensor, Tensor, Pending]) -> Iterator[tuple[RingStep, Tensor]]:
        for turn, step in enumerate(steps, 1):
            lent, block, pending = flying
            pending.wait()
            buffers.give(lent)
            if turn < len(steps):
                flying = start(steps[turn])
            yield step, block
            buffers.give(block)

    return turns(start(steps[0]))


class _Returns:
    """Sends each borrowed block's gradient to its owner, and adds up those that come back."""

    def __init__(self, kernel: Kernel, k: Tensor, v: Tensor, own: tuple[PartialSum, PartialSum]) -> None:
        self.kernel, self.k, self.v, self.own = kernel, k, v, own
        self.flying: tuple[RingStep, Tensor, Tensor, Pending] | None = None

    def start(self, step: RingStep, dk: PartialSum, dv: PartialSum) -> None:
        group = self.kernel.tokens.group
        assert group is not None
        self.finish()
        sent, arriving = (
            _empty_block(self.kernel, n, self.k, self.v) for n in (step.borrowed, step.lent_count)
        )
        for place, total in zip(split(sent, self.k), (dk, dv), strict=True) if step.borrowed else ():
            place.copy_(total.result())
        self.flying = step, sent, arriving, exchange([(step.owner, sent)], [(step.borrower, arriving)], group)

    def finish(self) -> None:
        if self.flying is not None:
            (step, sent, arrived, pending), self.flying = self.flying, None
            pending.wait()
            for part, own in _lent_parts(step, arrived, self.own[0].widened(), self.own[1].widened()):
                own.add_(part)
            self.kernel.tokens.buffers.give(sent, arrived)
