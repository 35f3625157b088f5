"""Stands in for the fast kernels of recurrent layers, by what each saves and what it makes on the way.

The sizes are read from flash-linear-attention 0.6, mamba-ssm 2 and causal-conv1d.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_5d.core import patch
from torch_5d.models.hf import recurrent
from torch_5d.models.hf.recurrent import Recurrence

_CHUNK = 64  # of the delta rule
_FLOAT = 4  # bytes


class _Needs(NamedTuple):
    """Besides its result and its inputs' gradients. Sizes are in bytes."""

    saved: list[Tensor]
    made: int = 0  # and saved
    forward: int = 0  # temporaries, as is the next
    backward: int = 0


def _delta_rule(given: dict[str, Any], result: Tensor) -> _Needs:
    q, v, g, beta = (given[name] for name in ("query", "value", "g", "beta"))
    heads = v.shape[:3].numel()  # of all tokens
    keys, triangle = heads * q.size(3) * v.itemsize, heads * _CHUNK * v.itemsize
    states = keys * v.size(3) // _CHUNK  # one for each chunk
    # Kimi's decay has an entry for each feature, and its kernel a second triangle, and gradients in fp32.
    kimi = g.ndim == 4
    made = 2 * q.nbytes + g.numel() * _FLOAT + triangle * (1 + kimi)
    forward = keys * (1 + kimi) + 2 * v.nbytes + states
    return _Needs([v.contiguous(), beta], made, forward, 2 * states + keys * (4 + 4 * kimi) + 3 * v.nbytes)


def _mamba_2(given: dict[str, Any], result: Tensor) -> _Needs:
    x, dt, b, c, chunk = (given[name] for name in ("hidden_states", "dt", "B", "C", "chunk_size"))
    states, scores = x.numel() * b.size(3) // chunk, b.shape[:3].numel() * chunk * _FLOAT
    forward = states * (_FLOAT + x.itemsize) + scores
    return _Needs([x, dt, b, c, result], dt.numel() * _FLOAT, forward, 2 * forward + states * _FLOAT)


def _mamba(given: dict[str, Any], result: Tensor) -> _Needs:
    tensors = (given.get(name) for name in recurrent.MAMBA.by_token)
    return _Needs(
        [x if x.stride(2) == 1 else x.contiguous() for x in tensors if x is not None], result.nbytes
    )


_NEEDS = {
    recurrent.DELTA_RULE: _delta_rule,
    recurrent.MAMBA_2: _mamba_2,
    recurrent.MAMBA: _mamba,
    recurrent.CONVOLUTION: lambda given, result: _Needs([given["hidden_states"]]),
}


def _bytes(count: int) -> Tensor:
    return torch.empty(count, dtype=torch.uint8, device="meta")


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kind: Recurrence, given: dict[str, Any], *tensors: Tensor) -> Tensor:
        result = torch.empty_like(tensors[0])
        needs = _NEEDS[kind](given, result)
        ctx.save_for_backward(*needs.saved, _bytes(needs.made))
        ctx.temporaries, ctx.inputs = needs.backward, [(x.shape, x.dtype) for x in tensors]
        _bytes(needs.forward)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads = [grad.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs]
        _bytes(ctx.temporaries)
        return None, None, *grads


@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    def compute(kind: Recurrence, function: Any, positional: int, given: dict[str, Any]) -> Tensor:
        tensors = [x for name in kind.by_token + kind.by_head if (x := given.get(name)) is not None]
        return _Kernel.apply(kind, given, *tensors)

    with patch.replaced(Recurrence, "compute", compute):
        yield
