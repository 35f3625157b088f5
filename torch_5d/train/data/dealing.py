"""Which of a step's rows each data rank takes. All ranks find the same, from the records' lengths alone."""

import heapq
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from torch_5d.context.costs import TokenCosts
from torch_5d.core.shard_spec import even
from torch_5d.train.data.feed import Kind

if TYPE_CHECKING:
    from torch_5d.train.data.rows import RowPart


def deal(rows: Sequence[Sequence["RowPart"]], size: int, costs: TokenCosts | None) -> list[Sequence[int]]:
    """Each rank's rows, as many as in turn. The dearest left goes to the idlest rank that has room."""
    in_turn: list[Sequence[int]] = [even(len(rows), size, rank) for rank in range(size)]
    if costs is None or not 1 < size < len(rows):
        return in_turn
    work, dealt = work_of(rows, costs), [list[int]() for _ in in_turn]
    idlest = [(0, rank) for rank in range(size)]
    for index in sorted(range(len(rows)), key=lambda i: -work[i]):
        total, rank = heapq.heappop(idlest)
        dealt[rank].append(index)
        if len(dealt[rank]) < len(in_turn[rank]):
            heapq.heappush(idlest, (total + work[index], rank))
    ways: list[list[Sequence[int]]] = [in_turn, [sorted(own) for own in dealt]]
    return min(ways, key=lambda way: max(sum(work[i] for i in own) for own in way))


def work_of(rows: Sequence[Sequence["RowPart"]], costs: TokenCosts) -> list[int]:
    found = [(index, *document) for index, row in enumerate(rows) for document in _documents(row)]
    index, tokens, lengths = torch.tensor(found, device="cpu").unbind(1)
    work = costs.before(lengths) // lengths * tokens
    return work.new_zeros(len(rows)).index_add_(0, index, work).tolist()


def _documents(row: Sequence["RowPart"]) -> Iterator[tuple[int, int]]:
    """Counts of tokens, each with the length of the documents that they are in."""
    open_tokens = 0
    for item, part, _ in row:
        count = part.stop - part.start
        if item.kind & Kind.DIVIDED:
            yield count, min(count, item.typical)
        else:
            open_tokens += count
        if open_tokens and item.kind & (Kind.CLOSED | Kind.DIVIDED):
            yield open_tokens, open_tokens
            open_tokens = 0
    if open_tokens:
        yield open_tokens, open_tokens
