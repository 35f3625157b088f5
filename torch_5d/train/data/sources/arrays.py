"""Files of token ids. A record maps only its own part, so resident memory stays flat. A mark is a token."""

import math
import struct
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torch_5d.recipe.errors import InputError
from torch_5d.train.data.sources import Mark, Record, Shard

ARRAYS = (".bin", ".npy")
PIECE = 2**14  # Tokens in a record, unless they are shuffled.
_MEGATRON = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # That, a version, one of these codes, sequences and documents.
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # By the first number of a header of 1,024 bytes.


class TokenFile(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # Where the file, a row of it, or a document of its index ends.
    indexed: bool  # Whether those are all the ends, whatever the tokens are.


class _Index(NamedTuple):
    """Megatron's: a header, each sequence's length, each one's offset, and each document's first sequence."""

    path: Path
    dtype: str
    sequences: int
    documents: int  # With one more, for the end.

    def table(self, name: str) -> np.ndarray:
        dtype, before, count = {
            "lengths": ("<i4", 0, self.sequences),
            "offsets": ("<i8", 4 * self.sequences, self.sequences),
            "firsts": ("<i8", 12 * self.sequences, self.documents),
        }[name]
        return np.memmap(self.path, dtype, "r", _MEGATRON_HEADER.size + before, (count,))

    def size(self) -> int:
        """Of the file of tokens, in bytes."""
        if not self.sequences:
            return 0
        return int(self.table("offsets")[-1]) + int(self.table("lengths")[-1]) * np.dtype(self.dtype).itemsize

    def starts(self, first: int, stop: int) -> np.ndarray:
        """The tokens from `first` and before `stop` with which a document begins."""
        offsets, firsts, width = self.table("offsets"), self.table("firsts"), np.dtype(self.dtype).itemsize
        # numpy's own search would first copy these tables, which are not aligned.
        low, high = (bisect_left(firsts, bisect_left(offsets, token * width)) for token in (first, stop))
        return np.array([offsets[sequence] // width for sequence in firsts[low:high]], np.int64)


def shards(
    path: Path, dtype: str | None, vocab_size: int, piece: int | None, part: int | None
) -> list[Shard]:
    """The file whole, or in parts of about `part` bytes."""
    try:
        array = _described(path, dtype, vocab_size)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path} cannot be read as tokens: {str(error).rstrip('.')}.") from None
    piece = piece or PIECE
    step = max(1, array.count if part is None else math.ceil(part / array.dtype.itemsize / piece) * piece)
    return [partial(array.read, start, start + step, piece) for start in range(0, array.count, step)]


@dataclass(frozen=True)
class _Array:
    path: Path
    dtype: np.dtype
    offset: int
    count: int
    width: int
    index: _Index | None = None

    def read(self, start: int, stop: int, piece: int, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        stop = min(stop, self.count)
        for first in range(max(start, mark[0]), stop, piece):
            count = min(piece, stop - first)
            where = partial("{}, from token {}".format, self.path, first)
            yield Record(partial(self._mapped, first, count), 4 * count, where), (first + count, 0)

    def _mapped(self, first: int, count: int) -> TokenFile:
        try:
            ids = np.memmap(self.path, self.dtype, "r", self.offset + first * self.dtype.itemsize, (count,))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} cannot be read as tokens: {error}.") from None
        ends = np.arange(first + 1, first + count + 1) % self.width == 0
        if self.index:
            ends[self.index.starts(first + 1, first + count + 1) - first - 1] = True
        return TokenFile(np.array(ids, np.int64), ends, indexed=self.index is not None)


def _described(path: Path, given: str | None, vocab_size: int) -> _Array:
    with path.open("rb") as file:
        head = file.read(4096)
    if head.startswith(b"\x93NUMPY"):
        stored = np.load(path, mmap_mode="r", allow_pickle=False)
        if stored.dtype.kind not in "iu" or stored.ndim not in (1, 2) or not stored.flags.c_contiguous:
            raise ValueError(
                f"it holds {stored.dtype} of the shape {stored.shape}. Use integers in one or two "
                "dimensions, in C order"
            )
        return _Array(path, stored.dtype, stored.offset, stored.size, stored.shape[-1])
    if head.startswith(b"PK\3\4"):
        raise ValueError("it is a zip archive, as from torch.save. Write the ids with numpy's tofile")
    if index := _index_of(path):
        if (size := path.stat().st_size) != index.size():
            raise ValueError(
                f"it has {size:,} bytes, and {index.path.name} describes {index.size():,}. One of them is "
                "cut short, or of other data"
            )
        count = size // np.dtype(index.dtype).itemsize
        return _Array(path, np.dtype(index.dtype), 0, count, count, index)
    headed = _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"))
    dtype = np.dtype(headed or given or _usual(head, vocab_size))
    offset = 1024 if headed else 0
    count, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
    if rest or count < 0 or (headed and count != int.from_bytes(head[8:12], "little")):
        raise ValueError(
            f"its size does not fit its {dtype} tokens. It is cut short, or of another token_dtype"
        )
    return _Array(path, dtype, offset, count, count)


def _index_of(tokens: Path) -> _Index | None:
    if not (path := tokens.with_suffix(".idx")).is_file():
        return None
    with path.open("rb") as file:
        head = file.read(_MEGATRON_HEADER.size)
    magic, _, code, sequences, documents = _MEGATRON_HEADER.unpack(head.ljust(_MEGATRON_HEADER.size, b"\0"))
    if magic != _MEGATRON or code not in _MEGATRON_TYPES:
        raise ValueError(f"{path.name} is no Megatron index of integers")
    if path.stat().st_size < _MEGATRON_HEADER.size + 12 * sequences + 8 * documents:
        raise ValueError(f"{path.name} is cut short")
    return _Index(path, _MEGATRON_TYPES[code], sequences, documents)


def _usual(head: bytes, vocab_size: int) -> str:
    """The narrowest type that holds the vocabulary, unless the file looks wider."""
    dtype = "uint16" if vocab_size <= 2**16 else "uint32"
    ids = np.frombuffer(head[: len(head) // 8 * 8], dtype)
    if len(ids) >= 16 and ids.any() and not ids[1::2].any():
        raise ValueError(f"as {dtype}, every second token is 0. State its type in torch_5d.token_dtype")
    return dtype
