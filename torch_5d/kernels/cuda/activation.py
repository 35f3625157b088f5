"""A gated activation: two reads and a write forward, three reads and two writes backward."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from torch_5d.kernels.cuda.tiles import count, load, matrix, place, power_of_two, store


@triton.jit
def _share(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each activation is x * share(x). This is that share, and its derivative."""
    if ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1 - share)
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:  # (1 + tanh(u)) / 2 = sigmoid(2u), and 2 sqrt(2 / pi) = 1.5957...
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 3 * 0.044715 * x * x)
    return share, slope


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    gate: tl.tuple,
    up: tl.tuple,
    y: tl.tuple,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = place(tokens, WIDTH, ROWS, COLUMNS)
    x = load(gate, rows, columns, mask)
    share, _ = _share(x, ACTIVATION)
    store(y, rows, columns, mask, x * share * load(up, rows, columns, mask))


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    dy: tl.tuple,
    gate: tl.tuple,
    up: tl.tuple,
    dgate: tl.tuple,
    dup: tl.tuple,
    tokens: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = place(tokens, WIDTH, ROWS, COLUMNS)
    grad = load(dy, rows, columns, mask)
    x = load(gate, rows, columns, mask)
    share, slope = _share(x, ACTIVATION)
    store(dgate, rows, columns, mask, grad * load(up, rows, columns, mask) * (share + x * slope))
    store(dup, rows, columns, mask, grad * x * share)


def _launch(kernel: Any, activation: str, *tensors: Tensor) -> None:
    tokens, width = tensors[0].shape[:-1].numel(), tensors[0].size(-1)
    columns = min(power_of_two(width), 512)
    rows = 2048 // columns
    if programs := count(tokens, rows) * count(width, columns):
        kernel[(programs,)](*map(matrix, tensors), tokens, activation, width, rows, columns)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    _launch(_forward, activation, gate, up, y := gate.new_empty(gate.shape))
    return y


def gated_activation_backward(
    dy: Tensor, gate: Tensor, up: Tensor, activation: str, dgate: Tensor, dup: Tensor
) -> None:
    _launch(_backward, activation, dy, gate, up, dgate, dup)
