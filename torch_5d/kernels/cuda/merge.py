"""The merge of attention's partial outputs: two reads and a write."""

import triton
import triton.language as tl
from torch import Tensor

from torch_5d.kernels.cuda.tiles import count, load, matrix, place, power_of_two, store


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["weight"])
def _merge(
    total: tl.tuple,
    part: tl.tuple,
    weight: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, mask = place(heads, SIZE, ROWS, COLUMNS)
    share = tl.load(weight + rows, mask=rows < heads, other=0.0)[:, None]
    merged = (1 - share) * load(total, rows, columns, mask) + share * load(part, rows, columns, mask)
    store(total, rows, columns, mask, merged)


def merge_attention(total: Tensor, part: Tensor, weight: Tensor) -> None:
    size = total.size(-1)
    columns = min(power_of_two(size), 512)
    rows = 2048 // columns
    # Some tokens of each of several rows are no one matrix.
    each = [(total, part, weight)] if total.is_contiguous() else zip(total, part, weight, strict=True)
    for into, new, share in each:
        programs, heads = count(share.numel(), rows) * count(size, columns), share.numel()
        _merge[(programs,)](
            matrix(into.view(-1, size)), matrix(new), share.contiguous(), heads, size, rows, columns
        )
