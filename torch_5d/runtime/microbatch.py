"""One microbatch, as this rank sees it."""

import dataclasses
from functools import cached_property, partial

import torch
from torch import Tensor

from torch_5d.context.costs import TokenCosts
from torch_5d.context.tokens import Tokens
from torch_5d.core import host
from torch_5d.core.comm import autograd_collectives
from torch_5d.core.mesh import Axes
from torch_5d.expert.moe_context import GivenRows
from torch_5d.models.adapter import Attention
from torch_5d.models.trace.wiring import CarriedTensor
from torch_5d.plan import Plan
from torch_5d.runtime.cut import GivenTokens, Piece, Predictions
from torch_5d.tensor.gathered import Span, Spans
from torch_5d.tensor.split import kv_heads_of


class Microbatch:
    """A rank's tokens are its share under cp, padded so that sequence parallelism can cut them.

    Attention and the head see all of them. Between those the rank holds only its `own` part.
    """

    def __init__(self, piece: Piece, plan: Plan, axes: Axes, costs: TokenCosts) -> None:
        self.piece, self.rows, self.device = piece, piece.rows, axes.device
        self.longest = 0  # the position that rotary tables take for the largest, once ranks have agreed on it
        rows = piece.rows
        parts, part = (axes.tp.size, axes.tp.rank) if plan.sequence_parallel else (1, 0)
        self.tokens = Tokens(
            axes.cp.group if axes.cp.size > 1 else None,
            rows.ids.size(1),
            multiple=parts,
            documents=rows.documents,
            padding=rows.padding,
            parents=piece.parents,
            costs=costs,
            balanced=plan.repack,
            spans=rows.images.spans if rows.images else None,
            transport=plan.context,
            ranks_per_node=max(1, (plan.ranks_per_node or 1) // axes.tp.size),
        )
        self.attention = Attention(self.tokens, axes.tp.rank)
        self.beyond = self.tokens.positions >= self.tokens.length
        self.places = self.tokens.positions.clamp(max=self.tokens.length - 1)  # padding repeats a token
        self.whole = len(self.places) == self.tokens.length and axes.cp.size == 1
        self.own = slice(part * len(self.places) // parts, (part + 1) * len(self.places) // parts)
        self.axes = axes
        self._gather_tp, self._gather_cp = (
            autograd_collectives.gather(axis.group, 1) if axis.size > 1 else None
            for axis in (axes.tp, axes.cp)
        )

    @property
    def spans(self) -> Spans:
        """A compiled block may trace these functions, so what differs between batches comes as tensors."""
        whole = Span(partial(self._sequence, self._order), partial(self._own_of_sequence, self._own_places))
        return Spans(Span(self._local, self._own_of_local), whole)

    @cached_property
    def _order(self) -> Tensor | None:
        if self._gather_cp is None:
            return None
        return host.send(self.tokens.layout.order[: self.tokens.length], self.device)

    @cached_property
    def _own_places(self) -> Tensor:
        return host.send(self.places[self.own], self.device)

    def _has(self, x: Tensor, tokens: int) -> bool:
        return x.shape[:2] == (len(self.rows), tokens)

    def _local(self, x: Tensor) -> Tensor:
        """[b, s/cp/tp, ...] -> [b, s/cp, ...]"""
        own = self.own.stop - self.own.start
        cut = own < len(self.places) and self._has(x, own)
        return self._gather_tp(x) if cut and self._gather_tp else x

    def _own_of_local(self, y: Tensor) -> Tensor:
        return y[:, self.own].contiguous() if self._has(y, len(self.places)) else y

    def _sequence(self, order: Tensor | None, x: Tensor) -> Tensor:
        """[b, s/cp/tp, ...] -> [b, s, ...], in natural order"""
        x = self._local(x)
        if not self._has(x, len(self.places)):
            return x
        if self._gather_cp and order is not None:
            return self._gather_cp(x).index_select(1, order.to(x.device))
        return x[:, : self.tokens.length].contiguous()

    def _own_of_sequence(self, places: Tensor, y: Tensor) -> Tensor:
        return y.index_select(1, places.to(y.device)) if self._has(y, self.tokens.length) else y

    def empty(self, kind: CarriedTensor) -> Tensor:
        shape = (len(self.rows), self.own.stop - self.own.start, *kind.trailing)
        if kind.by_head:
            (heads, size), tp = kind.trailing, self.axes.tp
            shape = (len(self.rows), len(self.places), len(kv_heads_of(heads, tp.size, tp.rank)), size)
        return torch.empty(shape, dtype=kind.dtype, device=self.device)

    @property
    def work(self) -> int:
        """This rank's, in the unit of `TokenCosts`."""
        if self.piece.work is not None and self.axes.cp.size == 1:
            return self.piece.work
        return round(self.tokens.layout.work[self.axes.cp.rank] * len(self.rows)) * self.piece.real

    def _among(self, part: slice) -> Tensor:
        """For each place in a row, its number in this part of the rank's tokens, or -1."""
        found, there = torch.full((self.tokens.length,), -1, device="cpu"), ~self.beyond[part]
        found[self.places[part][there]] = there.nonzero()[:, 0]
        return found

    @cached_property
    def given_rows(self) -> GivenRows:
        """For this rank's `own` tokens."""
        token, row, counted = self.piece.given or GivenTokens.of(self.rows, self.piece.real)
        lengths, length, own = (
            row.bincount(minlength=len(counted)),
            self.tokens.length,
            len(self.places[self.own]),
        )
        if own < len(self.places) or not self.whole:
            place = self._among(self.own)[token % length]
            token, row = (token // length * own + place)[place >= 0], row[place >= 0]
        copies = token.bincount(minlength=len(self.rows) * own)
        return GivenRows(*(host.send(x, self.device) for x in (copies, token, row, lengths, counted)))

    @cached_property
    def counted(self) -> Predictions:
        """Those that this context rank's tokens make. `place` is among those tokens."""
        found = self.piece.predictions
        if self.axes.cp.size > 1:
            found = dataclasses.replace(found, place=self._among(slice(None))[found.place])
            found = found[found.place >= 0]
        return found

    def of_counted(self, x: Tensor) -> Tensor:
        """A tensor of `counted.source`, on the device: [rows, length, ...] -> [counted, ...]"""
        return host.send(self.counted.take(x), self.device)

    @cached_property
    def counted_index(self) -> Tensor:
        """Their tokens, as rows of [rows x local length, ...]. A token may come several times."""
        return host.send(self.counted.row * len(self.places) + self.counted.place, self.device)
