"""A tensor plan, matched to a model's modules."""

from collections.abc import Mapping, Sequence

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from torch_5d.core import differentiable, linear
from torch_5d.core.differentiable import Transfer
from torch_5d.core.errors import PlanError
from torch_5d.core.layout import Cut
from torch_5d.core.mesh import Axis
from torch_5d.core.names import inside, matching
from torch_5d.core.patch import Change, Slot, commit
from torch_5d.tensor.region import RegionForward
from torch_5d.tensor.styles import Column, Region, Row, Vocabulary


def _ours(name: str, style: ParallelStyle) -> Column | Row | Region | None:
    """Upstream's styles say which layers to cut. Where activations lie is for the `Plan` to say."""
    if isinstance(style, Column | Row | Region):
        return style
    if type(style) is ColwiseParallel and style.output_layouts in ((Shard(-1),), (Shard(2),)):
        return Column()
    if type(style) is RowwiseParallel and style.input_layouts != (Replicate(),):
        return Row()
    if type(style) in (SequenceParallel, PrepareModuleInput):
        return None
    raise PlanError(
        f"The tensor plan gives {name} the style {style!r}, which cannot run on local tensors. Use a "
        "ColwiseParallel whose output goes to a RowwiseParallel, or Column and Row from torch_5d.tensor."
    )


class TensorPlan:
    """`ends` names the embedding, the head and the final norm, whose sharding is not the plan's to choose."""

    def __init__(
        self, model: nn.Module, plan: Mapping[str, ParallelStyle], blocks: Sequence[str], ends: Sequence[str]
    ) -> None:
        self.model, self.blocks, self.vocabulary = model, blocks, ends[:2]
        self.linears: dict[str, Column | Row] = {}
        self.regions: dict[str, Region] = {}
        within = set(blocks)
        for pattern, style in plan.items():
            for name in matching(model, pattern, "The tensor plan"):
                if name in ends or (ours := _ours(name, style)) is None:
                    continue
                if not inside(name, within):
                    raise PlanError(f"The tensor plan names {name}, which is not inside a block. Remove it.")
                if isinstance(ours, Region):
                    self.regions[name] = ours
                else:
                    self._check_linear(name, ours)
                    self.linears[name] = ours
        columns = {name.rpartition(".")[0] for name, s in self.linears.items() if isinstance(s, Column)}
        for name, style in self.linears.items():
            parent = name.rpartition(".")[0]
            # A block also holds the residual, so its own Columns gather for themselves.
            paired = isinstance(style, Row) and parent in columns and parent not in within
            if paired and not inside(name, self.regions):
                self.regions[parent] = Region()

    def _check_linear(self, name: str, style: Column | Row) -> None:
        module = self.model.get_submodule(name)
        if not (style.transposed or linear.is_plain(module)):
            raise PlanError(
                f"The tensor plan cuts {name}, a {type(module).__name__}, which may do more than nn.Linear. "
                "Name the linear layers inside it, or leave it out."
            )

    def styles(self) -> dict[str, ParallelStyle]:
        return {**dict.fromkeys(self.vocabulary, Vocabulary()), **self.linears, **self.regions}

    def cuts(self, ranks: int) -> dict[Slot, Cut]:
        if ranks == 1:
            return {}
        cuts: dict[Slot, Cut] = {}
        for name, style in [*((name, Vocabulary()) for name in self.vocabulary), *self.linears.items()]:
            module = self.model.get_submodule(name)
            try:
                cuts |= {(module, key): cut for key, cut in style.cuts(module, ranks).items()}
            except PlanError as error:
                raise PlanError(f"Cannot cut {name}: {error}") from None
        return cuts

    def changes(self, ranks: int, rank: int, enter: Transfer | None, leave: Transfer | None) -> list[Change]:
        """What makes the blocks compute with one rank's parts."""
        changes: list[Change] = []
        for block in self.blocks:
            for name, module in self.model.get_submodule(block).named_modules(prefix=block):
                if (style := self.linears.get(name)) or linear.is_plain(module):
                    forward = linear.Forward(
                        module,
                        transposed=bool(style and style.transposed),
                        first=enter if isinstance(style, Column) and not inside(name, self.regions) else None,
                        then=leave if isinstance(style, Row) else None,
                        accumulates=True,
                    )
                    changes.append((vars(module), "forward", forward))
                elif name in self.regions and ranks > 1:
                    changes += [
                        (vars(module), *item) for item in self.regions[name].settings(ranks, rank).items()
                    ]
                    if enter and not inside(name, self.regions):
                        changes.append((vars(module), "forward", RegionForward(module.forward, enter)))
        return changes

    def apply(self, tp: Axis, sequence_parallel: bool) -> None:
        enter = leave = None
        if tp.size > 1 and sequence_parallel:
            enter, leave = differentiable.gather(tp.group), differentiable.scatter_sum(tp.group)
        elif tp.size > 1:
            leave = differentiable.total(tp.group)
        commit(self.changes(tp.size, tp.rank, enter, leave))
