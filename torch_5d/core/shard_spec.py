"""The layout map: where each box of a rank's shard lies in the original tensor.

A weight goes through three shapes.

    original    as the model had it
    part        what a rank computes with: cut by tp, or by ep and expert_tp
    shard       what a rank stores: ZeRO's chunk of the part

DTensor knows only `torch.chunk`, so parts of other sizes are padded with zeros to the largest, and the
parts of a fused weight lie in rank order. Whatever needs the original goes through `ShardLayout.pieces`.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

Box = tuple[slice, ...]  # a start and a stop for every dimension


def chunk(length: int, parts: int, index: int) -> range:
    """The part that `torch.chunk` gives, which may be empty."""
    size = -(-length // parts)
    return range(min(index * size, length), min((index + 1) * size, length))


def even(length: int, parts: int, index: int) -> range:
    """One of `parts` whose sizes differ by at most one, larger ones first."""
    size, extra = divmod(length, parts)
    return range(index * size + min(index, extra), (index + 1) * size + min(index + 1, extra))


@dataclass(frozen=True)
class ShardSpec:
    """The ranges of one dimension that each rank of an axis holds, end to end."""

    dim: int
    ranges: tuple[tuple[range, ...], ...]

    @cached_property
    def sizes(self) -> list[int]:
        return [sum(map(len, ranges)) for ranges in self.ranges]

    @cached_property
    def padded(self) -> bool:
        ranks = len(self.ranges)
        return self.sizes != [len(chunk(sum(self.sizes), ranks, rank)) for rank in range(ranks)]

    def stored(self, rank: int) -> int:
        return max(self.sizes) if self.padded else self.sizes[rank]

    def holders(self, span: range) -> list[int]:
        """The ranks that hold `span`: several for a KV head when there are fewer of them than ranks."""
        return [rank for rank, ranges in enumerate(self.ranges) if span in ranges]

    @cached_property
    def overlaps(self) -> bool:
        spans = [span for ranges in self.ranges for span in ranges if span]
        return len(set(spans)) < len(spans)


@dataclass(frozen=True)
class ShardPiece:
    local: Box  # in the shard
    original: Box
    first: bool  # no lower rank of a cutting axis holds it too
    shared: bool  # another rank of a cutting axis holds it too


@dataclass(frozen=True)
class ShardLayout:
    shape: tuple[int, ...]
    cuts: tuple[tuple[ShardSpec | None, int, int], ...]  # for each cutting axis: the cut, its size, this rank
    shards: int = 1
    shard_rank: int = 0

    def _resized(self, sizes: dict[int, int]) -> tuple[int, ...]:
        return tuple(sizes.get(dim, size) for dim, size in enumerate(self.shape))

    @cached_property
    def part_shape(self) -> tuple[int, ...]:
        return self._resized({cut.dim: cut.sizes[rank] for cut, _, rank in self.cuts if cut})

    @cached_property
    def padded_shape(self) -> tuple[int, ...]:
        return self._resized({cut.dim: cut.stored(rank) for cut, _, rank in self.cuts if cut})

    @cached_property
    def dtensor_shape(self) -> tuple[int, ...]:
        return self._resized({cut.dim: sum(map(cut.stored, range(n))) for cut, n, _ in self.cuts if cut})

    @cached_property
    def shard_dim(self) -> int:
        """0, unless a rank has a few experts: FSDP2 would pad them to one for every shard."""
        if len(self.shape) == 3:
            cuts = [cut for cut, _, _ in self.cuts if cut]
            for dim in range(3):
                sizes = [cut.stored(r) for cut in cuts if cut.dim == dim for r in range(len(cut.ranges))]
                if all(size % self.shards == 0 for size in sizes or [self.shape[dim]]):
                    return dim
        return 0

    def _window(self, dim: int) -> range:
        size = self.padded_shape[dim]
        return chunk(size, self.shards, self.shard_rank) if dim == self.shard_dim else range(size)

    @cached_property
    def shard_shape(self) -> tuple[int, ...]:
        return tuple(len(self._window(dim)) for dim in range(len(self.shape)))

    def _spans(self, dim: int) -> list[tuple[slice, slice, bool, bool]]:
        cut, rank = next(((c, rank) for c, _, rank in self.cuts if c and c.dim == dim), (None, 0))
        window, offset, spans = self._window(dim), 0, []
        for span in cut.ranges[rank] if cut else (range(self.shape[dim]),):
            start, stop = max(offset, window.start), min(offset + len(span), window.stop)
            if start < stop:
                holders = cut.holders(span) if cut and cut.overlaps else [rank]
                local = slice(start - window.start, stop - window.start)
                original = slice(span.start + start - offset, span.start + stop - offset)
                spans.append((local, original, holders[0] == rank, len(holders) > 1))
            offset += len(span)
        return spans

    @cached_property
    def pieces(self) -> list[ShardPiece]:
        whole = [(size, rank) for cut, size, rank in self.cuts if cut is None]
        return [
            ShardPiece(
                local=tuple(span[0] for span in spans),
                original=tuple(span[1] for span in spans),
                first=all(span[2] for span in spans) and all(rank == 0 for _, rank in whole),
                shared=any(span[3] for span in spans) or any(size > 1 for size, _ in whole),
            )
            for spans in itertools.product(*map(self._spans, range(len(self.shape))))
        ]


def corner(shape: Sequence[int]) -> Box:
    """The box of this shape at the origin: all of a tensor, or a part without its padding."""
    return tuple(slice(0, size) for size in shape)
