"""Files of token ids. A record maps only its own part, so resident memory stays flat. A mark is a token."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from torch_5d.train.data.sources import Mark, Record, Shard
from torch_5d.train.errors import InputError

ARRAYS = (".bin", ".npy")
PIECE = 2**14  # Tokens in a record, unless they are shuffled.
_MEGATRON = b"MMIDIDX\0\0"  # Then a version of 8 bytes, and one of these codes.
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_LLM_C_TYPES = {20240520: "uint16", 20240801: "uint32"}  # By the first number of a header of 1,024 bytes.


class Stored(NamedTuple):
    ids: np.ndarray
    ends: np.ndarray  # Where the file, or a row of it, ends.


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

    def read(self, start: int, stop: int, piece: int, mark: Mark) -> Iterator[tuple[Record, Mark]]:
        stop = min(stop, self.count)
        for first in range(max(start, mark[0]), stop, piece):
            count = min(piece, stop - first)
            where = partial("{}, from token {}".format, self.path, first)
            yield Record(partial(self._mapped, first, count), 4 * count, where), (first + count, 0)

    def _mapped(self, first: int, count: int) -> Stored:
        try:
            ids = np.memmap(self.path, self.dtype, "r", self.offset + first * self.dtype.itemsize, (count,))
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path} cannot be read as tokens: {error}.") from None
        return Stored(np.array(ids, np.int64), np.arange(first + 1, first + count + 1) % self.width == 0)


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
    headed = _LLM_C_TYPES.get(int.from_bytes(head[:4], "little"))
    dtype = np.dtype(headed or _indexed(path) or given or _usual(head, vocab_size))
    offset = 1024 if headed else 0
    count, rest = divmod(path.stat().st_size - offset, dtype.itemsize)
    if rest or count < 0 or (headed and count != int.from_bytes(head[8:12], "little")):
        raise ValueError(
            f"its size does not fit its {dtype} tokens. It is cut short, or of another token_dtype"
        )
    return _Array(path, dtype, offset, count, count)


def _indexed(path: Path) -> str | None:
    """The type that a Megatron index beside the file states."""
    if not (index := path.with_suffix(".idx")).is_file():
        return None
    with index.open("rb") as file:
        head = file.read(len(_MEGATRON) + 9)
    if head[:-9] != _MEGATRON or head[-1] not in _MEGATRON_TYPES:
        raise ValueError(f"{index.name} is no Megatron index of integers")
    return _MEGATRON_TYPES[head[-1]]


def _usual(head: bytes, vocab_size: int) -> str:
    """The narrowest type that holds the vocabulary, unless the file looks wider."""
    dtype = "uint16" if vocab_size <= 2**16 else "uint32"
    ids = np.frombuffer(head[: len(head) // 8 * 8], dtype)
    if len(ids) >= 16 and ids.any() and not ids[1::2].any():
        raise ValueError(f"as {dtype}, every second token is 0. State its type in torch_5d.token_dtype")
    return dtype
