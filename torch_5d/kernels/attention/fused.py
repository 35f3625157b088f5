"""One tile on torch's fused kernels, which store no scores.

Tensors are [batch, heads, tokens, size], and `lse` is each query's log-sum-exp. Backward takes the
output and `lse` of the whole row of tiles, which makes a tile's gradients its exact part of the sum.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat
from torch_5d.kernels.attention.call import Gradients

_WIDE_BELOW = 768  # queries, below which the CPU's backward kernel is quicker in fp32 than in 16 bits


def supports(q: Tensor) -> bool:
    return q.is_cpu or ((q.is_cuda or q.is_meta) and q.dtype != torch.float64)


def has_flash(q: Tensor, size: int) -> bool:
    """Whether an unmasked tile with heads of `size` runs on CUDA's flash kernel."""
    built = not q.is_cuda or _runs_flash(q.device)
    return supports(q) and built and q.element_size() == 2 and size % 8 == 0 and (size <= 192 or size == 256)


@functools.cache
def _runs_flash(device: torch.device) -> bool:
    """Some builds of torch leave it out."""
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(
        device
    ) >= (8, 0)


def forward(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    v_size, size = v.shape[-1], _common_size(q, v)
    q, k, v = _widen(q, size), _widen(k, size), _widen(v, size)
    if q.is_cpu:
        out, lse = compat.cpu_attention(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)
    elif bias is None and has_flash(q, size):
        out, lse, *_ = compat.flash_attention(q, k, v, 0.0, causal, scale=scale)
    else:
        k, v = _repeat(k, q), _repeat(v, q)
        out, lse, *_ = compat.efficient_attention(q, k, v, _aligned(bias, q), True, 0.0, causal, scale=scale)
        lse = lse[..., : q.shape[2]]
    return out if size == v_size else out[..., :v_size], lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Gradients:
    k_size, v_size, size = k.shape[-1], v.shape[-1], _common_size(q, v)
    grad, q, k, v, out = (_widen(x, size) for x in (grad, q, k, v, out))
    if q.is_cpu:
        if q.element_size() == 2 and q.shape[2] < _WIDE_BELOW:
            grad, q, k, v, out = (x.float() for x in (grad, q, k, v, out))
            bias = None if bias is None else bias.float()
        dq, dk, dv = compat.cpu_attention_backward(
            grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
        )
    elif bias is None and has_flash(q, size):
        rng = q.new_empty(2, dtype=torch.uint64), q.new_empty((), dtype=torch.uint64)  # Read only by dropout.
        lengths = (None, None, q.shape[2], k.shape[2])
        dq, dk, dv = compat.flash_attention_backward(
            grad, q, k, v, out, lse.contiguous(), *lengths, 0.0, causal, *rng, scale=scale
        )
    else:
        # The efficient kernel assumes the layouts that its own forward makes.
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        lse = F.pad(lse, (0, 0 if torch.version.hip else -lse.shape[-1] % 32), value=math.inf).contiguous()
        seed, wanted = torch.zeros((), dtype=torch.long, device="cpu"), [True, True, True, False]
        tensors = grad, q, _repeat(k, q), _repeat(v, q), _aligned(bias, q), out, lse
        dq, dk, dv, _ = compat.efficient_attention_backward(
            *tensors, seed, seed, 0.0, wanted, causal, scale=scale
        )
        if k.shape[1] != q.shape[1]:
            dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
    return (
        (dq, dk, dv) if k_size == v_size == size else (dq[..., :k_size], dk[..., :k_size], dv[..., :v_size])
    )


def _common_size(q: Tensor, v: Tensor) -> int:
    """Flash kernels take one head size for keys and values. Zeros at a head's end change no result."""
    size = max(q.shape[-1], v.shape[-1])
    return size if q.is_cpu else size + -size % 8


def _widen(x: Tensor, size: int) -> Tensor:
    if x.shape[-1] != size:
        x = F.pad(x.transpose(1, 2), (0, size - x.shape[-1])).transpose(1, 2)
    aligned = x.is_cpu or not any(n % 8 for n in (x.storage_offset(), *x.stride()[:-1]))
    return x if aligned and x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _repeat(x: Tensor, q: Tensor) -> Tensor:
    return x if x.shape[1] == q.shape[1] else x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _aligned(bias: Tensor | None, q: Tensor) -> Tensor | None:
    """The efficient kernel does not broadcast a bias, and wants each row to start on a multiple of 16."""
    if bias is None:
        return None
    keys = bias.shape[-1]
    return F.pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)
