"""Chooses the kernel for a call of attention, and plans its launches on a block of keys."""

import sys
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.kernels.attention import cudnn, flex, fused, slices, varlen
from torch_5d.kernels.attention.call import ALL, KernelCall, Scoring
from torch_5d.kernels.attention.masks import Documents
from torch_5d.kernels.attention.regions import Mask
from torch_5d.kernels.attention.tiled import TileCall
from torch_5d.kernels.attention.tiles import Grain, TileMask, plan_tiles

# The CPU kernel skips hidden keys only 512 at a time, so strips of 128 save a third of a short triangle.
CPU = Grain(strip=128, width=8192, core=512, triangle=128)
CPU_NARROW = Grain(strip=256, width=8192, core=512, triangle=256)
CPU_UNFUSED = Grain(strip=128, width=512, core=512, triangle=0, bounded=True)
GPU = Grain(strip=1024, width=8192, core=1024, triangle=sys.maxsize)
GPU_UNFUSED = Grain(strip=1024, width=2048, core=1024, triangle=0, bounded=True)

_KEPT_PAIRS = 2**20  # The most in the masks of a block that a CPU keeps from layer to layer.
_MOST_RUNS = 4  # of a document. Its slices grow as their square, and past this masked tiles are fewer.


class Backend(NamedTuple):
    """All that a plan depends on, besides who sees whom."""

    kernel: str | Grain  # "cudnn", which leaves masked tiles to "varlen"; "flex"; or the sizes of tiles
    rows: int
    dtype: torch.dtype
    device: torch.device


def choose(q: Tensor, v_size: int, scoring: Scoring, documents: Documents) -> Backend:
    """`q` is [rows, tokens, heads, size]."""
    return Backend(_kernel(q, v_size, scoring, documents), q.shape[0], q.dtype, q.device)


def _kernel(q: Tensor, v_size: int, scoring: Scoring, documents: Documents) -> str | Grain:
    size = q.shape[3]
    if has_varlen(q, varlen.head_size(size, v_size)) and not scoring.dropout and documents.runs <= _MOST_RUNS:
        if not scoring.softcap:
            return "cudnn" if cudnn.is_preferred(q, v_size) else "varlen"
        if flex.supports(q, v_size):
            return "flex"
    fuses = not scoring.softcap and not scoring.dropout and fused.supports(q)
    if not q.is_cpu:
        return GPU if fuses else GPU_UNFUSED
    if not fuses:
        return CPU_UNFUSED
    # With only a head or two, a call costs more than a thinner strip saves.
    return CPU if q.numel() > 128 * q.shape[1] else CPU_NARROW


def has_varlen(q: Tensor, size: int) -> bool:
    """ROCm's variable-length kernel has other conventions."""
    return not q.is_cpu and not torch.version.hip and fused.has_flash(q, size)


class Planner(NamedTuple):
    """Plans for a tensor of queries that holds the spans `queries` of each row."""

    backend: Backend
    mask: Mask
    queries: list[range]

    def calls(self, keys: list[range]) -> list[KernelCall]:
        """On a block that holds the spans `keys`."""
        if isinstance(grain := self.backend.kernel, Grain):
            return self._tiled(keys, grain)
        return self._sliced(slices.find(self.queries, keys, self.mask), keys)

    def halves(self, calls: list[KernelCall]) -> tuple[list[KernelCall], list[KernelCall]]:
        """The work of `calls` on the queries' own keys in two parts, to go before and after other work."""
        if isinstance(self.backend.kernel, Grain):
            return calls[::2], calls[1::2]
        found, edge = slices.find(self.queries, self.queries, self.mask), sum(map(len, self.queries)) // 2
        early, late = (
            self._sliced([part for piece in found for part in piece.part(half, piece.keys)], self.queries)
            for half in (range(edge), range(edge, sys.maxsize))
        )
        return early, late

    def _sliced(self, found: list[slices.MaskSlice], keys: list[range]) -> list[KernelCall]:
        kernel, rows, _, device = self.backend
        described = len(self.mask.documents.rows)
        if kernel == "cudnn" and (plain := cudnn.plan(found, described, len(self.queries[0]))) is not None:
            return plain
        if described < rows:
            found = [piece._replace(row=row) for row in range(rows) for piece in found]
        q_count, k_count = sum(map(len, self.queries)), sum(map(len, keys))
        flat = [piece.flattened(q_count, k_count) for piece in found]
        return (flex if kernel == "flex" else varlen).plan(flat, rows * q_count, rows * k_count, device)

    def _tiled(self, keys: list[range], grain: Grain) -> list[KernelCall]:
        _, rows, dtype, device = self.backend
        tiles = plan_tiles(self.queries, keys, self.mask, grain)
        masked = [tile for tile in tiles if tile.mask not in (TileMask.NONE, TileMask.CAUSAL)]
        pairs = sum(len(x.queries) * len(x.keys) * (rows if x.rows == ALL else 1) for x in masked)
        on_cpu, fuses = device.type == "cpu", not grain.bounded
        calls: list[KernelCall] = []
        for tile in tiles:
            calls.append(TileCall(tile, self.mask.documents, fuses, on_cpu and pairs <= _KEPT_PAIRS))
            # Autograd would run the CPU's backward kernel in 16 bits, which is slower than in 32.
            calls[-1].differentiable = fuses and not (on_cpu and dtype.itemsize == 2)
        return calls
