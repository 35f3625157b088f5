"""cuDNN's attention, for plain tiles: unmasked, or a causal square.

It is the fastest on Hopper, but compiles for each new shape. So it gets only shapes that come again.
"""

import functools
import os

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from torch_5d.core import compat
from torch_5d.kernels.attention.call import ALL, Gradients, KernelCall, Scoring, aligned
from torch_5d.kernels.attention.slices import MaskSlice

MULTIPLE = 128  # of tokens in a chunk. Fixed lengths are such, and those that follow the data seldom are.


def is_preferred(q: Tensor, v_size: int) -> bool:
    """Whether torch's own attention would train such heads on cuDNN."""
    size = q.shape[-1]
    if not q.is_cuda:  # The meta device stands for an H100.
        return not (size % 8 or v_size % 8) and (max(size, v_size) <= 128 or (size, v_size) == (192, 128))
    allowed = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    # With this set, torch lays the log-sum-exp out by token, and would misread ours without an error.
    ragged = os.environ.get("TORCH_CUDNN_SDPA_AVOID_RECOMPILE") == "1"
    return allowed and not ragged and _is_chosen(q.device, q.dtype, size, v_size)


@functools.cache
def _is_chosen(device: torch.device, dtype: torch.dtype, size: int, v_size: int) -> bool:
    shapes = [(1, 2, MULTIPLE, size), (1, 1, MULTIPLE, size), (1, 1, MULTIPLE, v_size)]
    with torch.inference_mode(False), torch.enable_grad():  # Backward takes fewer head sizes.
        q, k, v = (torch.empty(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes)
        return (
            compat.sdpa_choice(q, k, v, is_causal=True, enable_gqa=True) == SDPBackend.CUDNN_ATTENTION.value
        )


def plan(slices: list[MaskSlice], rows: int, chunk: int) -> list[KernelCall] | None:
    """None unless all `rows` have the same slices, made of plain tiles whose sides are whole chunks."""
    first = [piece for piece in slices if piece.row == 0]
    if chunk % MULTIPLE or [piece[1:] for piece in slices] != [piece[1:] for piece in first] * rows:
        return None
    calls: list[KernelCall] = []
    for piece in first:
        q, k = piece.queries, piece.keys
        square = len(q) if piece.has_upper_edge else 0
        skewed = square and q[-1] + piece.high != k[-1]
        if piece.has_lower_edge or skewed or len(q) % chunk or len(k) % chunk:
            return None
        parts = (k[: len(k) - square], False), (k[len(k) - square :], True)
        calls += [CudnnCall(q, keys, causal) for keys, causal in parts if keys]
    return calls


class CudnnCall(KernelCall):
    def __init__(self, queries: range, keys: range, causal: bool) -> None:
        super().__init__(ALL, slice(queries.start, queries.stop), slice(keys.start, keys.stop))
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
        tensors = map(_by_head, (q.contiguous(), k, v))
        out, lse, *_ = compat.cudnn_attention(*tensors, None, True, 0.0, self.causal, scale=scoring.scale)
        return out.transpose(1, 2), lse.squeeze(3).transpose(1, 2)

    alone = forward

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scoring: Scoring
    ) -> Gradients:
        # torch caches cuDNN's graphs by the strides of q, k and v, and takes the others to be forward's.
        tensors = map(_by_head, (grad.contiguous(), q.contiguous(), k, v, out.contiguous()))
        lse = lse.transpose(1, 2).clone(memory_format=torch.contiguous_format).unsqueeze(3)
        rng = q.new_empty((), dtype=torch.long)  # Read only by dropout.
        lengths = None, None, q.shape[1], k.shape[1]
        dq, dk, dv = compat.cudnn_attention_backward(
            *tensors, lse, rng, rng, None, *lengths, 0.0, self.causal, scale=scoring.scale
        )
        return dq.transpose(1, 2), dk.transpose(1, 2), dv.transpose(1, 2)


def _by_head(x: Tensor) -> Tensor:
    return aligned(x, x.shape[-1]).transpose(1, 2)
