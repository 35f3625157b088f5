"""The loss: a read of each logit for the softmax's statistics, and a read and a write for its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_5d.kernels.cuda.tiles import count, load, matrix, place, power_of_two, store


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero by its series, where the sigmoid would cancel."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 1 / 16, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def _final(
    x: tl.tensor,
    bias: tl.tensor,
    columns: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    if bias is not None:
        x += tl.load(bias + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)[None, :]
    x *= scale
    if CAP != 0:
        x = CAP * _tanh(x * (1 / CAP))
    return x


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["targets"])
def _statistics(
    logits: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One token's online softmax: whenever the largest logit so far grows, the sums shrink to match."""
    row = tl.program_id(0) + tl.arange(0, 1)
    target = tl.load(targets + row).to(tl.int32)[:, None]
    top = tl.full((1,), -3e38, tl.float32)  # Finite, so that a block of -inf adds 0 and not NaN.
    total = tl.zeros((1, COLUMNS), tl.float32)
    picked = tl.zeros((1, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        mask = (columns < WIDTH)[None, :]
        x = _final(load(logits, row, columns, mask), bias, columns, scale, CAP, WIDTH)
        picked = tl.where(mask & (columns[None, :] == target), x, picked)
        x = tl.where(mask, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x, 1))
        total = total * tl.exp(top - higher)[:, None] + tl.exp(x - higher[:, None])
        top = higher
    tl.store(results + row, top + tl.log(tl.sum(total, 1)))
    tl.store(results + tokens + row, tl.sum(picked, 1))
    tl.store(results + 2 * tokens + row, top)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["targets"])
def _moments(
    logits: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    results: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The same online softmax, with three more sums."""
    row = tl.program_id(0) + tl.arange(0, 1)
    target = tl.load(targets + row).to(tl.int32)[:, None]
    top = tl.full((1,), -1e38, tl.float32)  # Its double is finite too.
    mass = tl.zeros((1, COLUMNS), tl.float32)
    picked, weighted, squares, total = mass, mass, mass, mass
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        mask = (columns < WIDTH)[None, :]
        x = _final(load(logits, row, columns, mask), bias, columns, scale, CAP, WIDTH)
        picked = tl.where(mask & (columns[None, :] == target), x, picked)
        total += tl.where(mask, x, 0.0)
        x = tl.where(mask, x, float("-inf"))
        higher = tl.maximum(top, tl.max(x, 1))
        shrink, shares = tl.exp(top - higher)[:, None], tl.exp(x - higher[:, None])
        mass = mass * shrink + shares
        weighted = weighted * shrink + shares * tl.where(shares > 0, x, 0.0)
        squares = squares * shrink * shrink + shares * shares
        top = higher
    whole = tl.sum(mass, 1)
    tl.store(results + row, top + tl.log(whole))
    tl.store(results + tokens + row, tl.sum(picked, 1))
    tl.store(results + 2 * tokens + row, top)
    tl.store(results + 3 * tokens + row, tl.sum(weighted, 1) / tl.maximum(whole, 1.0))
    tl.store(results + 4 * tokens + row, 2 * top + tl.log(tl.sum(squares, 1)))
    tl.store(results + 5 * tokens + row, tl.sum(total, 1))


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["targets", "lse", "weights"])
def _gradient(
    logits: tl.tuple,
    bias: tl.tensor,
    targets: tl.tensor,
    lse: tl.tensor,
    weights: tl.tensor,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    z: tl.tensor,
    CAP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = place(tokens, WIDTH, ROWS, COLUMNS)
    target = tl.load(targets + rows, mask=rows < tokens, other=0).to(tl.int32)[:, None]
    normaliser = tl.load(lse + rows, mask=rows < tokens, other=0.0)[:, None]
    weight = tl.load(weights + rows, mask=rows < tokens, other=0.0).to(tl.float32)[:, None]
    x = _final(load(logits, rows, columns, mask), bias, columns, scale, CAP, WIDTH)
    grad = tl.exp(x - normaliser) * (1 + 2 * z * normaliser) - (columns[None, :] == target).to(tl.float32)
    grad *= weight * scale
    if CAP != 0:
        grad *= 1 - x * x * (1 / (CAP * CAP))
    store(logits, rows, columns, mask, grad)
    if bias is not None:
        sums = partial_sums + tl.min(rows, 0) // ROWS * WIDTH + columns
        tl.store(sums, tl.sum(tl.where(mask, grad, 0.0), 0), mask=columns < WIDTH)


def softmax_statistics(
    logits: Tensor, bias: Tensor | None, columns: Tensor, scale: float, cap: float
) -> Tensor:
    tokens, width = logits.shape
    results, block = logits.new_empty(3, tokens, dtype=torch.float32), min(power_of_two(width), 4096)
    bias = None if bias is None else bias.contiguous()
    _statistics[(tokens,)](
        matrix(logits), bias, columns.contiguous(), results, tokens, scale, cap, width, block, num_warps=8
    )
    return results


def softmax_moments(logits: Tensor, bias: Tensor | None, columns: Tensor, scale: float, cap: float) -> Tensor:
    tokens, width = logits.shape
    results, block = logits.new_empty(6, tokens, dtype=torch.float32), min(power_of_two(width), 2048)
    bias = None if bias is None else bias.contiguous()
    _moments[(tokens,)](
        matrix(logits), bias, columns.contiguous(), results, tokens, scale, cap, width, block, num_warps=8
    )
    return results


def cross_entropy_gradient(
    logits: Tensor,
    bias: Tensor | None,
    columns: Tensor,
    scale: float,
    cap: float,
    lse: Tensor,
    top: Tensor,
    weights: Tensor,
    z: float,
) -> Tensor:
    tokens, width = logits.shape
    rows, block = (2, 2048) if bias is None else (32, 128)  # Tall tiles leave few partial sums.
    sums = None if bias is None else lse.new_empty(count(tokens, rows), width)
    vectors = (x if x is None else x.contiguous() for x in (bias, columns, lse, weights))
    grid = (count(tokens, rows) * count(width, block),)
    _gradient[grid](matrix(logits), *vectors, sums, tokens, scale, z, cap, width, rows, block, num_warps=8)
    return lse.new_empty(0) if sums is None else sums.sum(0)
