"""Compiles each launch of the CUDA forms for an H100, through Triton's own way from arguments to a binary.

`test_triton.py` runs it. Tensors are at real models' widths, and hold nothing.
"""

import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from torch_5d.kernels import cuda


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype)


def rotary(tokens, interleaved=False, backward=False, size=128):
    q, k = (empty(2, tokens, heads, 128).transpose(1, 2) for heads in (32, 8))
    return q, k, empty(1, tokens, size), empty(1, tokens, size), interleaved, backward


def launches(n):
    """Each has a kernel's name and its arguments, for `n` tokens. A kernel's first is a Llama's."""
    x, wide, logits, bias = empty(n, 4096), empty(n, 14336), empty(n, 128256), empty(128256)
    ids, each = empty(n, dtype=torch.long), empty(n, dtype=torch.float32)
    return [
        ("rms_norm", (x, x[0], 1e-5, 0.0)),
        ("rms_norm_backward", (x, x, x[0], each, 0.0, True)),
        ("rms_norm_backward", (*[empty(n, 128, dtype=torch.float32)] * 2, empty(128), each, 1.0, False)),
        *(("gated_activation", (wide, wide, name)) for name in ("silu", "gelu")),
        *(
            ("gated_activation_backward", (wide, wide, wide, name, wide, wide))
            for name in ("silu", "gelu_tanh")
        ),
        (
            "merge_attention",
            (empty(n, 32, 128, dtype=torch.float32), empty(n, 32, 128), each[:, None].expand(n, 32)),
        ),
        ("rotary", rotary(n)),
        ("rotary", rotary(n, interleaved=True, backward=True, size=96)),
        ("softmax_statistics", (logits, None, ids, 1.0, 0.0)),
        ("softmax_statistics", (logits, bias, ids, 0.5, 30.0)),
        ("softmax_moments", (logits, None, ids, 1.0, 0.0)),
        ("softmax_moments", (logits, bias, ids, 0.5, 30.0)),
        ("cross_entropy_gradient", (logits, None, ids, 1.0, 0.0, each, each, each, 0.0)),
        ("cross_entropy_gradient", (logits, bias, ids, 0.5, 30.0, each, each, each, 1e-4)),
    ]


@pytest.fixture
def binaries(monkeypatch):
    """What each launch would run."""
    h100 = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(h100)
    found, run = [], triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        found.append(run(kernel, *args, warmup=True, **options))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return found


def test_each_kernel_compiles_once_for_any_number_of_tokens(binaries):
    first = {}
    for name, args in launches(16):
        getattr(cuda, name)(*args)
        assert binaries[-1].asm["cubin"] and ".target sm_90a" in binaries[-1].asm["ptx"]
        first.setdefault(name, binaries[-1].asm["ptx"])
    assert first.keys() == set(cuda.__all__) - {"start"}
    for name, ptx in first.items():
        assert re.search(r"ld\.global\S*\.v4\.b32", ptx), f"{name} does not load 16 bytes at a time"

    compiled = list(binaries)
    for tokens in (1, 7):
        binaries.clear()
        for name, args in launches(tokens):
            getattr(cuda, name)(*args)
        assert list(map(id, binaries)) == list(map(id, compiled))
