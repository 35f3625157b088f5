"""The fused kernels against their formulas in fp64, and against their meta kernels, at real models' sizes."""

import importlib
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.gpu.compare import against_formula, worst_error
from torch_5d.core.gradients import Accumulator
from torch_5d.kernels import activation, forms, loss, norm, rotary
from torch_5d.kernels.attention.merge import merge

_ALLOWED = {torch.float32: 3e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}  # One kernel rounds little.
_ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": partial(F.gelu, approximate="tanh")}


class MetaCheck(TorchDispatchMode):
    """Raises if a kernel's results are not laid out as its meta kernel says. `seen` has their names."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op in forms.KERNELS.values():
            self.seen.add(op.overloadpacket.__name__)
            real, meta = _layouts(result), _layouts(op(*tree_map_only(torch.Tensor, _on_meta, args)))
            if real != meta:
                raise AssertionError(f"{op} returns {real}, and its meta kernel {meta}.")
        return result


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def _layouts(result):
    return [(x.shape, x.stride(), x.dtype) for x in tree_leaves(result) if x is not None]


def _random(device, dtype, *shapes):
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device).add(0.5).to(dtype) for shape in shapes]


def rms_norm(device, dtype, shape, offset=0.0, frozen=False):
    x, weight = _random(device, dtype, shape, shape[-1:])

    def formula(x, weight=weight):
        return x * (x.square().mean(-1, keepdim=True) + 1e-3).rsqrt() * (weight.double() + offset)

    def ours(x, weight=weight):
        return norm.rms_norm(x, weight, 1e-3, offset)

    return against_formula(ours, formula, [x] if frozen else [x, weight], _ALLOWED[dtype])


def gated(device, dtype, shape, name, joined=False):
    inputs, function = [3 * x for x in _random(device, dtype, shape, shape)], _ACTIVATIONS[name]

    def ours(gate, up):
        if joined:
            return activation.gated_halves(torch.cat([gate, up], -1), name)
        return activation.gated(gate, up, name)

    return against_formula(ours, lambda gate, up: function(gate) * up, inputs, _ALLOWED[dtype])


def rotation(device, dtype, rows, tokens, heads, features, size, interleaved=False, tables=None):
    """Queries and keys are views of one projection. A table's halves differ, so that a swap shows."""
    shapes = (rows, tokens, sum(heads), features), *[(tables or rows, tokens, size)] * 2
    x, cos, sin = _random(device, dtype, *shapes)

    def formula(x):
        c, s = (t.double()[:, None].chunk(2, -1) for t in (cos, sin))
        a, b = (x[..., 0:size:2], x[..., 1:size:2]) if interleaved else x[..., :size].chunk(2, -1)
        second = 0 if interleaved else 1
        return torch.cat([a * c[0] - b * s[0], b * c[second] + a * s[second], x[..., size:]], -1)

    return against_formula(
        lambda x: rotary.rotary(*x.transpose(1, 2).split(heads, 1), cos, sin, interleaved),
        lambda x: formula(x.transpose(1, 2)).split(heads, 1),
        [x],
        _ALLOWED[dtype],
    )


def merged(device, dtype, shape, skipped=0):
    """Into all tokens of each row but the first `skipped`. The weights lie by head, as kernels' sums do."""
    rows, tokens, heads, size = shape
    total, weight = _random(
        device, torch.float32, (rows, skipped + tokens, heads, size), (rows, heads, tokens)
    )
    (part,), weight, exact = _random(device, dtype, shape), weight.sigmoid().mT, total.double()
    exact[:, skipped:].lerp_(part.neg_().double(), weight.double()[..., None])
    merge(total[:, skipped:], part, weight)
    return worst_error({"the output": (total, exact)}, _ALLOWED[torch.float32])


