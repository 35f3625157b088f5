"""A tensor as pieces of the tensors in safetensors files."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import safe_open
from torch import Tensor

from torch_5d.core.shard_spec import Box, corner
from torch_5d.weights.boxes import Window, extent, overlap, replaced, within

FLOATS = ("F16", "BF16", "F32", "F64")


class Decoder(Protocol):
    """Makes a tensor's numbers from what the files hold in its place."""

    def decode(self, box: Box, read: Callable[["StoredPiece", Box], Tensor]) -> Tensor: ...

    def rounded(self, dtype: torch.dtype) -> "Decoder": ...


class StoredPiece(NamedTuple):
    file: str
    key: str
    dtype: str  # as safetensors spells it
    window: Window  # on the stored tensor
    place: Box  # in the tensor that it is a piece of
    decoder: Decoder | None = None  # if it is quantised


@dataclass(frozen=True)
class StoredTensor:
    """Can be stacked, joined, split and transposed like a tensor, without reading anything."""

    shape: tuple[int, ...]
    pieces: tuple[StoredPiece, ...]

    @staticmethod
    def of(
        file: str, key: str, dtype: str, shape: Sequence[int], decoder: Decoder | None = None
    ) -> "StoredTensor":
        window = Window(box := corner(shape), tuple(range(len(shape))))
        return StoredTensor(tuple(shape), (StoredPiece(file, key, dtype, window, box, decoder),))

    def dequantised_to(self, dtype: torch.dtype) -> "StoredTensor":
        pieces = (
            piece._replace(decoder=piece.decoder and piece.decoder.rounded(dtype)) for piece in self.pieces
        )
        return StoredTensor(self.shape, tuple(pieces))

    def fill(self, box: Box, out: Tensor) -> None:
        # Files are mapped for one call only, so that the pages read do not add up in this process.
        with ExitStack() as stack:
            opened = functools.cache(lambda file: stack.enter_context(safe_open(file, framework="pt")))

            def read(piece: StoredPiece, source: Box) -> Tensor:
                if piece.decoder:
                    return piece.decoder.decode(source, read)
                file = opened(piece.file)
                return file.get_slice(piece.key)[source] if source else file.get_tensor(piece.key)

            self.assemble(box, out, read)

    def read(self, box: Box, dtype: torch.dtype = torch.float64) -> Tensor:
        self.fill(box, out := torch.empty(extent(box), dtype=dtype, device="cpu"))
        return out

    def assemble(self, box: Box, out: Tensor, read: Callable[[StoredPiece, Box], Tensor]) -> None:
        """Writes `box` into `out`. `read` gives a box of the tensor that a piece is taken from."""
        for piece in self.pieces:
            if (wanted := overlap(piece.place, box)) is not None:
                part = within(wanted, piece.place)
                out[within(wanted, box)].copy_(
                    piece.window.show(read(piece, piece.window.to_base(part)), part)
                )

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in (torch.stack, torch.cat, torch.chunk, torch.split, torch.transpose):
            raise NotImplementedError(f"{func.__name__} cannot be applied to slices")
        return getattr(cls, func.__name__)(*args, **kwargs or {})

    @staticmethod
    def stack(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        return StoredTensor.cat([part.unsqueeze(dim) for part in parts], dim)

    @staticmethod
    def cat(parts: Sequence["StoredTensor"], dim: int = 0) -> "StoredTensor":
        first = parts[0].shape
        dim %= len(first)
        pieces: list[StoredPiece] = []
        offset = 0
        for part in parts:
            if (part.shape[:dim], part.shape[dim + 1 :]) != (first[:dim], first[dim + 1 :]):
                raise ValueError(f"parts of shapes {list(first)} and {list(part.shape)} do not join")
            for piece in part.pieces:
                s = piece.place[dim]
                pieces.append(
                    piece._replace(place=replaced(piece.place, dim, offset + s.start, offset + s.stop))
                )
            offset += part.shape[dim]
        return StoredTensor((*first[:dim], offset, *first[dim + 1 :]), tuple(pieces))

    def chunk(self, chunks: int, dim: int = 0) -> list["StoredTensor"]:
        return self.split([len(x) for x in torch.empty(self.shape[dim], device="meta").chunk(chunks)], dim)

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["StoredTensor"]:
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"{self.shape[dim]} does not split into {list(sizes)}")
        return [self._narrow(dim % len(self.shape), sum(sizes[:i]), size) for i, size in enumerate(sizes)]

    def _narrow(self, dim: int, start: int, size: int) -> "StoredTensor":
        box = replaced(corner(self.shape), dim, start, start + size)
        pieces = []
        for piece in self.pieces:
            if (kept := overlap(piece.place, box)) is not None:
                window = Window(piece.window.to_base(within(kept, piece.place)), piece.window.dims)
                pieces.append(piece._replace(window=window, place=within(kept, box)))
        return StoredTensor((*self.shape[:dim], size, *self.shape[dim + 1 :]), tuple(pieces))

    def unsqueeze(self, dim: int) -> "StoredTensor":
        order: list[int | None] = list(range(len(self.shape)))
        order.insert(dim % (len(order) + 1), None)
        return self._arranged(order)

    def squeeze(self, dim: int) -> "StoredTensor":
        return self._arranged([d for d in range(self.ndim) if d != dim % self.ndim or self.shape[d] != 1])

    def transpose(self, dim0: int, dim1: int) -> "StoredTensor":
        order = list(range(len(self.shape)))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self._arranged(order)

    def _arranged(self, order: Sequence[int | None]) -> "StoredTensor":
        def pick(items: tuple[Any, ...], added: Any) -> tuple[Any, ...]:
            return tuple(added if dim is None else items[dim] for dim in order)

        pieces = (
            p._replace(
                window=Window(p.window.box, pick(p.window.dims, None)), place=pick(p.place, slice(0, 1))
            )
            for p in self.pieces
        )
        return StoredTensor(pick(self.shape, 1), tuple(pieces))

    def contiguous(self) -> "StoredTensor":
        return self
