"""Attention in one process, written out with a dense mask, and the comparison with it."""

import math

import torch

from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens


def dense_mask(length, *, causal=True, window=None, documents=None, padding=None):
    """[batch or 1, queries, keys]"""
    behind = torch.arange(length)[:, None] - torch.arange(length)
    seen = (behind >= 0 if causal else torch.ones_like(behind, dtype=torch.bool))[None]
    if window is not None:
        seen = seen & (behind.abs() < window)
    if documents is not None:
        seen = seen & (documents[:, :, None] == documents[:, None]) & (documents >= 0)[:, None]
    if padding is not None:
        seen = seen & ~padding[:, None]
    return seen


def attention(q, k, v, *, scale=None, softcap=None, sinks=None, **mask):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~dense_mask(q.shape[2], **mask)[:, None], -math.inf)
    sink = q.new_full(q.shape[1:2], -1e200) if sinks is None else sinks
    scores = torch.cat([scores, sink[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v


def inputs(length, *, batch=2, heads=4, kv_heads=2, size=8, v_size=None, dtype=torch.float32):
    """q, k, v and the output's gradient, laid out as a model has them."""
    generator = torch.Generator().manual_seed(length)
    shapes = [(heads, size), (kv_heads, size), (kv_heads, v_size or size), (heads, v_size or size)]
    return [torch.randn(batch, length, *s, generator=generator).to(dtype).transpose(1, 2) for s in shapes]


def with_gradients(function, *tensors):
    """The output and every input's gradient. The last tensor is the output's gradient."""
    leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
    out = function(*leaves)
    return [out.detach(), *torch.autograd.grad(out, leaves, tensors[-1])]


def exact(tensors, **options):
    def function(q, k, v, sinks=None):
        return attention(q, k, v, sinks=sinks, **options)

    return with_gradients(function, *(x.double() for x in tensors))


def local(x, tokens, fill=0.0):
    padded = torch.nn.functional.pad(x, (0, 0, 0, 1), value=fill)
    return padded.transpose(1, 2)[:, tokens.positions.clamp(max=tokens.length)].transpose(1, 2)


def assert_exact(group, tensors, *, sinks=None, documents=None, padding=None, layout=None, **options):
    """`attend` gives this rank's share of the output and gradients of one process."""
    q, k, v, grad = tensors
    extra = [] if sinks is None else [sinks]
    tokens = Tokens(group, q.shape[2], documents=documents, padding=padding, **(layout or {}))
    expected = exact([q, k, v, *extra, grad], documents=documents, padding=padding, **options)

    def function(q, k, v, sinks=None):
        return attend(q, k, v, tokens, sinks=sinks, **options)

    # What lies past the length is not zero in a model, and must not matter.
    *shares, grad = (local(x, tokens, fill=3.0) for x in tensors)
    actual = with_gradients(function, *shares, *extra, grad)
    assert actual[0].transpose(1, 2).is_contiguous()
    if extra and group is not None:
        torch.distributed.all_reduce(actual[4], group=group)
    expected[:4] = [local(x, tokens) for x in expected[:4]]
    tolerance = 1e-10 if q.dtype == torch.float64 else 2e-5
    for name, a, e in zip(["out", "dq", "dk", "dv", "dsinks"], actual, expected, strict=False):
        assert a.dtype == q.dtype
        torch.testing.assert_close(
            a.double(), e, rtol=tolerance, atol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def packed(*rows):
    """Ids from each row's lengths of documents. A negative length is that much padding."""
    return torch.tensor(
        [[i if n > 0 else -1 for i, n in enumerate(row) for _ in range(abs(n))] for row in rows]
    )


def features(n):
    """Options for `assert_exact` on two rows of `n` tokens and four heads, by name."""
    position = torch.arange(n)
    documents = packed([n // 3, 1, 2, n - n // 3 - 3], [-2, n // 2, n - n // 2 - 5, -3])
    ends = torch.stack([position < n // 3, position >= n // 2])
    holes = torch.rand(2, n, generator=torch.Generator().manual_seed(0)) < 0.3
    sinks = torch.tensor([-1.0, 0.0, 1.0, 4.0])
    return {
        "causal": {},
        "bidirectional": {"causal": False, "scale": 0.2},
        "packed": {"documents": documents},
        "packed, bidirectional": {"documents": documents, "causal": False},
        "ids that return": {"documents": torch.stack([position // 5 % 2, position % 3 - 1])},
        "left and right padding": {"padding": ends},
        "holes": {"padding": holes},
        "all padding": {"padding": torch.ones(2, n, dtype=torch.bool)},
        "window of one": {"window": 1},
        "window": {"window": n // 3},
        "window both ways": {"window": n // 4, "causal": False},
        "cap": {"softcap": 1.5},
        "sinks": {"sinks": sinks, "padding": ends},
        "all": {"documents": documents, "padding": holes, "window": n // 4, "softcap": 2.0, "sinks": sinks},
    }
