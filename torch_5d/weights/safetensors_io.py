"""Safetensors files, written and read as streams.

The library's own writer holds a whole file in memory and keeps the GIL, which would stall training.

A rank's shard ends with one more tensor, the CRC-32 of each block of the data before it. The manifest holds
the file's seal, a SHA-256 of its header and that table. So a range is checked by reading only its blocks.
"""

import ctypes
import hashlib
import json
import math
import os
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from torch_5d.weights.errors import DamageError

BLOCK = 2**20
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TABLE = "checksums"

Form = tuple[torch.dtype, Sequence[int]]


def nbytes(form: Form) -> int:
    return form[0].itemsize * math.prod(form[1])


def file_order(forms: Mapping[str, Form]) -> list[str]:
    """Wide types first, which aligns every tensor, and small tensors together, so that they share blocks."""
    return sorted(forms, key=lambda key: (-forms[key][0].itemsize, nbytes(forms[key])))


def header(forms: Mapping[str, Form], metadata: Mapping[str, str] | None = None) -> bytes:
    """For a file with these tensors, in this order."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for key, (dtype, shape) in forms.items():
        start, end = end, end + nbytes((dtype, shape))
        entries[key] = {"dtype": DTYPE_NAMES[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


def raw(x: Tensor) -> memoryview:
    """The bytes of `x`: its own memory, if it is contiguous and on the CPU."""
    x = x.detach().cpu().resolve_conj().resolve_neg().contiguous()
    array: Any = (ctypes.c_ubyte * x.nbytes).from_address(x.data_ptr())
    array.owner = x
    return memoryview(array).cast("B")


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> int:
    """Returns the file's size, once it is on the disk."""
    with path.open("wb") as file:
        for part in parts:
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
        return file.tell()


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> tuple[int, str]:
    """Returns the file's size and seal."""
    forms: dict[str, Form] = {key: (x.dtype, x.shape) for key, x in tensors.items()}
    order, blocks = file_order(forms), -(-sum(map(nbytes, forms.values())) // BLOCK)
    head = header({key: forms[key] for key in order} | {_TABLE: (torch.uint8, [4 * blocks])})
    seal = hashlib.sha256(head)

    def parts() -> Iterable[bytes | memoryview]:
        yield head
        sums, position = [0] * blocks, 0
        for key in order:
            yield (data := raw(tensors[key]))
            while data:
                index, taken = position // BLOCK, min(len(data), BLOCK - position % BLOCK)
                sums[index] = zlib.crc32(data[:taken], sums[index])
                data, position = data[taken:], position + taken
        seal.update(table := struct.pack(f"<{blocks}I", *sums))
        yield table

    return write_file(path, parts()), seal.hexdigest()


class Shard:
    """A rank's file, which gives only bytes that match their checksums."""

    def __init__(self, path: Path, size: int, seal: str, block: int) -> None:
        self.path, self.block = path, block
        with path.open("rb") as file:
            length = int.from_bytes(head := file.read(8), "little")
            head += file.read(min(length, size, 2**27))
            try:
                entries = json.loads(head[8:])
                self.length = range(size)[entries[_TABLE]["data_offsets"][0]]
            except (ValueError, LookupError, TypeError, RecursionError) as error:
                raise DamageError.of(f"the header of {path} is corrupt") from error
            self._start = len(head)
            file.seek(self._start + self.length)
            self._table = file.read(4 * -(-self.length // block) + 1)
        if hashlib.sha256(head + self._table).hexdigest() != seal:
            raise DamageError.of(f"{path} fails its checksum: it is corrupt, or from another save")
        self.spans: dict[str, list[int]] = {k: e["data_offsets"] for k, e in entries.items() if "shape" in e}

    def blocks(self, start: int, stop: int) -> tuple[int, Tensor]:
        """The whole blocks that cover this range of the data, and where they start."""
        start, stop = start - start % self.block, min(stop + -stop % self.block, self.length)
        values = torch.empty(stop - start, dtype=torch.uint8, device="cpu")
        with self.path.open("rb") as file:
            self._read(file, start, raw(values))
        return start, values

    def _read(self, file: BinaryIO, start: int, out: memoryview) -> None:
        file.seek(self._start + start)
        for at in range(0, len(out), self.block):
            part = out[at : at + self.block]
            (expected,) = struct.unpack_from("<I", self._table, (start + at) // self.block * 4)
            if file.readinto(part) != len(part) or zlib.crc32(part) != expected:  # type: ignore[attr-defined]
                first = self._start + start + at
                raise DamageError.of(
                    f"{self.path} is corrupt: bytes {first:,} to {first + len(part):,} fail their checksum"
                )
