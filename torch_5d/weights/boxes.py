"""Boxes of a tensor, and views that are boxes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torch_5d.core.shard_spec import Box


def extent(box: Box) -> tuple[int, ...]:
    return tuple(s.stop - s.start for s in box)


def overlap(a: Box, b: Box) -> Box | None:
    both = tuple(slice(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True))
    return both if all(s.start < s.stop for s in both) else None


def within(box: Box, outer: Box) -> Box:
    """`box`, counted from the corner of `outer`."""
    return tuple(slice(s.start - o.start, s.stop - o.start) for s, o in zip(box, outer, strict=True))


def replaced(box: Box, dim: int, start: int, stop: int) -> Box:
    return (*box[:dim], slice(start, stop), *box[dim + 1 :])


def subtract(box: Box, hole: Box) -> list[Box]:
    """Disjoint boxes that cover what `hole` leaves of `box`."""
    both = overlap(box, hole)
    if both is None:
        return [box]
    left = []
    for dim, s in enumerate(both):
        left += [replaced(box, dim, box[dim].start, s.start), replaced(box, dim, s.stop, box[dim].stop)]
        box = replaced(box, dim, s.start, s.stop)
    return [part for part in left if all(extent(part))]


class Window(NamedTuple):
    """A view that shows a box of its base, perhaps with dimensions reordered, dropped or added."""

    box: Box  # of the base
    dims: tuple[int | None, ...]  # the base's dimension behind each of the view's; None for an added one

    @staticmethod
    def of(view: Tensor, shape: Sequence[int]) -> "Window | None":
        """`view` as a window on a contiguous base of `shape`, unless it skips or regroups elements."""
        strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
        corner = [int(view.storage_offset()) // stride % n for stride, n in zip(strides, shape, strict=True)]
        box = tuple(slice(start, start + 1) for start in corner)
        free = {stride: dim for dim, stride in enumerate(strides) if shape[dim] > 1}
        dims: list[int | None] = []
        for size, stride in zip(view.shape, view.stride(), strict=True):
            if size == 1 or stride == 0:
                dims.append(None)
                continue
            dim = free.pop(stride, None)
            if dim is None or corner[dim] + size > shape[dim]:
                return None
            box = replaced(box, dim, corner[dim], corner[dim] + size)
            dims.append(dim)
        return Window(box, tuple(dims))

    def to_base(self, part: Box) -> Box:
        """The box of the base that `part` of the view shows."""
        box = self.box
        for dim, s in zip(self.dims, part, strict=True):
            if dim is not None:
                box = replaced(box, dim, box[dim].start + s.start, box[dim].start + s.stop)
        return box

    def to_view(self, box: Box) -> Box:
        inside = within(box, self.box)
        return tuple(slice(0, 1) if dim is None else inside[dim] for dim in self.dims)

    def show(self, values: Tensor, part: Box) -> Tensor:
        """Turns the `values` of `to_base(part)` into those of `part`, without a copy."""
        return values.as_strided(extent(part), [0 if d is None else values.stride(d) for d in self.dims])
