"""From the batch as given to the microbatches that are computed. No collective happens here."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from torch_5d.runtime.batch import CheckedBatch, GivenBatch
from torch_5d.runtime.cut import Piece, cut, shares
from torch_5d.runtime.program import Program
from torch_5d.runtime.repack import balance, documents, pieces, prefixes
from torch_5d.runtime.repack.balance import Capacity, SharedPrefix, Subtree
from torch_5d.runtime.repack.documents import NeededTokens
from torch_5d.runtime.repack.limits import Freedom, RepackLimits
from torch_5d.runtime.repack.prefixes import PrefixTree
from torch_5d.tensor.loss import chunk_tokens

# Rows that need no mask have the quickest kernels, and give them up to save this much of their work.
_WORTH = 0.04
_IN_STEP = 1 / 16  # Without a pipeline a long microbatch costs this little: other ranks may wait for it.
_KEPT_BY_A_BLOCK = 6  # hidden states a token, at the least, unless it is recomputed


class Repacker:
    def __init__(self, program: Program) -> None:
        self.program, self.limits, plan = program, RepackLimits(program), program.plan
        self.overlapping = program.axes.pp.size > 1 or plan.schedule != "1f1b"  # microbatches held at once
        self.waiting = program.axes.pp.size - 1 or _IN_STEP

    def cut(self, given: GivenBatch, most: int, freedom: Freedom) -> list[Piece]:
        """As many microbatches as the rows make, or up to `most` if a few rows hold many documents."""
        parts, program = given.parts, self.program
        count = most if program.stages.own else max(1, min(most, len(parts[0])))
        if freedom is Freedom.AS_GIVEN or any(part.others or part.images for part in parts):
            return cut(given, count)
        if not given.listed:
            spare = most - count if parts[0].documents is not None else 0
            sizes = [(len(rows), parts[0].ids.size(1)) for rows in shares(parts[0], count)]
            return self._repacked(parts, sizes, spare, 0, freedom) or cut(given, count)
        # Rotary tables that follow the longest position do so for each microbatch of a list.
        if not program.adapter.reads_longest and documents.can_join(parts):
            sizes = [(len(part), part.ids.size(1)) for part in parts]
            return self._repacked(parts, sizes, 0, 0, freedom) or cut(given, count)
        offsets = accumulate((part.ids.numel() for part in parts), initial=0)
        return [
            (self._repacked([part], [(len(part), part.ids.size(1))], 0, offset, freedom) or [own])[0]
            for part, offset, own in zip(parts, offsets, cut(given, count), strict=False)
        ]

    def _repacked(
        self,
        parts: list[CheckedBatch],
        sizes: list[tuple[int, int]],
        spare: int,
        offset: int,
        freedom: Freedom,
    ) -> list[Piece] | None:
        """`sizes` are the rows and length of each microbatch as given. None if they are best left so."""
        if not any(rows for rows, _ in sizes):
            return None
        program, limits = self.program, self.limits
        needed = documents.find(parts, limits.kept)
        # Chunks of attention count from a document's first real token, which a tree does not know.
        sharing = freedom is Freedom.SHARE and not (needed.padded and limits.kept.holes)
        tree = prefixes.find(needed) if sharing else PrefixTree.unshared(len(needed.starts))
        work = _Work(needed, program)
        if all(part.documents is None and part.padding is None for part in parts):
            dense = program.costs.before(_tensor([length - 1 for _, length in sizes])).tolist()
            given = sum(rows * cost for (rows, _), cost in zip(sizes, dense, strict=True))
            if work.of(tree) >= (1 - _WORTH) * given:
                return None
        home = torch.bucketize(needed.rows, _tensor([rows for rows, _ in sizes]).cumsum(0), right=True)
        capacity = self._capacity(sizes, spare, home, work.counted)
        trees = self._dealt(needed, tree, work, home.tolist(), capacity)
        while len(trees) > len(sizes) and not trees[-1].order:
            trees.pop()
        found = pieces.build(needed, trees, offset, not program.plan.compile, bool(program.parts.experts))
        if program.plan.compile:
            return [pieces.lengthened(*pair) for pair in zip(found, capacity.tokens, strict=False)]
        for piece, own in zip(found, trees, strict=True):
            piece.work = work.of(own)
        return found

    def _capacity(self, sizes: list[tuple[int, int]], spare: int, home: Tensor, counted: Tensor) -> Capacity:
        """No microbatch outgrows the one that it replaces, or the largest if they are held one at a time."""
        rooms = [rows * length for rows, length in sizes] + [0] * spare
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

    def _dealt(
        self, needed: NeededTokens, tree: PrefixTree, work: "_Work", home: list[int], capacity: Capacity
    ) -> list[PrefixTree]:
        """The quickest of a few ways. Leaving each document at `home` is one, and always fits."""
        count = len(capacity.tokens)
        if count == 1 or not home:
            return [tree] + [PrefixTree([], [])] * (count - 1)
        leaves, joints = work.leaves(tree, needed.rows.tolist() if self.limits.whole_rows else None)
        ways = [tree.split(home, count)]
        for share in (math.inf, work.of(tree) / count) if any(tree.shared) else (math.inf,):
            if (found := balance.deal(leaves, joints, capacity, share)) is not None:
                part_of = [0] * len(home)
                for part, members in enumerate(found):
                    for member in members:
                        part_of[member] = part
                ways.append(tree.split(part_of, count))

        def duration(trees: list[PrefixTree]) -> float:
            costs = list(map(work.of, trees))
            return sum(costs) + self.waiting * max(costs)

        return min(ways, key=duration)


def _tensor(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.long, device="cpu")


class _Work(dict[int, int]):
    """What a batch's documents cost. As a dict, what a prefix of so many tokens does."""

    def __init__(self, needed: NeededTokens, program: Program) -> None:
        lengths, self.before = needed.stops - needed.starts, program.costs.before
        self.lengths, self.costs = lengths.tolist(), self.before(lengths).tolist()
        self.counted = needed.counted_within(needed.starts, needed.stops)[1]

    def of(self, tree: PrefixTree) -> int:
        if new := list(set(tree.shared).difference(self)):
            self.update(zip(new, self.before(_tensor(new)).tolist(), strict=True))
        return sum(map(self.costs.__getitem__, tree.order)) - sum(map(self.__getitem__, tree.shared))

    def leaves(self, tree: PrefixTree, rows: list[int] | None) -> tuple[list[Subtree], list[SharedPrefix]]:
        """Each document, or each of `rows` in the place of its longest, and their prefixes."""
        self.of(tree)
        columns = zip(self.lengths, self.costs, self.counted.tolist(), strict=True)
        leaves = [Subtree(tokens, cost, counted, [i]) for i, (tokens, cost, counted) in enumerate(columns)]
        if rows is not None:
            by_row: dict[int, list[Subtree]] = {}
            for row, leaf in zip(rows, leaves, strict=True):
                by_row.setdefault(row, []).append(leaf)
            leading = [0] * len(rows)
            for own in by_row.values():
                (longest,) = max(own).members
                leaves[longest], leading[longest] = balance.merged(own), 1
            tree = tree.split(leading, 2)[1]
        prefix = {tokens: SharedPrefix(tokens, cost) for tokens, cost in self.items()}
        return [leaves[i] for i in tree.order], [prefix[tokens] for tokens in tree.shared]
