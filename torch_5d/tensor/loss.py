"""The head and the loss in one, over chunks of tokens and a rank's range of the vocabulary.

A chunk's logits turn into their own gradient in place, and that goes straight into the gradients of
the head and of its input. So the head costs three matmuls, and whole logits never exist.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from torch_5d.core import collectives, memory
from torch_5d.core.gradients import accumulator_of
from torch_5d.core.layout import even
from torch_5d.core.mesh import Axis

LossFn = Callable[..., Tensor]

# A chunk has as many tokens as the model is wide, which keeps the matmuls efficient and the logits no
# larger than the head's gradient. Small heads take more, up to this many logits.
_SMALL = 2**20


def chunk_tokens(hidden: int, entries: int) -> int:
    return max(hidden, _SMALL // entries)


def gather_vocabulary(logits: Tensor, sizes: Sequence[int], group: ProcessGroup) -> Tensor:
    """[..., vocabulary/tp] -> [..., vocabulary], where ranks hold `sizes` entries each."""
    if len(sizes) == 1:
        return logits
    parts = collectives.all_gather(F.pad(logits, (0, max(sizes) - logits.size(-1)))[None], 0, group)
    return torch.cat([part[..., :size] for part, size in zip(parts, sizes, strict=True)], dim=-1)


@dataclass(frozen=True)
class ZLoss:
    """Cross-entropy plus `weight` x logsumexp(logits)^2. As a `loss_fn`, it needs no whole vocabulary."""

    weight: float

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (
            F.cross_entropy(logits, targets, reduction="none") + self.weight * logits.logsumexp(-1).square()
        )


@dataclass
class Targets:
    ids: Tensor  # [n]
    loss_fn: LossFn | None = None
    extras: Mapping[str, Tensor] = field(default_factory=dict)  # each [n, ...]


@dataclass
class Head:
    """Final logits are `cap * tanh(scale * (hidden @ weight.T + bias) / cap)`."""

    weight: Tensor  # [vocabulary/tp, h]
    bias: Tensor | None
    tp: Axis
    sizes: Sequence[int]  # of every rank's range
    scale: float = 1.0
    cap: float | None = None
    idle: bool = False  # whether another tensor rank has all of this head too, and does its work

    @property
    def _range(self) -> slice:
        start = sum(self.sizes[: self.tp.rank])
        return slice(start, start + self.sizes[self.tp.rank])

    def _logits(self, hidden: Tensor, buffer: Tensor | None = None) -> Tensor:
        """[n, h] -> [n, vocabulary/tp], in fp32 at least."""
        logits = torch.mm(hidden, self.weight.T, out=buffer)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.bias is not None:
            logits += self.bias
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)

    def _slope(self, logits: Tensor) -> Tensor | float:
        """The derivative of the final logits by the head's own."""
        return (logits / self.cap).square_().neg_().add_(1).mul_(self.scale) if self.cap else self.scale

    def _backward(self, hidden: Tensor, grad: Tensor, slope: Tensor | float) -> Tensor:
        """Adds to the head's gradients, and returns the hidden state's: [n, h] +tp."""
        if isinstance(slope, Tensor) or slope != 1:
            grad = grad * slope
        if self.bias is not None and self.bias.requires_grad and (total := accumulator_of(self.bias)):
            total.add(grad.sum(0))
        grad = grad.to(hidden.dtype)
        if self.weight.requires_grad and (total := accumulator_of(self.weight)):
            total.add_product(grad.T, hidden)
        return grad @ self.weight

    def _cross_entropy(
        self, logits: Tensor, ids: Tensor, weights: Tensor | None, z: float
    ) -> tuple[Tensor, Tensor]:
        """The losses, and their weighted gradient in the place of `logits`."""
        column = (ids - self._range.start)[:, None]
        mine = (column >= 0) & (column < logits.size(1))
        column = column * mine
        picked = logits.gather(1, column).masked_fill_(~mine, 0)
        top = logits.amax(1, keepdim=True)
        lse = logits.sub_(top).exp_().sum(1, keepdim=True).log_() + top
        if self.tp.size > 1:
            both = collectives.all_gather(torch.stack([lse, picked])[None], 0, self.tp.group)
            lse, picked = both[:, 0].logsumexp(0), both[:, 1].sum(0)
        if weights is not None:
            logits.mul_((top - lse).exp_() * weights[:, None] * (1 + 2 * z * lse if z else 1))
            logits.scatter_add_(1, column, -weights[:, None].to(logits.dtype) * mine)
        return (lse - picked + z * lse.square() if z else lse - picked)[:, 0], logits

    def _custom(self, logits: Tensor, chunk: Targets, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        assert chunk.loss_fn is not None
        whole = gather_vocabulary(logits, self.sizes, self.tp.group).detach()
        with torch.set_grad_enabled(weights is not None):
            losses = chunk.loss_fn(whole.requires_grad_(weights is not None), chunk.ids, **chunk.extras)
        if weights is None or not losses.requires_grad:
            return losses, logits.new_zeros(()).expand_as(logits)
        losses.backward(weights.to(losses.dtype))
        grad = torch.zeros_like(whole) if whole.grad is None else whole.grad
        return losses.detach(), grad[:, self._range]

    @torch.no_grad()
    def losses(
        self, hidden: Tensor, targets: Targets, weights: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Each token's loss. With `weights`, also the backward pass of their weighted sum."""
        tokens, stock = hidden.size(0), isinstance(targets.loss_fn, ZLoss | None)
        z = targets.loss_fn.weight if isinstance(targets.loss_fn, ZLoss) else 0.0
        chunks = -(-tokens // chunk_tokens(hidden.size(1), max(self.sizes)))
        losses = hidden.new_empty(tokens, dtype=torch.promote_types(hidden.dtype, torch.float32))
        dhidden = None if weights is None else torch.empty_like(hidden)
        buffer = memory.empty([-(-tokens // max(chunks, 1)) * len(self.weight)], hidden.dtype, hidden.device)
        for span in (even(tokens, chunks, i) for i in range(chunks)):
            rows = slice(span.start, span.stop)
            out = buffer[: len(span) * len(self.weight)].view(len(span), -1)
            if hidden.is_cpu and stock:
                out = out.view(-1, len(span)).T  # A CPU's matmuls are a tenth quicker this way round.
            logits = self._logits(hidden[rows], out)
            own = None if weights is None else weights[rows]
            slope = self._slope(logits)
            if stock:
                losses[rows], grad = self._cross_entropy(logits, targets.ids[rows], own, z)
            else:
                extras = {key: value[rows] for key, value in targets.extras.items()}
                losses[rows], grad = self._custom(
                    logits, Targets(targets.ids[rows], targets.loss_fn, extras), own
                )
            if dhidden is not None:
                dhidden[rows] = self._backward(hidden[rows], grad, slope)
            del logits, slope, grad  # or they would outlast the making of the next chunk's
        return losses, dhidden

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[n, h] -> [n, vocabulary], for a caller who asks for all of them."""
        return gather_vocabulary(self._logits(hidden).to(hidden.dtype), self.sizes, self.tp.group)

    @torch.no_grad()
    def logits_backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        slope = self._slope(self._logits(hidden)) if self.cap else self.scale
        return self._backward(hidden, grad[:, self._range], slope)
