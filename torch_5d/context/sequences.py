"""Where a microbatch's documents start, for layers that read each as one run of tokens, padding and all."""

import weakref
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.context.tokens import Tokens
from torch_5d.core import host
from torch_5d.core.operators import Operator, Options

_known = weakref.WeakKeyDictionary[Tokens, dict[type, Any]]()


class Run(NamedTuple):
    """Tokens of one document that follow each other, in the row and on this rank."""

    row: int
    document: range  # places in the row, as is the next
    places: range
    local: int  # where the first lies among the rank's tokens

    def parts(self, most: int) -> Iterator["Run"]:
        for at in range(0, len(self.places), most):
            yield self._replace(places=self.places[at : at + most], local=self.local + at)

    @property
    def own(self) -> slice:
        return slice(self.local, self.local + len(self.places))


class Sequences:
    @classmethod
    def of(cls, tokens: Tokens, device: torch.device) -> Self:
        """One for each microbatch, which all its layers share."""
        made = _known.setdefault(tokens, {})
        if cls not in made:
            made[cls] = cls(tokens, device)
        return made[cls]

    def __init__(self, tokens: Tokens, device: torch.device) -> None:
        if tokens.documents.parents is not None:
            raise ValueError("A layer that reads each document as one run of tokens cannot share prefixes.")
        self.group: Any = tokens.group
        self.layout, self.size, self.rank, self.device = tokens.layout, tokens.size, tokens.rank, device
        self.length, self.places, self.padding = tokens.length, tokens.positions, tokens.documents.padding
        ids, total = tokens.documents.ids, tokens.local_length * tokens.size
        # [rows, s], or one row for all. What cutting adds goes with the last document.
        self.starts = torch.zeros(1 if ids is None else len(ids), total, dtype=torch.bool, device="cpu")
        if ids is not None:
            self.starts[:, 1 : tokens.length] = ids[:, 1:] != ids[:, :-1]
        self.packed = bool(self.starts.any())
        self.starts[:, 0] = True

    @cached_property
    def firsts(self) -> Tensor:
        """For each of this rank's tokens, the place at which its document starts."""
        everywhere = self.starts * torch.arange(self.starts.size(1), device="cpu")
        return everywhere.cummax(1).values[:, self.places]

    @cached_property
    def depths(self) -> Tensor:
        return host.send(self.places - self.firsts, self.device)

    def lengths(self, length: int) -> list[int]:
        """Of the documents of all rows, for rows of this length."""
        starts = self.starts[:, :length].flatten()
        return F.pad(starts.nonzero()[:, 0], (0, 1), value=len(starts)).diff().tolist()

    def runs(self, rows: int, within: range | None = None) -> Iterator[Run]:
        """All of this rank's tokens, or those `within` some of its own places."""
        within = range(len(self.places)) if within is None else within
        for row, starts in enumerate(self.starts.expand(rows, -1)):
            edges, local = F.pad(starts.nonzero()[:, 0], (0, 1), value=self.length).tolist(), 0
            for span in self.layout.held[self.rank]:
                shift, local = span.start - local, local + len(span)
                start = max(span.start, within.start + shift)
                while start < (stop := min(span.stop, within.stop + shift, self.length)):
                    document = range(*edges[(at := bisect_right(edges, start)) - 1 : at + 1])
                    yield Run(row, document, range(start, min(stop, document.stop)), start - shift)
                    start = document.stop


def depths(tokens: Tokens, like: Tensor) -> Tensor:
    """[b, s/cp] in fp32: how far each token lies from the start of its document. `like` is [b, s/cp, ...]."""
    return _Depths.run(tokens, (), like.detach())[0]


class _Depths(Operator):
    label = "depths"

    @staticmethod
    def fake(options: Options, *tensors: Any) -> list[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape[:2], dtype=torch.float32)]

    @staticmethod
    def forward(ctx: Any, tokens: Tokens, options: Options, like: Tensor) -> tuple[Tensor]:
        return (Sequences.of(tokens, like.device).depths.expand(like.shape[:2]).float(),)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        return None, None, None