def moments(device, dtype, tokens, ranges, scale=1.0, cap=0.0, biased=False, banned=0):
    """What entropies and TRL's statistics are made of. The arguments are `cross_entropy`'s."""
    product, bias = _random(device, dtype, (tokens, sum(ranges)), (sum(ranges),))
    product, ids = 4 * product, torch.linspace(banned, sum(ranges) - 1, tokens, device=device).long()
    product[:, :banned] = -torch.inf
    final = scale * (product.double() + bias.double() * biased)[:, banned:]
    final = cap * torch.tanh(final / cap) if cap else final
    exact = {
        "the log-sum-exp": final.logsumexp(1),
        "the target's logit": final.gather(1, ids[:, None] - banned)[:, 0],
        "the largest logit": final.amax(1),
        "the mean logit": (final.softmax(1) * final).sum(1),
        "the log-sum-exp of the doubles": (2 * final).logsumexp(1),
    } | ({} if banned else {"the sum": final.sum(1)})
    parts = zip(product.split(ranges, 1), bias.split(ranges), accumulate(ranges, initial=0), strict=False)
    each = [loss.softmax_moments(x, b if biased else None, ids - start, scale, cap) for x, b, start in parts]
    found = zip(exact, loss.merge_moments(torch.stack(each)), strict=False)
    return worst_error({name: (x, exact[name]) for name, x in found}, _ALLOWED[torch.float32])


def cross_entropy(device, dtype, tokens, ranges, scale=1.0, cap=0.0, z=0.0, biased=False, banned=0):
    """Each of `ranges` is a tensor rank's part of the vocabulary. The first `banned` entries are -inf."""
    entries = sum(ranges)
    product, bias = _random(device, dtype, (tokens, entries), (entries,))
    product, (weights,) = 4 * product, _random(device, torch.float32, (tokens,))
    product[:, :banned] = -torch.inf
    ids = torch.linspace(banned, entries - 1, tokens, device=device).long()

    leaves = [x.double().requires_grad_() for x in (product, bias)[: 1 + biased]]
    final = cap * torch.tanh(scale * sum(leaves) / cap) if cap else scale * sum(leaves)
    expected = F.cross_entropy(final, ids, reduction="none") + z * final.logsumexp(1).square()
    grads = torch.autograd.grad(expected, leaves, weights.double())

    parts = [loss.workspace(x.clone(memory_format=torch.contiguous_format)) for x in product.split(ranges, 1)]
    given = [
        (part, own if biased else None, ids - sum(ranges[:rank]), scale, cap)
        for rank, (part, own) in enumerate(zip(parts, bias.split(ranges), strict=True))
    ]
    each = torch.stack([loss.softmax_statistics(*one) for one in given])
    lse, picked = each[:, 0].logsumexp(0), each[:, 1].sum(0)
    dbias = [
        loss.cross_entropy_gradient(*one, lse, top, weights, z)
        for one, top in zip(given, each[:, 2], strict=True)
    ]
    wide = {"the loss": (lse - picked + z * lse.square(), expected)}
    wide |= {"the bias's gradient": (torch.cat(dbias), grads[1])} if biased else {}
    worst_error(wide, _ALLOWED[torch.float32])
    return worst_error({"the logits' gradient": (torch.cat(parts, 1), grads[0])}, _ALLOWED[dtype])


def far_rows(device, dtype, stride):
    """Three rows that lie `stride` apart give what packed ones do, so no offset has only 32 bits."""
    x, weight, table = _random(device, dtype, (3, 256), (256,), (3, 3, 256))
    far = torch.empty_strided(x.shape, (stride, 1), dtype=dtype, device=device).copy_(x)

    def results(x):
        given = loss.workspace(x), None, torch.arange(3, device=device), 1.0, 0.0
        found = [norm.rms_norm(x, weight, 1e-3), activation.gated_halves(x)]
        for q in (x[:, None, None], x[None, :, None], x[None, None]):  # as rows, as heads, as tokens
            own = table[: q.size(0), : q.size(2)]
            found += rotary.rotary(q, q, own, own)
        lse, picked, top = loss.softmax_statistics(*given)
        loss.cross_entropy_gradient(*given, lse, top, torch.ones_like(lse), 0.0)
        return [*found, lse, picked, given[0]]

    pairs = zip(results(far), results(x), strict=True)
    return worst_error({f"result {i}": pair for i, pair in enumerate(pairs)}, _ALLOWED[dtype])


def weight_gradient(device, dtype, tokens, shape, padded):
    """Three products, summed in fp32. On a GPU none is rounded to 16 bits first, unless it is one row."""
    total, exact = Accumulator(shape, padded, torch.float32, torch.empty(0, device=device).device), 0
    torch.full(padded, torch.nan, device=device)  # The allocator then hands out memory that is not zero.
    for more in range(3):
        dy, x = _random(device, dtype, (tokens + more, shape[0]), (tokens + more, shape[1]))
        total.add_product(dy.T, x)
        exact += F.pad(dy.double().T @ x.double(), (0, padded[1] - shape[1], 0, padded[0] - shape[0]))
    rounded = device == "cpu" or shape[0] == 1
    return worst_error({"the sum": (total.take(), exact)}, _ALLOWED[dtype] if rounded else 1e-4)


