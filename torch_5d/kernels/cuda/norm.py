"""RMS norm: a read and a write forward, two reads and a write backward, the weight's gradient included."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_5d.kernels.cuda.tiles import count, load, matrix, place, power_of_two, store

_STEPS = 8  # tiles whose share of the weight's gradient a program sums before it writes one row


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    x: tl.tuple,
    weight: tl.tensor,
    y: tl.tuple,
    scale: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = place(tokens, WIDTH, ROWS, COLUMNS)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    values = load(x, rows, columns, mask)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    tl.store(scale + rows, factor, mask=rows < tokens)
    store(y, rows, columns, mask, values * factor[:, None] * gain[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    dy: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    scale: tl.tensor,
    dx: tl.tuple,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    offset: tl.tensor,
    STEPS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(STEPS):
        rows = (program * STEPS + step) * ROWS + tl.arange(0, ROWS)
        mask = (rows < tokens)[:, None] & (columns < WIDTH)[None, :]
        factor = tl.load(scale + rows, mask=rows < tokens, other=0.0)[:, None]
        normed = load(x, rows, columns, mask) * factor
        grad = load(dy, rows, columns, mask)
        total += grad * normed
        grad *= gain[None, :]
        store(dx, rows, columns, mask, (grad - normed * (tl.sum(grad * normed, 1) / WIDTH)[:, None]) * factor)
    if partial_sums is not None:
        tl.store(partial_sums + program * WIDTH + columns, tl.sum(total, 0), mask=columns < WIDTH)


def _tile(width: int) -> dict[str, int]:
    """Whole rows, and 16 numbers a thread as far as there are threads."""
    columns = power_of_two(width)
    rows = max(2048 // columns, 1)
    return {"WIDTH": width, "ROWS": rows, "COLUMNS": columns, "num_warps": min(rows * columns // 512, 16)}


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    y, scale = x.new_empty(x.shape), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)
    tokens, tile = scale.numel(), _tile(x.size(-1))
    grid = (count(tokens, tile["ROWS"]),)
    _forward[grid](matrix(x), weight.contiguous(), matrix(y), scale, tokens, eps, offset, **tile)
    return y, scale


def rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, scale: Tensor, offset: float, trains: bool
) -> list[Tensor]:
    dx, tokens, tile = x.new_empty(x.shape), scale.numel(), _tile(x.size(-1))
    programs = count(tokens, tile["ROWS"] * _STEPS)
    sums = scale.new_empty(programs, x.size(-1)) if trains else None
    _backward[(programs,)](
        matrix(dy), matrix(x), weight.contiguous(), scale, matrix(dx), sums, tokens, offset, _STEPS, **tile
    )
    return [dx] if sums is None else [dx, sums.sum(0).to(weight.dtype)]
