"""From the batch as given to the microbatches that are computed. No collective happens here."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.runtime.batch import CheckedBatch, GivenBatch
from torch_5d.runtime.cut import Piece, cut, shares
from torch_5d.runtime.program import Program
from torch_5d.runtime.repack import documents, pieces, prefixes
from torch_5d.runtime.repack.balance import Capacity
from torch_5d.runtime.repack.dealer import Dealer
from torch_5d.runtime.repack.documents import NeededTokens
from torch_5d.runtime.repack.limits import Freedom, RepackLimits
from torch_5d.runtime.repack.prefixes import PrefixTree
from torch_5d.tensor.loss import chunk_tokens

# Full rows keep their shapes, and the quickest kernels if they need no mask, unless this much is gained.
_WORTH = 0.04
_IN_STEP = 1 / 16  # Without a pipeline a long microbatch costs this little: other ranks may wait for it.
_UNEVEN = 1.25  # of an even share of the rows, which a part of one may hold
_KEPT_BY_A_BLOCK = 6  # hidden states a token, at the least, unless it is recomputed


class _Given(NamedTuple):
    """Rows between which documents may move."""

    parts: list[CheckedBatch]
    sizes: list[tuple[int, int]]  # the rows and the length of each microbatch that they make
    spare: int = 0  # further microbatches that the plan allows
    offset: int = 0  # the places before them in the batch


class Repacker:
    def __init__(self, program: Program) -> None:
        self.program, self.limits, plan = program, RepackLimits(program), program.plan
        self.overlapping = program.axes.pp.size > 1 or plan.schedule != "1f1b"  # microbatches held at once
        self.waiting = program.axes.pp.size - 1 or _IN_STEP

    def cut(self, given: GivenBatch, most: int, freedom: Freedom, least: int = 1) -> list[Piece]:
        """As many microbatches as the rows make, or up to `most` if a few rows hold many documents.

        Without a pipeline it fills as few of them as it can, down to `least`: each costs the host's time and,
        under ZeRO, the weights' traffic.
        """
        parts, program = given.parts, self.program
        count = most if program.stages.own else max(1, min(most, len(parts[0])))
        if freedom is Freedom.AS_GIVEN or any(part.others for part in parts):
            return cut(given, count)
        if not given.listed:
            sizes = [(len(rows), parts[0].ids.size(1)) for rows in shares(parts[0], count)]
            spare = most - count if parts[0].documents is not None else 0
            return self._repacked(_Given(parts, sizes, spare), freedom, least) or cut(given, count)
        sizes = [(len(part), part.ids.size(1)) for part in parts]
        # Rotary tables that follow the longest position do so for each microbatch of a list.
        if not program.adapter.reads_longest and documents.can_join(parts):
            return self._repacked(_Given(parts, sizes), freedom, least) or cut(given, count)
        return [
            (self._repacked(_Given([part], [size], 0, own.predictions.offset), freedom, 1) or [own])[0]
            for part, size, own in zip(parts, sizes, cut(given, count), strict=True)
        ]

    def filled(self, pieces: list[Piece], freedom: Freedom) -> int:
        """How many of them must run."""
        if self.overlapping or freedom is Freedom.AS_GIVEN:
            return len(pieces)
        return 1 + max((i for i, piece in enumerate(pieces) if piece.real), default=0)

    def _repacked(self, given: _Given, freedom: Freedom, least: int) -> list[Piece] | None:
        """None if the rows are best left as they are."""
        program, limits, ends = self.program, self.limits, _tensor([x for x, _ in given.sizes]).cumsum(0)
        if not ends[-1]:
            return None
        needed = documents.find(given.parts, limits.kept)
        tree = prefixes.find(needed) if freedom is Freedom.SHARE else PrefixTree.unshared(len(needed.starts))
        dealer = Dealer(needed, tree, program.costs, limits.whole_rows, self.waiting)
        home = torch.bucketize(needed.rows, ends, right=True)
        capacity = self._capacity(given, home, dealer.counted)
        trees, count = None, len(capacity.tokens)
        if given.spare:  # The plan asks for microbatches that are smaller than a row.
            trees = dealer.within(capacity, math.ceil(_UNEVEN * needed.source.ids.numel() / count), count)
        elif not self.overlapping:
            trees = dealer.fewest(capacity, least)
        trees = trees or dealer.evenly(capacity, home.tolist())
        trees += [PrefixTree([], [])] * (len(ends) - len(trees))
        while len(trees) > len(ends) and not trees[-1].order:
            trees.pop()
        costs = list(map(dealer.cost, trees))
        if not self._pays(given.parts, needed, ends, costs):
            return None
        # Under cp each row's keys would travel, while most documents of one long row lie on one rank.
        as_rows = not program.plan.compile and program.axes.cp.size == 1
        found = pieces.build(needed, trees, given.offset, as_rows, bool(program.parts.experts))
        if program.plan.compile:
            return [pieces.lengthened(*pair) for pair in zip(found, capacity.tokens, strict=False)]
        for piece, cost in zip(found, costs, strict=True):
            piece.work = cost
        return found

    def _pays(self, parts: list[CheckedBatch], needed: NeededTokens, ends: Tensor, costs: list[int]) -> bool:
        """`ends` are those of the microbatches as given, in rows. A document's last token is no gain."""
        axes, (lengths, rows) = self.program.axes, needed.given
        if len(costs) > len(ends) or any(part.padding is not None for part in parts):
            return True
        if axes.cp.size > 1 and len(ends) < ends[-1] and any(part.documents is not None for part in parts):
            return True  # Context ranks share out the documents of one row most evenly.
        each = self.program.costs.before(lengths - int(not self.limits.kept.tails))
        given = torch.zeros_like(ends).index_add_(0, torch.bucketize(rows, ends, right=True), each).tolist()
        evener = axes.pp.size > 1 and max(costs) < (1 - _WORTH) * max(given)
        return evener or sum(costs) < (1 - _WORTH) * sum(given)

    def _capacity(self, given: _Given, home: Tensor, counted: Tensor) -> Capacity:
        """No microbatch outgrows the one that it replaces, or the largest if they are held one at a time."""
        sizes = given.sizes
        rooms = [rows * length for rows, length in sizes] + [0] * given.spare
        single_rows = len({length for _, length in sizes}) == 1 and all(rows <= 1 for rows, _ in sizes)
        if (single_rows and rooms == sorted(rooms, reverse=True)) or not self.overlapping:
            rooms = [max(rooms)] * len(rooms)
        most = int(counted.new_zeros(len(sizes)).index_add_(0, home, counted).max())

        program, axes, stages = self.program, self.program.axes, self.program.stages
        hidden, entries = math.prod(program.wiring.final.trailing), -(-program.parts.outputs // axes.tp.size)
        per_block = 1 if program.plan.recompute == "full" else _KEPT_BY_A_BLOCK
        kept = hidden * (2 + per_block * len(stages.blocks(len(stages.placement) - 1)) // axes.tp.size)
        chunk = chunk_tokens(hidden, entries) * axes.cp.size

        def excess(labels: int) -> int:
            """The head holds each label's hidden state and its gradient, and a chunk's logits in fp32."""
            logits = min(labels, chunk) - min(most, chunk)
            return 2 * (hidden * (labels - most) + entries * logits) // kept

        return Capacity(rooms, most, excess)


def _tensor(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")
