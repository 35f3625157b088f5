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

from torch_5d.core import memory
from torch_5d.core.comm import collectives
from torch_5d.core.gradients import Accumulator, accumulator_of
from torch_5d.core.mesh import Axis
from torch_5d.core.shard_spec import even
from torch_5d.kernels import loss as kernels

LossFn = Callable[..., Tensor]
# What a head can tell of each token's distribution. A target `is_top1` if no logit exceeds its own.
STATISTICS = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")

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


def _accumulator(weight: Tensor | None) -> Accumulator | None:
    return accumulator_of(weight) if weight is not None and weight.requires_grad else None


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
    statistics: Tensor | None = None  # [n, STATISTICS], for the head to fill
    entropy_weights: Tensor | None = None  # [n]: each entropy's gradient, beside plain cross-entropy's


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

    def _final(self, product: Tensor) -> Tensor:
        """[n, vocabulary/tp], in fp32 at least."""
        return kernels.finalise_(kernels.widened(product), self.bias, self.scale, self.cap or 0.0)

    def _through_final(self, grad: Tensor, final: Tensor | None) -> Tensor:
        """From the final logits' gradient to the product's, adding the bias's. Only a cap needs `final`."""
        if self.cap or self.scale != 1:
            grad = grad * (self.scale if final is None else kernels.slope(final, self.scale, self.cap or 0.0))
        if total := _accumulator(self.bias):
            total.add(grad.sum(0))
        return grad

    def _backward(self, hidden: Tensor, grad: Tensor, out: Tensor | None = None) -> Tensor:
        """Adds to the weight's gradient, and returns the hidden state's: [n, h] +tp."""
        grad = grad.to(hidden.dtype)
        if total := _accumulator(self.weight):
            total.add_product(grad.T, hidden)
        return torch.mm(grad, self.weight, out=out)

    def _cross_entropy(
        self, product: Tensor, ids: Tensor, weights: Tensor | None, z: float
    ) -> tuple[Tensor, Tensor]:
        """The losses, and with `weights` the product's gradient."""
        logits = kernels.workspace(product)
        given = logits, self.bias, ids - self._range.start, self.scale, self.cap or 0.0
        statistics = kernels.softmax_statistics(*given)
        lse, picked, top = statistics.unbind()
        if self.tp.size > 1:
            both = collectives.all_gather(statistics[None, :2], 0, self.tp.group)
            lse, picked = both[:, 0].logsumexp(0), both[:, 1].sum(0)
        if weights is not None:
            dbias = kernels.cross_entropy_gradient(*given, lse, top, weights, z)
            if total := _accumulator(self.bias):
                total.add(dbias)
        return lse - picked + z * lse.square() if z else lse - picked, logits

    def _moments(self, product: Tensor, ids: Tensor) -> Tensor:
        columns = ids - self._range.start
        moments = kernels.softmax_moments(product, self.bias, columns, self.scale, self.cap or 0.0)
        if self.tp.size == 1:
            return moments
        return kernels.merge_moments(collectives.all_gather(moments[None], 0, self.tp.group))

    def _statistics(self, product: Tensor, ids: Tensor) -> Tensor:
        lse, picked, top, mean, squares, total = self._moments(product, ids)
        return torch.stack(
            [picked - lse, lse - mean, picked >= top, total / sum(self.sizes), squares - 2 * lse], 1
        )

    def _with_entropy(
        self, product: Tensor, ids: Tensor, weights: Tensor, entropy_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The entropy's derivative by a logit x is p (E[x] - x)."""
        lse, picked, _, mean, *_ = self._moments(product, ids)
        final = self._final(product)
        grad = (mean[:, None] - final).nan_to_num_(posinf=0).mul_(entropy_weights[:, None])
        grad.add_(weights[:, None]).mul_((final - lse[:, None]).exp_())
        column, mine = kernels.own_columns(ids - self._range.start, final.size(1))
        grad.scatter_add_(1, column, (-weights[:, None] * mine).to(grad.dtype))
        return lse - picked, self._through_final(grad, final)

    def _custom(self, product: Tensor, chunk: Targets, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        assert chunk.loss_fn is not None
        final = self._final(product)
        whole = gather_vocabulary(final, self.sizes, self.tp.group).detach()
        with torch.set_grad_enabled(weights is not None):
            losses = chunk.loss_fn(whole.requires_grad_(weights is not None), chunk.ids, **chunk.extras)
        if weights is None:
            return losses, final
        if losses.requires_grad:
            losses.backward(weights.to(losses.dtype))
        grad = final.new_zeros(()).expand_as(final) if whole.grad is None else whole.grad[:, self._range]
        return losses.detach(), self._through_final(grad, final)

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
            product = torch.mm(hidden[rows], self.weight.T, out=out)
            own = None if weights is None else weights[rows]
            if targets.statistics is not None:
                targets.statistics[rows] = self._statistics(product, targets.ids[rows])
                if own is None and targets.loss_fn is None:
                    losses[rows] = -targets.statistics[rows, 0]
                    continue
            if own is not None and (bonus := targets.entropy_weights) is not None:
                losses[rows], grad = self._with_entropy(product, targets.ids[rows], own, bonus[rows])
            elif stock:
                losses[rows], grad = self._cross_entropy(product, targets.ids[rows], own, z)
            else:
                extras = {key: value[rows] for key, value in targets.extras.items()}
                losses[rows], grad = self._custom(
                    product, Targets(targets.ids[rows], targets.loss_fn, extras), own
                )
            if dhidden is not None:
                self._backward(hidden[rows], grad, out=dhidden[rows])
            del grad  # or it would outlast the making of the next chunk's
        return losses, dhidden

    @torch.no_grad()
    def logits(self, hidden: Tensor) -> Tensor:
        """[n, h] -> [n, vocabulary], for a caller who asks for all of them."""
        final = self._final(torch.mm(hidden, self.weight.T))
        return gather_vocabulary(final.to(hidden.dtype), self.sizes, self.tp.group)

    @torch.no_grad()
    def logits_backward(self, hidden: Tensor, grad: Tensor) -> Tensor:
        final = self._final(torch.mm(hidden, self.weight.T)) if self.cap else None
        return self._backward(hidden, self._through_final(grad[:, self._range], final))
