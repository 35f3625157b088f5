"""Packs documents into rows, and deals the rows to data ranks.

Every rank reads the same stream of rows and keeps its share. So a step's global batch does not depend on the
layout, and a bad line stops all ranks at the same step.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_5d.train.corpus import Corpus, Piece
from torch_5d.train.errors import InputError
from torch_5d.train.tokenizer import Tokenizer

IGNORED = -100
Batch = dict[str, Tensor]
Row = list[list[int]]  # Its documents.


@dataclass(frozen=True)
class Data:
    name: str
    corpus: Corpus
    tokenizer: Tokenizer
    vocab_size: int
    length: int
    repeat: bool

    def batches(self, rows: int, rank: int = 0, size: int = 1) -> Iterator[Batch]:
        """Batches of `rows` rows for one of `size` data ranks. The last is padded, on every rank."""
        stream = self._rows()
        for first in stream:
            step = enumerate(itertools.chain([first], itertools.islice(stream, rows * size - 1)))
            mine = [row for index, row in step if index // rows == rank]
            yield _batch(mine, rows, self.length)

    def check(self, tokens: int) -> None:
        """Reads at most one pass over the first `tokens` tokens, to fail before a run does."""
        for ids, _ in self._pass(epoch=0):
            tokens -= len(ids)
            if tokens <= 0:
                return

    def _rows(self) -> Iterator[Row]:
        row: Row = []
        room = self.length
        epochs = itertools.count() if self.repeat else range(1)
        for ids, first in itertools.chain.from_iterable(map(self._pass, epochs)):
            start = 0
            while start < len(ids):
                part = ids[start : start + room]
                if first or not row:
                    row.append([])
                row[-1] += part
                start, room = start + len(part), room - len(part)
                if not room:
                    yield row
                    row, room = [], self.length
        if row:
            yield row

    def _pass(self, epoch: int) -> Iterator[tuple[list[int], bool]]:
        """Each piece's tokens, and whether it begins a document."""
        longest = 0
        for piece in self.corpus.read(epoch):
            ids = self._encoded(piece)
            longest = max(longest, len(ids))
            yield ids, piece.first
        if longest < 2:
            raise InputError(f"The {self.name} data holds no text.")

    def _encoded(self, piece: Piece) -> list[int]:
        tokenizer = self.tokenizer
        ids = [*tokenizer.begin * piece.first, *tokenizer.encode(piece.text), *tokenizer.end * piece.last]
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise InputError(
                f"{piece.where}: token id {highest} is outside the model's vocabulary of {self.vocab_size}. "
                f"Use the model's own tokenizer, or a vocab_size of {tokenizer.backend.get_vocab_size()}."
            )
        return ids


def _batch(rows: list[Row], count: int, length: int) -> Batch:
    input_ids = torch.zeros(count, length, dtype=torch.long)
    position_ids = torch.empty_like(input_ids)
    labels = torch.full_like(input_ids, IGNORED)
    for index, row in itertools.zip_longest(range(count), rows):
        ids = [token for document in row or [] for token in document]
        input_ids[index, : len(ids)] = labels[index, : len(ids)] = torch.tensor(ids, dtype=torch.long)
        # Padding is one more document, with no labels.
        lengths = [*map(len, row or []), length - len(ids)]
        position_ids[index] = torch.tensor([position for n in lengths for position in range(n)])
    labels[position_ids == 0] = IGNORED
    return {"input_ids": input_ids, "position_ids": position_ids, "labels": labels}
