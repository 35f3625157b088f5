"""Quantised tensors, shown as the floating-point ones that they stand for. Any box is dequantised alone.

Each is a grid of blocks: a number is its code's value times its block's scale. Codes are fp8, or fp4 (E2M1)
with two to a byte, the low half first. A scale is a float, or a byte that holds an exponent (E8M0).
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_5d.core.errors import PlanError
from torch_5d.core.shard_spec import Box
from torch_5d.weights.boxes import extent, replaced
from torch_5d.weights.safetensors_io import DTYPES
from torch_5d.weights.stored_tensor import FLOATS, StoredPiece, StoredTensor

_FP8, _PACKED, _EXPONENTS = ("F8_E4M3", "F8_E5M2"), ("I8", "U8"), ("U8", "F8_E8M0")
_BLOCK, _MX_BLOCK = (128, 128), 32
_SLAB = 2**22  # numbers that are dequantised at once
_FOR_ACTIVATIONS = re.compile(r".*[._](activation|input)_scale")

Read = Callable[[StoredPiece, Box], Tensor]


def _fp4(codes: Tensor) -> Tensor:
    """[..., n] bytes -> [..., 2n] numbers"""
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
    codes = codes.contiguous().view(torch.uint8)
    return torch.cat([sizes, -sizes])[torch.stack([codes & 15, codes >> 4], -1).int()].flatten(-2)


@dataclass(frozen=True)
class BlockScaled:
    codes: StoredPiece
    scales: StoredPiece
    block: tuple[int, ...]
    dtype: torch.dtype  # that the numbers are rounded to

    def rounded(self, dtype: torch.dtype) -> "BlockScaled":
        return replace(self, dtype=dtype)

    def decode(self, box: Box, read: Read) -> Tensor:
        out = torch.empty(extent(box), dtype=self.dtype, device="cpu")
        step = max(_SLAB // math.prod(out.shape[1:]), 1)
        for first in range(0, len(out), step):
            start = box[0].start + first
            slab = replaced(box, 0, start, min(start + step, box[0].stop))
            out[first : first + step] = self._values(slab, read).mul_(self._scales(slab, read))
        return out

    def _values(self, box: Box, read: Read) -> Tensor:
        if self.codes.dtype in _FP8:
            return read(self.codes, box).float()
        # MXFP4's files give each block's bytes a dimension of their own.
        grouped, last = len(self.codes.place) > len(box), box[-1]
        unit = _MX_BLOCK if grouped else 2
        source = (*box[:-1], slice(last.start // unit, -(-last.stop // unit)), *self.codes.place[len(box) :])
        values = _fp4(read(self.codes, source)).flatten(len(box) - 1)
        return values.narrow(-1, last.start % unit, last.stop - last.start)

    def _scales(self, box: Box, read: Read) -> Tensor:
        grid = tuple(slice(s.start // n, -(-s.stop // n)) for s, n in zip(box, self.block, strict=True))
        scales = read(self.scales, grid if len(self.scales.place) == len(box) else self.scales.place)
        if self.scales.dtype in _EXPONENTS:
            scales = scales.contiguous().view(torch.float8_e8m0fnu)
        scales = scales.float().reshape(extent(grid))
        for dim, (s, n) in enumerate(zip(box, self.block, strict=True)):
            scales = scales.index_select(dim, torch.arange(s.start, s.stop, device="cpu") // n - s.start // n)
        return scales


def _block(key: str, shape: Sequence[int], grid: Sequence[int], stated: Sequence[int]) -> tuple[int, ...]:
    """The config's block if it fits, with smaller ones at the edges. Else the scales divide the tensor."""
    if math.prod(grid) == 1:
        return tuple(shape)
    if len(grid) == len(shape) >= len(stated):
        block = (*[1] * (len(shape) - len(stated)), *stated)
        if all(-(-size // n) == count for size, n, count in zip(shape, block, grid, strict=True)):
            return block
        if all(count and size % count == 0 for size, count in zip(shape, grid, strict=True)):
            return tuple(size // count for size, count in zip(shape, grid, strict=True))
    raise PlanError(
        f"{key} has the shape {list(shape)}, and its scales {list(grid)}, which is no grid of blocks of "
        f"{list(stated)}. Check weight_block_size in config.json, or download the files again."
    )


def _scale_of(key: str, stored: Mapping[str, StoredTensor], fp8: bool) -> str | None:
    module, dtype = key.removesuffix("weight"), stored[key].pieces[0].dtype
    if dtype in _PACKED and key.endswith("_blocks"):
        names = [f"{key.removesuffix('_blocks')}_scales"]
    elif dtype in _FP8 or (dtype == "I8" and fp8):  # Other methods' integers are not fp4.
        names = [f"{key}_scale_inv", f"{module}scale", f"{module}qscale_weight"]
    else:
        return None
    return next((name for name in names if name in stored), None)


def dequantised(stored: dict[str, StoredTensor], settings: Mapping[str, Any]) -> dict[str, StoredTensor]:
    """Without scales. A quantised tensor counts as stored in the dtype of the largest that is not."""
    fp8 = str(settings.get("quant_method")).lower() == "fp8"
    scales = {key: name for key in stored if (name := _scale_of(key, stored, fp8))}
    if not scales:
        return stored
    stated = settings.get("weight_block_size") or _BLOCK
    if not (isinstance(stated, list | tuple) and all(type(n) is int and n > 0 for n in stated)):
        raise PlanError(f"config.json has weight_block_size = {stated!r}. Use sizes, such as {list(_BLOCK)}.")
    dropped = {*scales.values(), *filter(_FOR_ACTIVATIONS.fullmatch, stored)}
    found = {key: x for key, x in stored.items() if key not in dropped}
    floats = [(math.prod(x.shape), x.pieces[0].dtype) for x in found.values() if x.pieces[0].dtype in FLOATS]
    dtype = max(floats, default=(0, "BF16"))[1]
    for key, name in scales.items():
        codes, grid = found.pop(key), stored[name]
        shape, grouped = codes.shape, key.endswith("_blocks")
        if grouped and (shape != (*grid.shape, _MX_BLOCK // 2) or len(shape) != 4):
            raise PlanError(
                f"{key} has the shape {list(shape)}, and its scales {list(grid.shape)}, which is not MXFP4. "
                "Download the files again, or use the unquantised checkpoint."
            )
        if codes.pieces[0].dtype in _PACKED:
            shape = (*shape[:-2], shape[-2] * _MX_BLOCK) if grouped else (*shape[:-1], 2 * shape[-1])
        block = _block(key, shape, grid.shape, (_MX_BLOCK,) if grouped else stated)
        decoder = BlockScaled(codes.pieces[0], grid.pieces[0], block, DTYPES[dtype])
        tensor = StoredTensor.of(codes.pieces[0].file, key, dtype, shape, decoder)
        # Experts compute with the transposes of MXFP4's matrices.
        found[key.removesuffix("_blocks")] = tensor.transpose(1, 2) if grouped else tensor
    return found
