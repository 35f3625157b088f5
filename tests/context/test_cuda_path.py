"""The calls to CUDA's kernels, without a GPU: shapes and counts on meta tensors, and numbers on stand-ins."""

import functools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline

from benchmarks.attention import BATCHES, LENGTH, Meter, count_batch, needed_pairs
from tests.context.reference import assert_exact, exact, features, inputs, packed, with_gradients
from tests.context.stand_ins import cuda_route
from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens
from torch_5d.core import activation_checkpointing, compat
from torch_5d.kernels import forms
from torch_5d.kernels.attention import backends, cudnn, fused
from torch_5d.kernels.attention.call import Scoring


class Aligned(Meter):
    """Holds the kernels' arguments to CUDA's alignment."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten" and "attention" in func.__name__:
            for x in args:
                if isinstance(x, torch.Tensor) and x.ndim > 2 and x.element_size() == args[0].element_size():
                    assert x.stride(-1) == 1
                    assert x.shape[-1] % 32 == 0 or not any(
                        n % 8 for n in (x.storage_offset(), *x.stride()[:-1])
                    )
        return super().__torch_dispatch__(func, types, args, kwargs)


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize(
    ("dtype", "size", "v_size", "mask", "options", "used"),
    [
        (torch.bfloat16, 192, 128, {}, {}, {"cudnn"}),
        (torch.bfloat16, 256, 256, {}, {}, {"varlen"}),
        (torch.bfloat16, 192, 128, {"documents": packed([1500, 1572])}, {}, {"varlen"}),
        (torch.float16, 20, 20, {"documents": packed([2900, 50, -122])}, {}, {"varlen"}),
        (torch.bfloat16, 64, 64, {"documents": packed([3072])}, {"causal": False}, {"cudnn"}),
        (torch.bfloat16, 256, 256, {}, {"softcap": 50.0, "window": 100}, set()),
        (torch.bfloat16, 64, 64, {"padding": torch.arange(3072)[None] % 9 == 0}, {}, {"efficient"}),
        (torch.bfloat16, 512, 512, {}, {}, {"efficient"}),
        (torch.float32, 64, 64, {"documents": packed([2900, 50, 122])}, {}, {"efficient"}),
        (torch.float64, 8, 8, {}, {}, set()),
    ],
)
def test_shapes(dtype, size, v_size, mask, options, used, selective):
    shapes = [(4, size), (2, size), (2, v_size), (4, v_size)]
    tensors = [torch.empty(1, 3072, *s, dtype=dtype, device="meta").transpose(1, 2) for s in shapes]
    function = functools.partial(attend, tokens=Tokens(None, 3072, **mask), **options)
    with (
        Aligned() as meter,
        activation_checkpointing.using_saved(activation_checkpointing.SavedResults() if selective else None),
    ):
        out, *gradients = with_gradients(function, *tensors)
    assert [(x.shape, x.dtype) for x in (*gradients, out)] == [(x.shape, dtype) for x in tensors]
    assert out.transpose(1, 2).is_contiguous()
    assert set(meter.kernels) == used


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_layer_makes_one_call_each_way(name, recompute):
    (meter,) = count_batch(name, 1, recompute=recompute)
    assert meter.kernels == ["varlen", "varlen"]
    assert meter.pairs == 2 * needed_pairs(name)


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("size", "transport"), [(2, "ring"), (8, "ring"), (2, "all-gather"), (2, "ulysses")])
def test_ranks_compute_just_the_pairs_needed(name, size, transport):
    meters = count_batch(name, size, transport=transport)
    assert {kernel for meter in meters for kernel in meter.kernels} <= {"varlen", "cudnn"}
    shares = size if transport == "ulysses" else 1  # Each has all pairs, for some heads.
    assert sum(meter.pairs for meter in meters) == 2 * shares * needed_pairs(name)


@pytest.mark.parametrize("name", BATCHES)
def test_a_ring_adds_few_of_the_kernels_blocks_to_those_of_one_call(name):
    one, eight = (sum(meter.blocked for meter in count_batch(name, size)) for size in (1, 8))
    assert eight <= 1.25 * one


@pytest.mark.parametrize(
    ("lacks", "softcap", "kernel"),
    [
        (None, None, "cudnn"),
        (None, 50.0, "flex"),
        ("dense cuDNN", None, "varlen"),
        ("Triton", 50.0, backends.GPU_UNFUSED),
        ("flash", None, backends.GPU),
    ],
)
def test_a_kernel_that_cannot_run_here_is_not_chosen(lacks, softcap, kernel, monkeypatch):
    shape, where = (1, 256, 4, 64), {"is_cuda": True, "is_cpu": False, "is_meta": False}
    q = SimpleNamespace(shape=shape, dtype=torch.bfloat16, device="cuda", element_size=lambda: 2, **where)
    monkeypatch.setenv("TORCH_CUDNN_SDPA_AVOID_RECOMPILE", "1" if lacks == "dense cuDNN" else "0")
    monkeypatch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: lacks != "flash")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(fused, "_runs_flash", fused._runs_flash.__wrapped__)
    monkeypatch.setattr(forms, "is_fused", lambda _: lacks != "Triton")
    monkeypatch.setattr(cudnn, "_is_chosen", lambda *_: True)
    assert backends.choose(q, 64, Scoring(1.0, softcap, 0.0, 0), Tokens(None, 256).documents).kernel == kernel


def test_a_plain_ring_makes_one_cudnn_call_a_turn():
    meters = count_batch(None, 4)
    assert sum(meter.pairs for meter in meters) == LENGTH * (LENGTH + 1)
    assert {kernel for meter in meters for kernel in meter.kernels} == {"cudnn"}
    timeline = "".join(event[0] for event in meters[1].events)  # Sends and kernels, forward and backward.
    assert_expected_inline(timeline, """skskskksksksskskskk""")


@pytest.mark.parametrize("name", features(16))
@pytest.mark.parametrize("selective", [False, True])
def test_numbers(name, selective):
    """Under selective checkpointing attention is our operator. Otherwise it may be torch's own node."""
    with (
        cuda_route() as ran,
        activation_checkpointing.using_saved(activation_checkpointing.SavedResults() if selective else None),
    ):
        assert_exact(None, inputs(16, v_size=16), **features(16)[name])
        assert_exact(None, inputs(17, size=12, v_size=6), layout={"multiple": 4}, **features(17)[name])
        assert_exact(None, [x.contiguous() for x in inputs(16, v_size=16)], **features(16)[name])
    assert ran or name in ("ids that return", "all padding")


