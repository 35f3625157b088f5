"""The rotary embedding: one read and one write each way, in one launch for queries and keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_5d.kernels.cuda.tiles import load, power_of_two, store


@triton.jit
def _heads(x: tl.tuple, row: tl.tensor, token: tl.tensor) -> tl.tuple:
    """One token of [rows, heads, tokens, features], as a matrix."""
    return x[0] + row * x[1][0] + token * x[1][2], (x[1][1], x[1][3])


@triton.jit
def _table(x: tl.tuple, row: tl.tensor, token: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    pointers = x[0] + row * x[1][0] + token * x[1][1] + columns * x[1][2]
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)[None, :]


@triton.jit
def _turn(
    x: tl.tuple,
    y: tl.tuple,
    tables: tl.tuple,
    HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    cos_a, cos_b, sin_a, sin_b = tables
    heads = tl.arange(0, triton.next_power_of_2(HEADS))
    pairs = tl.arange(0, triton.next_power_of_2(HALF))
    mask = (heads < HEADS)[:, None] & (pairs < HALF)[None, :]
    if INTERLEAVED:
        first, second = 2 * pairs, 2 * pairs + 1
    else:
        first, second = pairs, pairs + HALF
    if BACKWARD:
        a, b = load(x, heads, pairs, mask), load(x, heads, pairs + HALF, mask)
        store(y, heads, first, mask, a * cos_a + b * sin_b)
        store(y, heads, second, mask, b * cos_b - a * sin_a)
    else:
        a, b = load(x, heads, first, mask), load(x, heads, second, mask)
        store(y, heads, pairs, mask, a * cos_a - b * sin_a)
        store(y, heads, pairs + HALF, mask, b * cos_b + a * sin_b)
    if FEATURES > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, triton.next_power_of_2(FEATURES - 2 * HALF))
        kept = (heads < HEADS)[:, None] & (rest < FEATURES)[None, :]
        store(y, heads, rest, kept, load(x, heads, rest, kept))


@triton.jit
def _rotary(
    q: tl.tuple,
    k: tl.tuple,
    new_q: tl.tuple,
    new_k: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    FEATURES: tl.constexpr,
    HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    token, row = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    first = tl.arange(0, triton.next_power_of_2(HALF))
    second, mask = first if INTERLEAVED else first + HALF, first < HALF
    tables = (
        _table(cos, row, token, first, mask),
        _table(cos, row, token, second, mask),
        _table(sin, row, token, first, mask),
        _table(sin, row, token, second, mask),
    )
    if Q_HEADS > 0:
        x, y = _heads(q, row, token), _heads(new_q, row, token)
        _turn(x, y, tables, Q_HEADS, FEATURES, HALF, INTERLEAVED, BACKWARD)
    if K_HEADS > 0:
        x, y = _heads(k, row, token), _heads(new_k, row, token)
        _turn(x, y, tables, K_HEADS, FEATURES, HALF, INTERLEAVED, BACKWARD)


def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, backward: bool
) -> tuple[Tensor, Tensor]:
    (rows, heads, tokens, features), new_q, new_k = q.shape, torch.empty_like(q), torch.empty_like(k)
    tensors = q, k, new_q, new_k, cos.expand(rows, tokens, -1), sin.expand(rows, tokens, -1)
    sizes = heads, k.size(1), features, cos.size(-1) // 2
    warps = min(max(power_of_two(heads * features) // 1024, 1), 8)
    _rotary[tokens, rows](*((x, x.stride()) for x in tensors), *sizes, interleaved, backward, num_warps=warps)
    return new_q, new_k
