"""Variable-length flash attention: many slices in one call, with no mask in memory.

The kernel cuts its queries and keys into sequences, in order, and has one window for all. It aligns a
sequence's last query with its last key: that query sees from `left` keys before it to `right` after.
"""

import math
import sys
from functools import cached_property
from itertools import groupby, pairwise

import torch
from torch import Tensor

from torch_5d.core import compat, host
from torch_5d.kernels.attention.call import UNSEEN, Gradients, KernelCall, Scoring, aligned
from torch_5d.kernels.attention.masks import hull, overlap
from torch_5d.kernels.attention.slices import MaskSlice, extent

_ANY = sys.maxsize
_MOST_SLICES = (2**16 - 3) // 3  # A grid has 65,535 sequences, and a slice may bring two gaps.
_LEAST_DIAGONAL = 16  # tokens, for which it is worth a call of its own


def plan(slices: list[MaskSlice], queries: int, keys: int, device: torch.device) -> list[KernelCall]:
    """As few calls as can hold these flattened slices of `queries` and `keys` tokens."""
    slices = _with_diagonals(slices)
    groups = _grouped(slices)
    for cut in (_at_last_key, _at_first_key):
        if len(groups) > 1:
            slices = [part for piece in slices for part in cut(piece)]
            groups = min(groups, _grouped(slices), key=len)
    return [VarlenCall(group, queries, keys, device) for group in groups]


def _with_diagonals(slices: list[MaskSlice]) -> list[MaskSlice]:
    """Joins long runs of one-token documents, as padding with a constant position makes.

    The kernel's backward pass takes memory for 128 more queries with each sequence.
    """

    def line(numbered: tuple[int, MaskSlice]) -> tuple[int, int] | int:
        index, (_, queries, keys, low, _) = numbered
        return (queries.start - index, low) if len(queries) == len(keys) == 1 else index

    joined = []
    for _, members in groupby(enumerate(slices), line):
        run = [piece for _, piece in members]
        if len(run) >= _LEAST_DIAGONAL:
            queries, keys = hull([run[0].queries, run[-1].queries]), hull([run[0].keys, run[-1].keys])
            run = [run[0]._replace(queries=queries, keys=keys)]
        joined += run
    return joined


def _at_last_key(piece: MaskSlice) -> list[MaskSlice]:
    """Parts the queries that lie past all keys, as padding does. How many they are then sets no window."""
    edge, queries = piece.keys.stop - piece.high, piece.queries
    if not piece.has_upper_edge:
        return [piece]
    return piece.part(range(queries.start, edge), piece.keys) + piece.part(
        range(edge, queries.stop), piece.keys
    )


def _at_first_key(piece: MaskSlice) -> list[MaskSlice]:
    """Leaves a square under a window's edge that has no causal one beside it, as on a shared prefix."""
    if not piece.has_lower_edge or piece.has_upper_edge:
        return [piece]
    edge, queries, keys = piece.queries.stop + piece.low, piece.queries, piece.keys
    return piece.part(queries, range(keys.start, edge)) + piece.part(queries, range(edge, keys.stop))


class _Group:
    """Slices that follow one another, and the windows that suit them all."""

    def __init__(self) -> None:
        self.slices: list[MaskSlice] = []
        self.left = self.right = range(_ANY)

    def takes(self, piece: MaskSlice) -> bool:
        diagonal = piece.keys.stop - piece.queries.stop
        left, right = diagonal - piece.low, piece.high - diagonal
        lefts = overlap(self.left, range(left, left + 1 if piece.has_lower_edge else _ANY))
        rights = overlap(self.right, range(right, right + 1 if piece.has_upper_edge else _ANY))
        if not lefts or not rights or len(self.slices) == _MOST_SLICES:
            return False
        for last in self.slices[-1:]:
            if piece.queries.start < last.queries.stop or piece.keys.start < last.keys.stop:
                return False
        self.slices.append(piece)
        self.left, self.right = lefts, rights
        return True


def _grouped(slices: list[MaskSlice]) -> list[_Group]:
    groups: list[_Group] = []
    for piece in sorted(slices, key=lambda x: (x.queries.start, x.keys.start)):
        if not any(group.takes(piece) for group in groups):
            groups.append(_Group())
            taken = groups[-1].takes(piece)
            assert taken
    return groups


class VarlenCall(KernelCall):
    def __init__(self, group: _Group, queries: int, keys: int, device: torch.device) -> None:
        q = extent([piece.queries for piece in group.slices], queries)
        k = extent([piece.keys for piece in group.slices], keys)
        super().__init__(None, q, k)
        # Tokens between slices make sequences with no keys, or no queries. The kernel gives those zeros.
        corners = [(q.start, k.start)]
        for piece in group.slices:
            a, b = piece.queries, piece.keys
            corners += [(a.start, corners[-1][1]), (a.start, b.start), (a.stop, b.stop)]
        corners += [(q.stop, corners[-1][1]), (q.stop, k.stop)]
        self.edges = [(a - q.start, b - k.start) for a, b in dict.fromkeys(corners)]
        # One bound for both, since the kernel takes a window as wide as the keys' bound for none at all.
        # It is at least 2, since with one query a sequence the kernel lays out its results for decoding.
        self.longest = max(2, *(max(c - a, d - b) for (a, b), (c, d) in pairwise(self.edges)))
        self.has_gaps = sum(len(piece.queries) for piece in group.slices) < q.stop - q.start
        self.left, self.right = (-1 if x.stop == _ANY else x.start for x in (group.left, group.right))
        self.device = device

    @cached_property
    def _arguments(self) -> tuple[Tensor, Tensor, int, int, float, bool]:
        edges = torch.tensor(list(zip(*self.edges, strict=True)), dtype=torch.int32, device="cpu")
        q_edges, k_edges = host.send(edges, self.device)
        return q_edges, k_edges, self.longest, self.longest, 0.0, (self.left, self.right) == (-1, 0)

    def _options(self, scoring: Scoring) -> dict[str, float]:
        return {"scale": scoring.scale, "window_size_left": self.left, "window_size_right": self.right}

    def alone(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        size = head_size(q.shape[-1], v.shape[-1])
        tensors = (aligned(x, size) for x in (q, k, v))
        out, lse, *_ = compat.varlen_attention(*tensors, *self._arguments, False, **self._options(scoring))
        return _narrowed(out, v), lse.T

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        out, lse = self.alone(q, k, v, scoring)  # The kernel's is +inf where no key is seen.
        return out, lse.nan_to_num(math.nan, UNSEEN, UNSEEN) if self.has_gaps else lse

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Gradients:
        size = head_size(q.shape[-1], v.shape[-1])
        tensors = (aligned(x, size) for x in (grad, q, k, v, out))
        rng = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)  # Read only by dropout.
        dq, dk, dv = compat.varlen_attention_backward(
            *tensors, lse.T.contiguous(), *self._arguments, *rng, **self._options(scoring)
        )
        return _narrowed(dq, q), _narrowed(dk, k), _narrowed(dv, v)


def head_size(size: int, v_size: int) -> int:
    """One for keys and values alike, a multiple of 8. Some GPUs have no backward from 200 to 224."""
    both = -(-max(size, v_size) // 8) * 8
    return 256 if 192 < both < 256 else both


def _narrowed(x: Tensor, like: Tensor) -> Tensor:
    return x if x.shape[-1] == like.shape[-1] else x[..., : like.shape[-1]]