def cases(small):
    """Small ones still have several tiles each way, with a ragged last one."""
    n, wide, entries = (5, 600, 4200) if small else (2049, 14336, 128256)
    return {
        "loss": (cross_entropy, {"tokens": n, "ranges": [entries]}),
        "loss, capped, with a z-loss, over two ranks": (
            cross_entropy,
            {"tokens": n, "ranges": [entries // 2 + 1, 37], "cap": 30.0, "scale": 2.0, "z": 1e-2},
        ),
        "loss, with a bias and a scale": (
            cross_entropy,
            {"tokens": n + 32, "ranges": [131, 70] if small else [50257], "biased": True, "scale": 0.25},
        ),
        "loss, with a wide cap": (cross_entropy, {"tokens": n, "ranges": [300], "cap": 1000.0}),
        "loss, with a block of -inf": (cross_entropy, {"tokens": n, "ranges": [entries], "banned": 4096}),
        "entropy, capped and biased, over two ranks": (
            moments,
            {"tokens": n, "ranges": [entries, 37], "cap": 30.0, "scale": 2.0, "biased": True},
        ),
        "entropy, with a range of -inf": (moments, {"tokens": n, "ranges": [70, entries], "banned": 2200}),
        "norm": (rms_norm, {"shape": (4, n, 576 if small else 4096)}),
        "norm of heads, frozen": (rms_norm, {"shape": (2, n, 4, 128), "frozen": True}),
        "norm, Gemma's": (rms_norm, {"shape": (n, 2304), "offset": 1.0}),
        "norm, very wide": (rms_norm, {"shape": (3, 16384)}),
        **{f"gated {name}": (gated, {"shape": (2, n, wide), "name": name}) for name in _ACTIVATIONS},
        "gated halves": (gated, {"shape": (n, 75 if small else 1408), "name": "silu", "joined": True}),
        "gated halves of no tokens": (gated, {"shape": (0, 64), "name": "gelu_tanh", "joined": True}),
        "rotary": (
            rotation,
            {"rows": 2, "tokens": n, "heads": [9, 3], "features": 128, "size": 128, "tables": 1},
        ),
        "rotary, of some features": (
            rotation,
            {"rows": 2, "tokens": n, "heads": [24, 8], "features": 128, "size": 96},
        ),
        "rotary, interleaved": (
            rotation,
            {"rows": 1, "tokens": n, "heads": [16, 1], "features": 64, "size": 64, "interleaved": True},
        ),
        "rows past 2^31 numbers": (far_rows, {"stride": 640 if small else 2**30}),
        "merge of attention": (merged, {"shape": (1, n, 7, 128)}),
        "merge of attention, into some tokens": (merged, {"shape": (2, n, 3, 80), "skipped": 3}),
        "weight gradient": (weight_gradient, {"tokens": n, "shape": (wide, 96), "padded": (wide, 96)}),
        "weight gradient of one row": (weight_gradient, {"tokens": n, "shape": (1, 96), "padded": (1, 96)}),
        "weight gradient, padded": (weight_gradient, {"tokens": n, "shape": (37, 50), "padded": (40, 52)}),
    }


def _checked(function, device, dtype, options):
    with MetaCheck() as meta:
        error = function(device, dtype, **options)
    if device == "cuda" and function is not weight_gradient and not meta.seen:
        raise AssertionError("The plain form ran, and not the kernel.")
    return error


def _versions(device):
    found = {name: importlib.import_module(name).__version__ for name in ("torch", "transformers")}
    if device == "cuda":
        found |= {
            "triton": importlib.import_module("triton").__version__,
            "gpu": torch.cuda.get_device_name(),
        }
        found |= {"nccl": torch.cuda.nccl.version(), "cudnn": torch.backends.cudnn.version()}
    return {name: str(value) for name, value in found.items()}


def checks(options):
    return {"versions": partial(_versions, options.device)} | {
        f"{name}, {dtype}": partial(_checked, function, options.device, dtype, sizes)
        for dtype in (torch.bfloat16, torch.float32, torch.float16)
        for name, (function, sizes) in cases(options.small).items()
    }
