"""A tensor plan, matched to a model's modules."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
)

from torch_5d.core import compat, linear
from torch_5d.core.comm import autograd_collectives
from torch_5d.core.comm.autograd_collectives import AutogradCollective
from torch_5d.core.errors import PlanError
from torch_5d.core.mesh import Axis
from torch_5d.core.names import UP_PROJECTIONS, inside, matching
from torch_5d.core.patch import Change, Slot, commit, patched
from torch_5d.core.shard_spec import ShardSpec
from torch_5d.tensor.async_tp import AllGatherMatmul, ColumnForward, RowForward
from torch_5d.tensor.gathered import Across, Gathered, Narrowed
from torch_5d.tensor.region import RegionForward
from torch_5d.tensor.sliced import InnerRow, Slices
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


class TPCollectives(NamedTuple):
    """How activations pass between the tensor ranks."""

    enter: AutogradCollective | None = None  # into what is cut
    leave: AutogradCollective | None = None  # out of a Row
    total: AutogradCollective | None = None  # out of a Row whose tokens stay gathered
    overlapping: ProcessGroup | None = None  # the group, if `enter` and `leave` may run beside matmuls


class TensorPlan:
    """`ends` names the embedding, the head and the final norm, whose sharding is not the plan's to choose.

    A family that we know has `input_columns`: for a region, the Columns that take its input, and
    whether it treats tokens apart.

    Only a derived plan has these:
        whole: Modules that get the whole sequence, under cp too.
        local: Modules that get the tensor group's tokens, and are not cut.
        narrowed: Modules that get a block's arguments for only the rank's own tokens.
        across: Modules that get all the features of a linear layer, with that layer's name.
        by_head: Parameters with an entry for each head.
        slices: What else is cut in the regions of recurrent layers.
    """

    def __init__(
        self, model: nn.Module, plan: Mapping[str, ParallelStyle], blocks: Sequence[str], ends: Sequence[str]
    ) -> None:
        self.model, self.blocks, self.vocabulary = model, blocks, list(ends[:2])
        self.linears: dict[str, Column | Row] = {}
        self.regions: dict[str, Region] = {}
        self.input_columns: dict[str, tuple[list[str], bool]] = {}
        self.products: dict[str, Callable[[Tensor, Tensor], Tensor]] = {}  # in place of a layer's matmul
        self.whole: set[str] = set()
        self.local: set[str] = set()
        self.narrowed: set[str] = set()
        self.across: dict[str, str] = {}
        self.by_head: dict[str, Column] = {}
        self.slices: dict[str, Slices] = {}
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

    def styles(self, ends: Vocabulary) -> dict[str, ParallelStyle]:
        """Without the modules that need more than styles can do."""
        special = {*self.across, *self.by_head}
        left = {region for region in self.regions if any(inside(name, {region}) for name in special)}
        left |= self.slices.keys()
        styles: dict[str, ParallelStyle] = {**self.linears, **self.regions}
        styles = {name: x for name, x in styles.items() if not (name in left or inside(name, left))}
        return {**dict.fromkeys(self.vocabulary, ends), **styles}

    def cuts(self, ranks: int, block: str | None = None) -> dict[Slot, ShardSpec]:
        """Of the whole model, or of one block."""
        cuts: dict[Slot, ShardSpec] = {}
        styles: dict[str, Any] = dict.fromkeys(self.vocabulary, Vocabulary()) | self.linears | self.by_head
        for name, style in styles.items() if ranks > 1 else ():
            try:
                if block is None or inside(name, {block}):
                    cuts |= self._cuts(name, style, ranks)
            except PlanError as error:
                raise PlanError(f"Cannot cut {name}: {error}") from None
        for region, slices in self.slices.items():
            for name, cut in slices.tensors.items() if block is None or inside(region, {block}) else ():
                path, _, key = name.rpartition(".")
                if key in compat.parameters(module := self.model.get_submodule(path)):
                    cuts[module, key] = cut
        return cuts

    def _cuts(self, name: str, style: Any, ranks: int) -> dict[Slot, ShardSpec]:
        if name in self.by_head:
            (path, _, key), length = name.rpartition("."), len(self.model.get_parameter(name))
            return {(self.model.get_submodule(path), key): style.cut(0, length, style.parts, ranks)}
        module = self.model.get_submodule(name)
        return {(module, key): cut for key, cut in style.cuts(module, ranks).items()}

    def is_gathered(self, name: str) -> bool:
        """Whether the module runs on gathered tokens anyway."""
        return any(name in names or inside(name, names) for names in (self.whole, self.local))

    def changes(self, block: str, ranks: int, rank: int, ways: TPCollectives) -> list[Change]:
        """What makes a block compute with one rank's parts."""
        changes: list[Change] = []
        for name, module in self.model.get_submodule(block).named_modules(prefix=block):
            summed = self.is_gathered(name) or isinstance(self.linears.get(name), InnerRow)
            enter, leave = (None, ways.total) if summed else (ways.enter, ways.leave)
            enter = None if inside(name, self.regions) else enter
            if (style := self.linears.get(name)) or linear.is_plain(module):
                options: dict[str, Any] = {
                    "transposed": bool(style and style.transposed),
                    "first": enter if isinstance(style, Column) else None,
                    "then": leave if isinstance(style, Row) else None,
                    "accumulates": True,
                    "product": self.products.get(name),
                    "cheap": name.endswith(UP_PROJECTIONS),
                }
                if ways.overlapping and options["then"] is ways.leave:
                    forward: linear.LinearForward = RowForward(module, ways.overlapping, **options)
                else:
                    forward = (ColumnForward if ways.overlapping else linear.LinearForward)(module, **options)
                changes.append((vars(module), "forward", forward))
            elif name in self.regions and ranks > 1:
                changes += [
                    (vars(module), *item) for item in self.regions[name].settings(ranks, rank).items()
                ]
                sliced = (
                    self.slices[name].changes(self.model, rank, ways.total) if name in self.slices else []
                )
                with patched(sliced):
                    inner, changes = module.forward, changes + sliced
                if enter:
                    changes.append(
                        (vars(module), "forward", self._way_in(name, inner, enter, ways.overlapping))
                    )
        return changes

    def _way_in(
        self, region: str, inner: Callable[..., Any], enter: AutogradCollective, group: ProcessGroup | None
    ) -> RegionForward:
        names, by_token = self.input_columns.get(region, ([], False))
        # A layer with an adapter is in the plan under another name.
        if not (
            group and names and all(name in self.linears and name not in self.products for name in names)
        ):
            return RegionForward(inner, enter)
        columns = [self.model.get_submodule(name) for name in names]
        return AllGatherMatmul(inner, enter, group, columns, self.linears[names[0]].transposed, by_token)

    def gathering(self, block: str) -> list[Change]:
        changes: list[Change] = []
        for name, module in self.model.get_submodule(block).named_modules(prefix=block):
            if name in self.whole or name in self.local:
                changes.append((vars(module), "forward", Gathered(module.forward, name in self.whole)))
            elif name in self.narrowed:
                changes.append((vars(module), "forward", Narrowed(module.forward)))
        return changes

    def apply(self, tp: Axis, sequence_parallel: bool) -> None:
        ways = TPCollectives()
        if tp.size > 1:
            total = autograd_collectives.total(tp.group)
            ways = TPCollectives(None, total, total)
            if sequence_parallel:
                enter = autograd_collectives.gather(tp.group)
                ways = TPCollectives(enter, enter.adjoint, total, tp.group)
        for name, layer in self.across.items():
            module = self.model.get_submodule(name)
            cut = self.linears[layer].cuts(self.model.get_submodule(layer), tp.size)["weight"]
            commit([(vars(module), "forward", Across(module.forward, cut, tp.group))])
        for block in self.blocks:
            commit(self.changes(block, tp.size, tp.rank, ways))
            commit(self.gathering(block))
