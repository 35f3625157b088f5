"""Reads and writes of a matrix's tile, at `rows` x `columns`."""

import triton
import triton.language as tl
from torch import Tensor


def matrix(x: Tensor) -> tuple[Tensor, tuple[int, ...]]:
    """[..., width] as [tokens, width], with its strides: what `load` and `store` take."""
    x = x.reshape(x.shape[:-1].numel(), x.size(-1))
    return x, x.stride()


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def count(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def place(
    tokens: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows and columns, and which of them exist. Neighbouring programs share their rows."""
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    return rows, columns, (rows < tokens)[:, None] & (columns < WIDTH)[None, :]


@triton.jit
def _pointers(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return x[0] + rows.to(tl.int64)[:, None] * x[1][0] + columns.to(tl.int64)[None, :] * x[1][1]


@triton.jit
def load(x: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(_pointers(x, rows, columns), mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store(x: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor, values: tl.tensor) -> None:
    tl.store(_pointers(x, rows, columns), values.to(x[0].dtype.element_ty), mask=mask)
