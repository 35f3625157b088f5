"""The lengths of the documents in a job's rows, which decide how much of a row's square is attended."""

import glob
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean, pstdev
from typing import Any

from torch_5d.core.errors import PlanError
from torch_5d.recipe.keys import Recipe

SAMPLED_TOKENS, SAMPLED_ROWS = 2**22, 2**12  # at most
MAX_DOCUMENTS = 2**20


@dataclass(frozen=True)
class DocumentLengths:
    """A sample of rows of `length` tokens, each as its documents' lengths. The rest of a row is padding."""

    rows: tuple[tuple[int, ...], ...]
    length: int
    _seen: dict[int, float] = field(default_factory=dict, compare=False, repr=False)
    _spread: dict[int, tuple[float, float]] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def packed(cls, lengths: Sequence[int], length: int) -> "DocumentLengths":
        """End to end, as `train` packs text: a document that meets a row's end goes on in the next."""
        if not 0 < len(lengths) <= MAX_DOCUMENTS or any(type(n) is not int or n < 1 for n in lengths):
            raise PlanError(f"document_lengths must be 1 to {MAX_DOCUMENTS:,} whole numbers from 1.")
        rows: list[list[int]] = [[]]
        room, index = length, 0
        while (index < len(lengths) or len(rows) == 1) and len(rows) <= MAX_DOCUMENTS:
            left, index = min(lengths[index % len(lengths)], 2**10 * length), index + 1
            while left:
                rows[-1].append(taken := min(left, room))
                left, room = left - taken, room - taken
                if not room:
                    rows.append([])
                    room = length
        return cls(tuple(map(tuple, rows[:-1])), length)

    @property
    def count(self) -> int:
        return sum(map(len, self.rows))

    @property
    def tokens(self) -> int:
        return sum(map(sum, self.rows))

    @property
    def filled(self) -> float:
        """The share of the rows that is not padding."""
        return self.tokens / (len(self.rows) * self.length)

    def keys_seen(self, window: int) -> float:
        """By the average token."""
        if window not in self._seen:
            self._seen[window] = sum(pairs(n, window) for row in self.rows for n in row) / self.tokens
        return self._seen[window]

    def busiest(self, window: int, ranks: int, rows: float) -> float:
        """The pairs of the busiest of `ranks`, each with so many rows, over the mean."""
        if window not in self._spread:
            each = [sum(pairs(n, window) for n in row) for row in self.rows]
            self._spread[window] = pstdev(each) / fmean(each), max(each) / fmean(each)
        deviation, most = self._spread[window]
        return min(1 + deviation * math.sqrt(2 * math.log(ranks) / max(rows, 1)), most)

    def as_dict(self) -> dict[str, Any]:
        sizes = {"rows": len(self.rows), "count": self.count, "mean_length": self.tokens / self.count}
        return sizes | {"longest": max(map(max, self.rows)), "padding": 1 - self.filled}

    def __str__(self) -> str:
        padding = f", and {1 - self.filled:.0%} padding" * (self.filled < 0.995)
        return (
            f"{self.count:,} documents in {len(self.rows):,} rows, of {self.tokens / self.count:,.0f} tokens "
            f"on average and at most {max(map(max, self.rows)):,}{padding}"
        )


def pairs(length: int, window: int) -> float:
    """Of a query and a key that it sees, in one document."""
    window = min(window, length)
    return length * window - window**2 / 2


def is_at_hand(recipe: Recipe) -> bool:
    """Whether its data is in files on this machine."""
    paths = [entry.get("path", "") for entry in recipe.torch_5d.mixture] or [
        recipe.training.dataset_path or ""
    ]
    return all(
        path and (os.path.exists(path) or next(glob.iglob(path, recursive=True), None))
        for path in map(os.path.expanduser, paths)
    )


def first_rows(recipe: Recipe, length: int, most: int) -> dict[str, Any]:
    """The batch with which a run of the recipe would start, were its rows of `length` tokens."""
    from torch_5d.recipe import architecture  # These import transformers, which takes seconds.
    from torch_5d.train.data import open_data, preview

    recipe = replace(
        recipe,
        training=replace(recipe.training, seq_len=length),
        validation=replace(recipe.validation, enable=False),
    )
    source = architecture.source_of(recipe, weights=False)
    data = preview.fitted(open_data(recipe, source.config, source.tokenizer)[0], source.config)
    return preview.first_rows(data, most)


def of_batch(batch: dict[str, Any]) -> DocumentLengths:
    from torch_5d.train.data import preview

    return DocumentLengths(tuple(filter(None, preview.document_lengths(batch))), batch["input_ids"].size(1))


def of_recipe(recipe: Recipe, length: int) -> DocumentLengths:
    return of_batch(first_rows(recipe, length, min(max(SAMPLED_TOKENS // length, 1), SAMPLED_ROWS)))
