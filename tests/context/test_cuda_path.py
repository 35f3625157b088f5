"""The calls to CUDA's kernels, without a GPU: shapes on meta tensors, and numbers on stand-ins."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.context.reference import assert_exact, features, inputs, packed, with_gradients
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import compat


class Kernels(TorchDispatchMode):
    """Notes which kernels run, and holds their arguments to CUDA's alignment."""

    def __init__(self):
        super().__init__()
        self.used = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__:
            self.used.add(func.__name__.split("_")[4])
            for x in args:
                if isinstance(x, torch.Tensor) and x.ndim == 4:
                    assert x.stride(-1) == 1 and not any(
                        n % 8 for n in (x.storage_offset(), *x.stride()[:-1])
                    )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("dtype", "size", "v_size", "options", "used"),
    [
        (torch.bfloat16, 192, 128, {}, {"flash"}),
        (torch.bfloat16, 64, 64, {"documents": packed([1500, 1501])}, {"flash"}),
        (torch.float16, 20, 20, {"documents": packed([2900, 50, 51])}, {"flash", "efficient"}),
        (torch.float32, 64, 64, {"padding": torch.arange(3001)[None] % 9 == 0}, {"efficient"}),
        (torch.float64, 8, 8, {}, set()),
    ],
)
def test_shapes(dtype, size, v_size, options, used):
    tensors = [x.to("meta") for x in inputs(3001, batch=1, size=size, v_size=v_size, dtype=dtype)]
    tokens = Tokens(None, 3001, **options)
    with Kernels() as kernels:
        out, *gradients = with_gradients(lambda q, k, v: attend(q, k, v, tokens), *tensors)
    assert [(x.shape, x.dtype) for x in (*gradients, out)] == [(x.shape, dtype) for x in tensors]
    assert out.transpose(1, 2).is_contiguous() and kernels.used == used


def efficient(q, k, v, bias, with_lse, dropout, causal, *, scale):
    assert k.shape[1] == q.shape[1] and (bias is None or bias.shape[:3] == q.shape[:3])
    out, lse = compat.cpu_attention(q, k, v, dropout, causal, attn_mask=bias, scale=scale)
    return out, F.pad(lse, (0, -lse.shape[-1] % 32), value=torch.inf), None, None


def efficient_backward(grad, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal, *, scale):
    assert lse.shape[-1] % 32 == 0 and lse.is_contiguous() and out.transpose(1, 2).is_contiguous()
    lse = lse[..., : q.shape[2]]
    options = {"attn_mask": bias, "scale": scale}
    return *compat.cpu_attention_backward(grad, q, k, v, out, lse, dropout, causal, **options), None


@pytest.mark.parametrize("name", ["causal", "packed", "holes", "window", "sinks"])
def test_numbers(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_meta", True, raising=False)
    monkeypatch.setattr(compat, "efficient_attention", efficient)
    monkeypatch.setattr(compat, "efficient_attention_backward", efficient_backward)
    assert_exact(None, inputs(45, size=12, v_size=6), **features(45)[name])
