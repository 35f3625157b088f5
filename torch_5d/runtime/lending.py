"""Evens out attention between data ranks, microbatch by microbatch. No token leaves its rank."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_5d.context import zigzag
from torch_5d.context.costs import TokenCosts, WorkSums
from torch_5d.context.lending import Guest, Lending, units_of
from torch_5d.context.loans import Load, pairs_moved, plan_loans
from torch_5d.core import host, tile_sizes
from torch_5d.core.comm import collectives
from torch_5d.runtime import agreement
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.program import Program

# The pairs that a rank computes in the time that it waits for one token's heads. A GPU's is for a link of
# 400 Gbit/s and the third of the traffic that no work hides.
TRANSFER_PAIRS = {"cpu": 256, "cuda": 4096}
_DESCRIBED = ("documents", "padding", "parents")


class _Shape(NamedTuple):
    """What a data rank tells the others of a microbatch."""

    rows: int
    length: int
    described: int  # a bit for each of `_DESCRIBED`
    pairs: int

    @property
    def names(self) -> list[str]:
        return [name for bit, name in enumerate(_DESCRIBED) if self.described >> bit & 1]


def _description(micro: Microbatch) -> list[Tensor | None]:
    documents = micro.tokens.documents
    return [documents.ids, documents.padding, documents.parents]


def _shape_of(micro: Microbatch, window: int | None) -> _Shape:
    documents, rows, length = micro.tokens.documents, len(micro.rows), micro.tokens.length
    sums = WorkSums(documents, TokenCosts(0, (window,)), length)
    pairs = int(sums.between(torch.tensor([0, length], device="cpu"))) * rows // len(documents.rows)
    described = sum((x is not None) << bit for bit, x in enumerate(_description(micro)))
    return _Shape(rows, length, described, pairs)


def lend_heads(micros: Sequence[Microbatch], program: Program, agreed: agreement.Agreed) -> None:
    """Sets the `lending` of those tokens that have a part in a loan. All ranks of a stage call it together.

    Lender and helper must make the same calls of attention. Stock blocks do, and so must any under cp.
    Images change the calls of only those ranks that have them.
    """
    axes, costs, adapter = program.axes, program.costs, program.adapter
    window, transfer = costs.widest, TRANSFER_PAIRS.get(axes.device.type)
    heads, kv_heads = (max(n // (axes.tp.size * micros[0].tokens.inner), 1) for n in costs.heads)
    units = units_of(heads, kv_heads)
    in_step = (adapter.verified or axes.cp.size > 1) and not (
        agreed.hooked or agreed.stopped or agreed.images
    )
    if not (program.plan.repack and adapter.takes_attention and in_step and axes.data_size > 1 and units > 1):
        return
    if transfer is None or min(agreed.longest, window or agreed.longest) <= 2 * transfer:
        return
    place = [axes.cp.rank, axes.tp.rank]
    own = [*place, axes.data_rank, *(n for micro in micros for n in _shape_of(micro, window))]
    heard = agreement.gather(own, axes)
    # Only those that have this rank's place in their data rank, as (data rank, peer, shapes).
    table = sorted((x[2], peer, x[3:]) for peer, x in enumerate(heard) if x[:2] == place)
    peers, width = [peer for _, peer, _ in table], len(_Shape._fields)
    final = program.wiring.final
    query_bytes = math.prod(final.trailing) * final.dtype.itemsize // axes.tp.size
    sends, coming = list[tuple[int, Tensor]](), list[tuple[Microbatch, int, range, _Shape]]()
    for index, micro in enumerate(micros):
        shapes = [_Shape(*numbers[index * width : (index + 1) * width]) for _, _, numbers in table]
        loads = [Load(x.rows * x.length * costs.token, x.pairs, x.rows * x.length * transfer) for x in shapes]
        most = max(
            x.rows * zigzag.local_length(x.length, axes.cp.size, micro.tokens.multiple) for x in shapes
        )
        tight = tile_sizes.is_tiled(most * query_bytes, axes.device.type == "cpu")  # No room for guests.
        loans, me = [] if tight else plan_loans(loads, units), axes.data_rank
        lent = [(peers[x.helper], x.units) for x in loans if x.lender == me]
        taken = [(micro, peers[x.lender], x.units, shapes[x.lender]) for x in loans if x.helper == me]
        if lent or taken:
            micro.tokens.lending = Lending(axes.stage.group, window, most, units, lent, [])
        moved = pairs_moved(loans, loads, units)
        for peer, x in enumerate(heard if loans else ()):
            agreed.work[peer] += moved[x[2]] * costs.windows.count(window) / axes.cp.size
        sends += [(peer, x.long()) for peer, _ in lent for x in _description(micro) if x is not None]
        coming += taken
    if sends or coming:
        _invite(sends, coming, program)


def _invite(
    sends: list[tuple[int, Tensor]], coming: list[tuple[Microbatch, int, range, _Shape]], program: Program
) -> None:
    """Lenders tell their helpers who sees whom."""
    device = program.axes.device
    with host.aside(device):
        places = [
            {name: torch.empty(x.rows, x.length, dtype=torch.long, device=device) for name in x.names}
            for *_, x in coming
        ]
        receives = [(one[1], x) for one, named in zip(coming, places, strict=True) for x in named.values()]
        sends = [(peer, host.send(x.contiguous(), device)) for peer, x in sends]
        collectives.exchange(sends, receives, program.axes.stage.group).wait()
        places = [{name: x.cpu() for name, x in named.items()} for named in places]
    for (micro, peer, units, shape), named in zip(coming, places, strict=True):
        assert micro.tokens.lending is not None
        described = {name: x.bool() if name == "padding" else x for name, x in named.items()}
        tokens = micro.tokens.alike(shape.length, **described)
        micro.tokens.lending.guests.append(Guest(peer, units, shape.rows, tokens))
