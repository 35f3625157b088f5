"""One launch of an attention kernel: the tokens that it takes, and how it runs each way."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]

ALL = slice(None)
# The lse of a query that has seen no key. Unlike -inf, it can be subtracted from a hidden score.
UNSEEN = -1e30


class Scoring(NamedTuple):
    """How products of queries and keys become weights."""

    scale: float
    softcap: float | None
    dropout: float
    seed: int


class KernelCall:
    """Its tensors are cut from [rows, tokens, heads, size], and `lse` from [rows, tokens, heads].

    With `rows=None` the rows lie end to end, and the cut tensors have no such dimension. `lse` is each
    query's log-sum-exp, at most `UNSEEN` if it sees no key. Backward takes the output and `lse` over all
    keys, which makes a call's gradients its exact part of the sum.
    """

    differentiable = True  # Whether autograd can pass through `alone`.

    def __init__(self, rows: slice | None, q: slice, k: slice) -> None:
        self.rows, self.q, self.k = rows, q, k

    def of_queries(self, x: Tensor) -> Tensor:
        return _cut(x, self.rows, self.q)

    def of_keys(self, x: Tensor) -> Tensor:
        return _cut(x, self.rows, self.k)

    def covers(self, rows: int, queries: int, keys: int) -> bool:
        times = rows if self.rows is None else 1
        whole = slice(0, times * queries), slice(0, times * keys)
        return self.rows in (None, ALL) and (self.q, self.k) == whole

    def alone(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        """`forward` where nothing is merged. Its `lse` need only suit this call's `backward`."""
        out, lse = self.forward(q, k, v, scoring)
        return out, lse.clamp(min=UNSEEN)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        raise NotImplementedError

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Gradients:
        raise NotImplementedError


def _cut(x: Tensor, rows: slice | None, tokens: slice) -> Tensor:
    count = tokens.stop - tokens.start
    if rows is None:
        x = x.flatten(0, 1)
        return x if count == x.shape[0] else x[tokens]
    return x if rows == ALL and count == x.shape[1] else x[rows, tokens]


def wide(x: Tensor) -> torch.dtype:
    """The dtype that sums over `x` are kept in."""
    return torch.promote_types(x.dtype, torch.float32)


def autocasts(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def aligned(x: Tensor, size: int) -> Tensor:
    """`x` with heads of `size` that start on multiples of 16 bytes. Zeros at their end change no result."""
    if x.shape[-1] != size:
        x = F.pad(x, (0, size - x.shape[-1]))
    *outer, inner = x.stride()
    fits = inner == 1 and not any(n % 8 for n in (x.storage_offset(), *outer))
    return x if fits else x.clone(memory_format=torch.contiguous_format)
