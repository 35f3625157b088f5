"""Large buffers that are quick to touch.

On a CPU the first write to fresh memory costs a millisecond a megabyte in page faults, as much as sending
it to another rank. Linux gives huge pages to a range that asks for them, which takes most of that away.
"""

import ctypes
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

_HUGE = 2**21
_MADVISE = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def prefer_huge_pages(x: Tensor) -> Tensor:
    """Only a hint, for a tensor whose memory has not been written yet."""
    if _MADVISE and type(x) in (Tensor, torch.nn.Parameter) and x.is_cpu:
        storage = x.untyped_storage()
        if storage.nbytes() >= 2 * _HUGE:
            start = -(-storage.data_ptr() // _HUGE) * _HUGE
            length = (storage.data_ptr() + storage.nbytes() - start) // _HUGE * _HUGE
            _MADVISE(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return x


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> Tensor:
    return prefer_huge_pages(torch.empty(tuple(shape), dtype=dtype, device=device))