@pytest.mark.parametrize("name", ["packed", "left and right padding", "window both ways", "sinks"])
def test_soft_caps(name):
    with cuda_route() as ran:
        assert_exact(None, inputs(37, v_size=4), softcap=1.5, **features(37)[name])
    assert set(ran) == {"flex"}


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True])
def test_soft_caps_through_torchs_flex_attention(compiled):
    def function(tokens, *tensors):
        return attend(*tensors, tokens, softcap=1.5)

    caller = torch.compile(function, backend="aot_eager", fullgraph=True) if compiled else function
    for length in (24, 45):
        tensors, mask = inputs(length), features(length)["packed"]
        with cuda_route(real_flex=True) as ran:
            actual = with_gradients(functools.partial(caller, Tokens(None, length, **mask)), *tensors)
        assert ran == ["flex"] * (1 + compiled)
        expected = exact(tensors, softcap=1.5, **mask)
        torch.testing.assert_close([x.double() for x in actual], expected, atol=2e-5, rtol=2e-5)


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
def test_numbers_in_fp32(name, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    monkeypatch.setattr(torch.Tensor, "is_meta", True, raising=False)
    monkeypatch.setattr(compat, "efficient_attention", efficient)
    monkeypatch.setattr(compat, "efficient_attention_backward", efficient_backward)
    with activation_checkpointing.using_saved(activation_checkpointing.SavedResults()):
        assert_exact(None, inputs(45, size=12, v_size=6), **features(45)[name])
