"""Sums of gradients over the ranks that hold copies of a shard."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from torch_5d.core import shadows
from torch_5d.core.comm import collectives
from torch_5d.core.comm.collectives import Message
from torch_5d.core.mesh import Axis
from torch_5d.zero.weight import Weight

_BUCKETED = 2**18  # Smaller tensors share a message. Larger ones are summed where they lie.


class ReplicaSum:
    """All-reduces tensors in place. They are whole after `wait`."""

    def __init__(self, tensors: Sequence[Tensor], axis: Axis) -> None:
        tensors = [x for x in tensors if x.numel()] if axis.size > 1 else []
        small: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for x in tensors:
            if x.numel() < _BUCKETED:
                small[x.dtype].append(x)
        self.buckets = [(torch.cat([x.flatten() for x in parts]), parts) for parts in small.values()]
        messages = [x for x in tensors if x.numel() >= _BUCKETED] + [flat for flat, _ in self.buckets]
        self.pending = collectives.start_sum(messages, axis.group)

    def wait(self) -> None:
        self.pending.wait()
        for flat, parts in self.buckets:
            for x, total in zip(parts, flat.split([x.numel() for x in parts]), strict=True):
                x.copy_(total.view_as(x))


def is_copied(weight: Weight) -> bool:
    """Whether other tensor ranks hold some of the same numbers."""
    return weight.uncut or any(cut and cut.overlaps for cut, _, _ in weight.layout.cuts)


def sum_over_tensor_ranks(weights: Sequence[Weight], copies: Axis) -> None:
    """Sums over tensor ranks and replicas in one collective, so that all copies get the same bits."""
    tensors, heads = [], []
    for weight in weights:
        assert weight.reduced is not None
        ((cut, size, rank),) = weight.layout.cuts
        if cut is None:
            tensors.append(weight.reduced)
            continue
        # A KV head is summed in the row of its first holder, and the rest of a fused weight in its own.
        first = [cut.holders(span)[0] for span in cut.ranges[rank]]
        rows = weight.reduced.new_zeros(size, *weight.reduced.shape)
        for piece in weight.layout.pieces:
            start = piece.original[cut.dim].start
            row = next(r for r, span in zip(first, cut.ranges[rank], strict=True) if start in span)
            rows[row][piece.local] = weight.reduced[piece.local]
            heads.append((weight.reduced[piece.local], rows[row][piece.local]))
        tensors.append(rows)
    ReplicaSum(tensors, copies).wait()
    for grad, total in heads:
        grad.copy_(total)


def _both_ends(weights: Sequence[Weight], pp: Axis, field: str) -> tuple[list[Message], list[Message]]:
    owned = [(peer, getattr(w, field)) for w in weights if w.holders[0] == pp.rank for peer in w.holders[1:]]
    return owned, [(w.holders[0], getattr(w, field).data) for w in weights if w.holders[0] != pp.rank]


def refresh_shadows(weights: Sequence[Weight], pp: Axis, device: torch.device) -> None:
    shadows.copy(*_both_ends(weights, pp, "shard"), pp.group, device)


def return_shadow_gradients(weights: Sequence[Weight], pp: Axis) -> None:
    owned, copies = _both_ends(weights, pp, "reduced")
    shadows.add(copies, owned, pp.group)
