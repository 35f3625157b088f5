"""Runs the model's own forward up to a stage's last block, to learn what each block is called with.

The first stage gets the embeddings from it. On the others the weights before the blocks are absent,
and zeros stand in for them: the probe has shown that no other argument depends on them.
"""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat, host
from torch_5d.core.comm import autograd_collectives
from torch_5d.core.mesh import Axes
from torch_5d.core.patch import Change, patched
from torch_5d.core.segments import ENTRY
from torch_5d.models.adapter import Inputs, ModelAdapter
from torch_5d.models.parts import ModelParts
from torch_5d.models.trace import tail
from torch_5d.models.trace.stubs import Arguments, Enough, stubs
from torch_5d.models.trace.wiring import BlockWiring, Wiring
from torch_5d.runtime.microbatch import Microbatch
from torch_5d.runtime.tower import Features, Tower
from torch_5d.tensor.embedding import Lookups, lookup
from torch_5d.tensor.gathered import mark
from torch_5d.zero.engine import ZeroEngine

if TYPE_CHECKING:
    from torch_5d.runtime.outcome import Outcome


class BlockInputRecorder:
    def __init__(
        self,
        parts: ModelParts,
        adapter: ModelAdapter,
        wiring: Wiring,
        zero: ZeroEngine,
        axes: Axes,
        zeros: list[Change],
        recompute: bool,
    ) -> None:
        self.parts, self.adapter, self.wiring, self.axes = parts, adapter, wiring, axes
        self.entry = [weight for weight in zero.everything if ENTRY in map(parts.segment, weight.names)]
        self.zeros = zeros
        vision = parts.vision
        self.tower = Tower(vision, self.entry, parts.embedding, axes, recompute) if vision else None

    def _inputs(self, micro: Microbatch, first: bool) -> tuple[Inputs, Tensor | None]:
        """The forward's inputs, and which of their places this rank keeps if not all."""
        rows = micro.rows
        positions, placed = rows.positions, rows.placed
        if rows.images and rows.images.rotary is not None:
            positions, placed = rows.images.rotary.permute(2, 0, 1), True  # [3, rows, length]
        if not self.adapter.by_token:
            others = rows.others if first else {}
            inputs = Inputs(rows.ids, positions if placed else None, rows.padding, others)
            return inputs, None if micro.whole else micro.places
        ids, positions = rows.ids[:, micro.places], positions[..., micro.places]
        padding = (
            rows.padding[:, micro.places] if self.adapter.recurrent and rows.padding is not None else None
        )
        if not self.adapter.reads_longest:
            return Inputs(ids, positions, padding, {}), None
        padding = None if padding is None else F.pad(padding, (0, 1))
        keep = torch.arange(len(micro.places), device="cpu")
        return Inputs(F.pad(ids, (0, 1)), F.pad(positions, (0, 1), value=micro.longest), padding, {}), keep

    def _embed(self, ids: Tensor, table: Tensor, padding: int | None, own: slice | None) -> Tensor:
        weight = next((weight for weight in self.entry if weight.unsharded is table), None)
        if weight is None or (cut := weight.layout.cuts[0][0]) is None:
            return lookup(ids, table, padding)
        tp = self.axes.tp
        found = lookup(ids, table, padding, cut.ranges[tp.rank][0])  # [b, s, h] +tp
        if own is None:
            return autograd_collectives.total(tp.group)(found)
        # Only this rank's own tokens go on, so the others' places may hold anything.
        mine = autograd_collectives.scatter_sum(tp.group)(found)  # [b, s/tp, h]
        return F.pad(mine, (0, 0, own.start, found.size(1) - own.stop))

    def enter(
        self, micro: Microbatch, blocks: range, outcome: "Outcome"
    ) -> tuple[list[Tensor], dict[int, Arguments]]:
        """`run` on the first stage, which encodes the microbatch's images first."""
        if self.tower is None:
            return self.run(micro, blocks, True)
        features = self.tower.encode(micro, outcome.fail)
        carried, calls = self.run(micro, blocks, True, features)
        return self.tower.carried(features, carried, outcome.reached), calls

    def run(
        self, micro: Microbatch, blocks: range, first: bool, features: Sequence[Features] = ()
    ) -> tuple[list[Tensor], dict[int, Arguments]]:
        """On the first stage what enters block 0, and on any the other arguments of `blocks`."""
        inputs, keep = self._inputs(micro, first)
        ids, inputs = inputs.ids, compat.tree_map_only(Tensor, lambda x: host.send(x, micro.device), inputs)
        if self.tower and features:
            columns = torch.arange(ids.size(1), device="cpu") if keep is None else keep
            inputs = inputs._replace(others=self.tower.inputs(features, ids, columns[micro.own]))
        calls, entry = {}, self.wiring.entry if first else []
        last = max([blocks.stop - 1, *(index for index, _ in entry)])
        apart = self.adapter.by_token and keep is None and micro.own != slice(0, len(micro.places))

        def embed(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
            if first:
                return self._embed(ids, table, padding, micro.own if apart else None)
            return (
                table[0].expand(*ids.shape, -1)
                if self.parts.known
                else tail.blank_lookup(ids, table, padding)
            )

        def block(index: int, arguments: Arguments) -> Any:
            calls[index] = arguments
            if index >= last:
                raise Enough
            return self.wiring.blocks[index].answer(arguments, inputs.ids)

        changes = stubs(self.parts.container, block) + ([] if first else self.zeros)
        with patched(changes), Lookups(embed), contextlib.suppress(Enough):
            self.adapter.run(inputs)
        carried = [calls[index].leaves[i] for index, i in entry]
        if keep is not None:
            carried = [x.index_select(1, host.send(keep[micro.own], x.device)) for x in carried]
        else:
            # A view would keep all the tokens alive, and its strides would compile the first block apart.
            own, dense = [x[:, micro.own] for x in carried], torch.contiguous_format
            carried = [
                x.contiguous() if x.size(1) == len(micro.places) else x.clone(memory_format=dense)
                for x in own
            ]
        return carried, self._cut(calls, blocks, keep, micro)

    def embedded(self, ids: Tensor, micro: Microbatch) -> Tensor:
        """The embedding alone, in a segment that has its weights: [b, s/cp] -> [b, s/cp/tp, h]"""
        own = None if micro.own == slice(0, len(micro.places)) else micro.own
        with Lookups(partial(self._embed, own=own)):
            return self.parts.model.get_submodule(self.parts.outer_embedding)(ids)[:, micro.own]

    def tail(self, results: list[Tensor], micro: Microbatch) -> Tensor:
        with patched(self.zeros):
            return tail.run(self.parts, self.adapter, self.wiring, results, micro.longest)

    def _cut(
        self, calls: dict[int, Arguments], blocks: range, keep: Tensor | None, micro: Microbatch
    ) -> dict[int, Arguments]:
        cut: dict[int, Any] = {}  # Blocks share their tables, and so share the cut ones.
        found, images = {}, micro.rows.images
        rule = self.tower.vision.spans if self.tower and images and images.spans is not None else None
        for index in blocks:
            wiring, leaves = self.wiring.blocks[index], []
            attention = partial(micro.attention, spans=rule.modes.get(index)) if rule else micro.attention
            for i, x in enumerate(calls[index].leaves):
                if i not in wiring.carried and id(x) not in cut:
                    own = x if keep is None else _for_places(wiring, i, x, keep, micro)
                    cut[id(x)] = mark(own, x) if self.parts.derived else own
                leaves.append(None if i in wiring.carried else self.adapter.bind(cut[id(x)], attention))
            found[index] = Arguments(leaves, calls[index].structure)
        return found


def _for_places(wiring: BlockWiring, index: int, x: Any, places: Tensor, micro: Microbatch) -> Any:
    """Padding repeats the last token. In a causal mask it is hidden, as that token is from the first."""
    own = wiring.cut(index, x, places)
    if x is not None and len(dims := wiring.along.get(index, ())) == 2 and len(places) == len(micro.beyond):
        hidden = x.narrow(dims[0], 0, 1).narrow(dims[1], -1, 1)
        shape = [-1 if dim == dims[1] else 1 for dim in range(x.ndim)]
        own = torch.where(host.send(micro.beyond, x.device).view(shape), hidden, own)
    return own
