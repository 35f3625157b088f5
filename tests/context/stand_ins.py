"""CUDA's attention kernels for CPU tensors, with the conventions and the demands of torch's source.

They are registered as the operators' own CPU kernels, so torch's derivative formulas call them too. Each
result is held to the shape of the meta kernel's.
"""

import contextlib
import math
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.attention import flex_attention
from torch.utils._pytree import tree_map_only

from torch_5d.kernels.attention import backends, cudnn, flex


def varlen_mask(q_edges, k_edges, max_q, max_k, causal, left, right):
    """[queries, keys]. Windows count from each sequence's bottom right corner."""
    assert q_edges.dtype == k_edges.dtype == torch.int32 and q_edges.shape == k_edges.shape
    assert q_edges.is_contiguous() and k_edges.is_contiguous() and q_edges[0] == k_edges[0] == 0
    assert max_q > 1, "One query a sequence is laid out for decoding."
    left, right = (-1 if x >= max_k else x for x in (left, 0 if causal else right))
    if left >= 0 > right:
        right = max_k
    seen = torch.zeros(q_edges[-1], k_edges[-1], dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(q_edges.tolist()), pairwise(k_edges.tolist()), strict=True):
        assert 0 <= b - a <= max_q and 0 <= d - c <= max_k
        ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]
        seen[a:b, c:d] = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
    return seen


def flex_mask(mask):
    """[queries, keys], as the compiled kernel has it: only listed blocks count, and full ones unasked."""
    queries, keys = (torch.arange(n) for n in mask.seq_lengths)

    def listed(counts, indices):
        assert counts.dtype == indices.dtype == torch.int32
        used = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        blocks = torch.zeros_like(used).scatter_(1, indices[0, 0].long(), used)
        return blocks[queries // mask.BLOCK_SIZE[0]][:, keys // mask.BLOCK_SIZE[1]]

    partial = listed(mask.kv_num_blocks, mask.kv_indices)
    full = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    return full | (partial & mask.mask_mod(None, None, queries[:, None], keys))


def _scores(q, k, seen, scale):
    """On [..., heads, tokens, size]."""
    return (q @ _repeated(k, q).mT * scale).masked_fill(~seen, -math.inf)


def _repeated(x, q):
    return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3)


def _forward(q, k, v, seen, scale):
    scores = _scores(q, k, seen, scale)
    return scores.softmax(-1).nan_to_num() @ _repeated(v, q), scores.logsumexp(-1)


def _backward(grad, q, k, v, out, lse, seen, scale):
    weights = (_scores(q, k, seen, scale) - lse[..., None]).exp()
    d_scores = weights * (grad @ _repeated(v, q).mT - (grad * out).sum(-1, keepdim=True)) * scale
    dk, dv = (x.unflatten(-3, (k.shape[-3], -1)).sum(-3) for x in (d_scores.mT @ q, weights.mT @ grad))
    return d_scores @ _repeated(k, q), dk, dv


def _assert_aligned(*tensors):
    for x in tensors:
        assert x.stride(-1) == 1 and not any(
            n % 8 for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])
        )


def _like(tensors, results):
    return tuple(torch.empty_like(x).copy_(y) for x, y in zip(tensors, results, strict=True))


def _varlen(q, k, v, q_edges, k_edges, max_q, max_k, dropout, causal, debug, *, scale, **window):
    _assert_aligned(q, k, v)
    assert q.ndim == 3 and k.shape == v.shape and q.shape[2] == k.shape[2] <= 256 and not dropout
    seen = varlen_mask(q_edges, k_edges, max_q, max_k, causal, *window.values())
    out, lse = _forward(*(x.transpose(0, 1) for x in (q, k, v)), seen, scale)
    rng = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return *_like([q], [out.transpose(0, 1)]), lse.masked_fill(lse.isinf(), math.inf), *rng, q.new_empty(0)


def _varlen_backward(grad, q, k, v, out, lse, *arguments, scale, **window):
    *lengths, _, causal, _, _ = arguments
    _assert_aligned(q, k, v, grad.contiguous(), out.contiguous())
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and grad.shape == out.shape == q.shape
    seen = varlen_mask(*lengths, causal, *window.values())
    grads = _backward(*(x.transpose(0, 1) for x in (grad, q, k, v, out)), lse, seen, scale)
    return _like((q, k, v), [x.transpose(0, 1) for x in grads])


def _top_left(q, k, causal):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    return seen.tril() if causal else seen


def _cudnn(q, k, v, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    _assert_aligned(q, k, v)
    assert bias is None and with_lse and not dropout and q.transpose(1, 2).is_contiguous()
    out, lse = _forward(q, k, v, _top_left(q, k, causal), scale)
    out, rng = out.transpose(1, 2).contiguous().transpose(1, 2), torch.empty((), dtype=torch.long)
    return out, lse[..., None], None, None, q.shape[2], k.shape[2], rng, rng.clone(), None


def _cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, *arguments, scale):
    *lengths, _, causal = arguments
    _assert_aligned(q, k, v, out)
    assert lengths == [None, None, q.shape[2], k.shape[2]] and out.transpose(1, 2).is_contiguous()
    assert lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
    return _like((q, k, v), _backward(grad, q, k, v, out, lse[..., 0], _top_left(q, k, causal), scale))


KERNELS = {
    "_flash_attention_forward": _varlen,
    "_flash_attention_backward": _varlen_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
}


def _flex(q, k, v, mask, inner, cap, small):
    assert mask.seq_lengths == (q.shape[2], k.shape[2])
    scores = (_scores(q, k, torch.tensor(True), inner).tanh() * cap).masked_fill(~flex_mask(mask), -math.inf)
    unseen = scores.isinf().all(-1)
    scores = scores.masked_fill(unseen[..., None], 0)
    out = scores.softmax(-1) @ _repeated(v, q)
    return out.masked_fill(unseen[..., None], 0), scores.logsumexp(-1).masked_fill(unseen, -math.inf)


@contextlib.contextmanager
def cuda_route(*, real_flex=False):
    """CPU tensors of any dtype take a GPU's route. It yields a list of the kernels that have run.

    With `real_flex`, torch's own FlexAttention is traced and run in its unfused form.
    """
    ran = []

    def checked(name):
        def run(*args, **kwargs):
            ran.append(name.removeprefix("_scaled_dot_product").strip("_"))
            results = KERNELS[name](*args, **kwargs)
            on_meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
            expected = getattr(torch.ops.aten, name).default(*on_meta, **kwargs)
            assert [getattr(x, "shape", x) for x in results] == [getattr(x, "shape", x) for x in expected]
            return results

        return run

    def compiled():
        ran.append("flex")
        return (
            torch.compile(flex.capped_attention(), backend="aot_eager", fullgraph=True)
            if real_flex
            else _flex
        )

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(backends, "has_varlen", lambda q, size: True),
        mock.patch.object(cudnn, "MULTIPLE", 4),
        mock.patch.multiple(flex, BLOCK=8, supports=lambda *_: True, _compiled=compiled),
        mock.patch.object(
            flex_attention, "_validate_device", lambda *_: None
        ),  # It refuses a CPU's backward.
    ):
        for name in KERNELS:
            library.impl(name, checked(name), "CPU")
        yield ran
