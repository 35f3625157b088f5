"""Runs the model's own forward up to a stage's last block, to learn what each block is called with.

The first stage gets the embeddings from it. On the others the weights before the blocks are absent,
and zeros stand in for them: the probe has shown that no other argument depends on them.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_5d.core import compat, differentiable
from torch_5d.core.mesh import Axes
from torch_5d.core.patch import Change, patched
from torch_5d.core.segments import ENTRY
from torch_5d.models.adapter import Adapter
from torch_5d.models.parts import Parts
from torch_5d.models.stubs import Arguments, stubs
from torch_5d.models.wiring import Carried, Passed, Wiring
from torch_5d.step.microbatch import Microbatch
from torch_5d.tensor.embedding import Lookups, lookup
from torch_5d.zero.store import Store


class _Enough(BaseException):
    """Leaves the model's forward."""


class Recorder:
    def __init__(
        self,
        parts: Parts,
        adapter: Adapter,
        wiring: Wiring,
        store: Store,
        axes: Axes,
        dtype: torch.dtype | None,
    ) -> None:
        self.parts, self.adapter, self.wiring, self.axes = parts, adapter, wiring, axes
        self.entry = [weight for weight in store.everything if ENTRY in map(parts.segment, weight.names)]
        self.zeros: list[Change] = []
        for weight in self.entry:
            zero = torch.zeros((), dtype=dtype or weight.dtype, device=axes.device).expand(
                weight.layout.shape
            )
            self.zeros += [(compat.parameters(module), key, zero) for module, key in weight.slots]

    def _inputs(self, micro: Microbatch) -> tuple[list[Any], Tensor | None]:
        """The forward's inputs, and which of their places this rank keeps if not all."""
        rows = micro.rows
        if not self.adapter.by_token:
            return [rows.ids, rows.positions, rows.padding], None if micro.whole else micro.places
        ids, positions = rows.ids[:, micro.places], rows.positions[:, micro.places]
        if not self.adapter.reads_longest:
            return [ids, positions, None], None
        keep = torch.arange(len(micro.places), device="cpu")
        return [F.pad(ids, (0, 1)), F.pad(positions, (0, 1), value=micro.longest), None], keep

    def _embed(self, ids: Tensor, table: Tensor, padding: int | None, own: slice | None) -> Tensor:
        weight = next((weight for weight in self.entry if weight.part is table), None)
        if weight is None or (cut := weight.layout.cuts[0][0]) is None:
            return lookup(ids, table, padding)
        tp = self.axes.tp
        found = lookup(ids, table, padding, cut.ranges[tp.rank][0])  # [b, s, h] +tp
        if own is None:
            return differentiable.total(tp.group)(found)
        # Only this rank's own tokens go on, so the others' places may hold anything.
        mine = differentiable.scatter_sum(tp.group)(found)  # [b, s/tp, h]
        return F.pad(mine, (0, 0, own.start, found.size(1) - own.stop))

    def run(self, micro: Microbatch, blocks: range, first: bool) -> tuple[list[Tensor], dict[int, Arguments]]:
        """On the first stage what enters block 0, and on any the other arguments of `blocks`."""
        inputs, keep = self._inputs(micro)
        inputs = [None if x is None else x.to(micro.device) for x in inputs]
        length, calls = inputs[0].size(1), {}
        scattered = micro.own if keep is None and micro.own != slice(0, length) else None

        def embed(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
            if first:
                return self._embed(ids, table, padding, scattered)
            return table[0].expand(*ids.shape, -1)

        def block(index: int, arguments: Arguments) -> Any:
            calls[index] = arguments
            if index >= blocks.stop - 1:
                raise _Enough
            wiring = self.wiring.blocks[index]
            results = [self._placeholder(x, arguments, len(micro.rows), length) for x in wiring.results]
            return compat.unflatten(results, wiring.structure)

        changes = stubs(self.parts.container, block) + ([] if first else self.zeros)
        with patched(changes), Lookups(embed), contextlib.suppress(_Enough):
            self.adapter.run(*inputs)
        carried = [calls[0].leaves[i] for i in self.wiring.blocks[0].carried] if first else []
        if keep is not None:
            carried = [x.index_select(1, keep[micro.own].to(x.device)) for x in carried]
        else:
            carried = [x[:, micro.own].contiguous() for x in carried]
        return carried, self._cut(calls, blocks, keep, micro)

    def _placeholder(self, result: Any, arguments: Arguments, rows: int, length: int) -> Any:
        if isinstance(result, Carried):
            zero = torch.zeros((), dtype=result.dtype, device=self.axes.device)
            return zero.expand(rows, length, *result.trailing)
        return arguments.leaves[result.argument] if isinstance(result, Passed) else result

    def _cut(
        self, calls: dict[int, Arguments], blocks: range, keep: Tensor | None, micro: Microbatch
    ) -> dict[int, Arguments]:
        cut: dict[int, Any] = {}  # Blocks share their tables, and so share the cut ones.
        found = {}
        for index in blocks:
            wiring, leaves = self.wiring.blocks[index], []
            for i, x in enumerate(calls[index].leaves):
                if i not in wiring.carried and id(x) not in cut:
                    cut[id(x)] = self.adapter.bind(
                        x if keep is None else wiring.cut(i, x, keep), micro.attention
                    )
                leaves.append(None if i in wiring.carried else cut[id(x)])
            found[index] = Arguments(leaves, calls[index].structure)
        return found
