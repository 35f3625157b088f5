"""Attention in one process, written out with a dense mask, and the comparison with it."""

import math

import torch

from torch_5d.context.attention import attend
from torch_5d.context.tokens import Tokens

DESCRIBED = ("documents", "padding", "parents", "spans")


def dense_mask(length, *, causal=True, window=None, chunk=None, whole=False, **described):
    """[batch or 1, queries, keys]"""
    documents, padding, parents, spans = map(described.get, DESCRIBED)
    depths = torch.arange(length)[None]
    same = torch.ones(1, length, length, dtype=torch.bool)
    if parents is not None:
        same = torch.eye(length, dtype=torch.bool).repeat(len(parents), 1, 1)
        for row, token in (parents >= 0).nonzero().tolist():
            same[row, token] |= same[row, parents[row, token]]
        depths, same = same.sum(2) - 1, same | same.mT
    elif documents is not None:
        same = documents[:, :, None] == documents[:, None]
    if documents is not None:
        same = same & (documents >= 0)[:, None] & (documents >= 0)[:, :, None]
    if padding is not None:
        same = same & ~padding[:, None]
    behind = depths[:, :, None] - depths[:, None]
    seen = (behind >= 0) | (not causal)
    if window is not None:
        seen = seen & (behind.abs() < window)
    if spans is not None and causal:
        runs = torch.nn.functional.pad(spans.diff() != 0, (1, 0)).cumsum(1)
        seen = seen | ((runs[:, :, None] == runs[:, None]) & (spans >= 0)[:, None] & ((behind < 0) | whole))
    if chunk is not None:
        counted = depths if parents is not None else (depths - same.long().argmax(2)).clamp(min=0)
        seen = seen & (counted[:, :, None] // chunk == counted[:, None] // chunk)
    return seen & same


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


def assert_exact(group, tensors, *, sinks=None, layout=None, **options):
    """`attend` gives this rank's share of the output and gradients of one process."""
    q, k, v, grad = tensors
    extra = [] if sinks is None else [sinks]
    described = {name: options.pop(name, None) for name in DESCRIBED}
    tokens = Tokens(group, q.shape[2], **described, **(layout or {}))
    expected = exact([q, k, v, *extra, grad], **described, **options)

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


def tree(*rows):
    """Parents from each row's branches: the place of its first token's parent, and its length."""
    parents = []
    for row in rows:
        parents.append([])
        for parent, length in row:
            parents[-1] += [parent, *range(len(parents[-1]), len(parents[-1]) + length - 1)]
    return torch.tensor(parents)


def features(n):
    """Options for `assert_exact` on two rows of `n` tokens and four heads, by name."""
    position = torch.arange(n)
    documents = packed([n // 3, 1, 2, n - n // 3 - 3], [-2, n // 2, n - n // 2 - 5, -3])
    ends = torch.stack([position < n // 3, position >= n // 2])
    holes = torch.rand(2, n, generator=torch.Generator().manual_seed(0)) < 0.3
    sinks = torch.tensor([-1.0, 0.0, 1.0, 4.0])
    u = n // 16
    deep = [(-1, 8 * u), (5 * u - 1, 2 * u), (9 * u - 1, u), (5 * u - 1, n - 11 * u)]
    parents = tree(deep, [(-1, 2 * u), (-1, n - 9 * u), (n - 9 * u - 1, 3 * u), (0, 4 * u)])
    spans = torch.stack([position // (4 * u) % 3 - 1, torch.where(position > 2, 0, -1)])
    shared_span = torch.stack([torch.where(position < 4, 0, -1), torch.where(position >= n - 3, 0, -1)])
    return {
        "tree": {"parents": parents},
        "tree, window and spans": {"parents": parents, "window": 4 * u, "spans": shared_span},
        "tree, chunks and cap": {"parents": parents, "chunk": 3 * u, "softcap": 2.0},
        "spans": {"spans": spans, "documents": documents, "window": 3 * u},
        "chunks": {"chunk": 5 * u},
        "chunks after padding": {"chunk": 5 * u, "padding": ends},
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
