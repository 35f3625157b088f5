"""A tensor as the list of writes that make it, from which any box can be computed.

Note [Tiles]
A tensor is cut into tiles by its shape alone. A box is assembled from the tiles that it touches, each
computed whole on the CPU, so not even rounding depends on where the box was cut. Tiles are short and wide
because ZeRO leaves a rank few rows, while tensor parallelism leaves it many columns.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core.shard_spec import Box, corner
from torch_5d.weights.boxes import Window, extent, overlap, subtract, within

TILE_ELEMENTS = 2**14
TILE_COLUMNS = 2**10


def tiles(shape: tuple[int, ...], box: Box) -> Iterator[Box]:
    """The tiles that `box` touches."""
    cuts: list[list[slice]] = []
    room = TILE_ELEMENTS
    for size, s in zip(reversed(shape), reversed(box), strict=True):
        step = max(1, min(size, room if cuts or len(shape) == 1 else TILE_COLUMNS))
        room //= step
        cuts.append([slice(i, min(i + step, size)) for i in range(s.start // step * step, s.stop, step)])
    return itertools.product(*reversed(cuts))


def seeds(key: str) -> tuple[int, int]:
    """Two seeds of 32 bits, which is all that the CPU generator reads of one."""
    digest = hashlib.blake2b(key.encode(), digest_size=8).digest()
    return int.from_bytes(digest[:4]), int.from_bytes(digest[4:])


class Draw(NamedTuple):
    """Independent random numbers: `sample(out, generator=...)`."""

    window: Window
    sample: Callable[..., object]
    key: str

    def apply(self, values: Tensor, tile: Box, box: Box) -> None:
        first, second = seeds(f"{self.key}/{[s.start for s in tile]}")
        # Sampling in 16 bits is coarser than rounding afterwards.
        drawn = torch.empty_like(values, dtype=torch.promote_types(values.dtype, torch.float32))
        generator = torch.Generator().manual_seed(first)
        self.sample(drawn, generator=generator)
        if drawn.ndim:
            # Among the millions of tiles of a large model, some share their first seed.
            order = torch.randperm(drawn.shape[-1], generator=generator.manual_seed(second), device="cpu")
            drawn = drawn.gather(-1, order.expand_as(drawn))
        inside = within(box, tile)
        values[inside] = drawn[inside]


class Compute(NamedTuple):
    """An element-wise operation: `run(out, *args, **kwargs)`, with tensors cut to match `out`."""

    window: Window
    run: Callable[..., object]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def apply(self, values: Tensor, tile: Box, box: Box) -> None:
        part = self.window.to_view(box)
        out = self.window.show(values[within(box, tile)], part)
        self.run(
            out, *(_cut(x, part) for x in self.args), **{k: _cut(x, part) for k, x in self.kwargs.items()}
        )


@dataclass(frozen=True)
class Operand:
    """A view of another tensor, as it was when it was read."""

    base: "DeferredTensor"
    window: Window
    shape: tuple[int, ...]


def _cut(x: Any, part: Box) -> Any:
    if not isinstance(x, Tensor | Operand):
        return x
    trailing = part[len(part) - len(x.shape) :]
    part = tuple(slice(0, 1) if n == 1 else s for n, s in zip(x.shape, trailing, strict=True))
    return x[part] if isinstance(x, Tensor) else x.window.show(x.base.compute(x.window.to_base(part)), part)


@dataclass(frozen=True, eq=False)
class DeferredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    blank: tuple[Box, ...]  # where the writes give no value
    why: str = "nothing initialises it"
    writes: tuple[Draw | Compute, ...] = field(default=(), repr=False)

    @staticmethod
    def empty(like: Tensor) -> "DeferredTensor":
        return DeferredTensor(tuple(like.shape), like.dtype, (corner(like.shape),) if like.numel() else ())

    @staticmethod
    def holding(values: Tensor) -> "DeferredTensor":
        window = Window(corner(values.shape), tuple(range(values.ndim)))
        return DeferredTensor.empty(values).overwritten(Compute(window, Tensor.copy_, (values,), {}))

    def overwritten(self, write: Draw | Compute) -> "DeferredTensor":
        """After a write that does not read the old values."""
        if extent(write.window.box) == self.shape:
            return DeferredTensor(self.shape, self.dtype, (), "only a part of it is initialised", (write,))
        blank = tuple(part for box in self.blank for part in subtract(box, write.window.box))
        why = self.why if self.writes else "only a part of it is initialised"
        return replace(self, blank=blank, why=why, writes=(*self.writes, write))

    def updated(self, write: Compute) -> "DeferredTensor":
        return replace(self, writes=(*self.writes, write))

    def spoiled(self, box: Box, why: str) -> "DeferredTensor":
        write = Compute(Window(box, tuple(range(len(box)))), Tensor.fill_, (self._unknown,), {})
        return replace(self.updated(write), blank=(*self.blank, box), why=why)

    @property
    def _unknown(self) -> float:
        """NaN lets the recorder see what is still missing after writes that are no boxes."""
        return math.nan if self.dtype.is_floating_point else 0

    def compute(self, box: Box) -> Tensor:
        out = torch.empty(extent(box), dtype=self.dtype, device="cpu")
        self.fill(box, out)
        return out

    def fill(self, box: Box, out: Tensor) -> None:
        for tile in tiles(self.shape, box):
            values = torch.full(extent(tile), self._unknown, dtype=self.dtype, device="cpu")
            for write in self.writes:
                if (touched := overlap(write.window.box, tile)) is not None:
                    write.apply(values, tile, touched)
            if (wanted := overlap(box, tile)) is not None:
                out[within(wanted, box)] = values[within(wanted, tile)]
